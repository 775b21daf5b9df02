from sublet.daemon import main
from sublet_policy.service import serve

main.run("policy", serve)
