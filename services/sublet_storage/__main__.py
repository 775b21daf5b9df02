from sublet.daemon import main
from sublet_storage.service import serve

main.run("storage", serve)
