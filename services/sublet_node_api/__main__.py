from sublet.daemon import main
from sublet_node_api.service import serve

main.run("api", serve)
