from sublet.daemon import main
from sublet_gateway.service import serve

main.run("gateway", serve)
