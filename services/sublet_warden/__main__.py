from sublet.daemon import main
from sublet_warden.service import serve

main.run("warden", serve)
