from sublet.daemon import main
from sublet_executor.service import serve

main.run("executor", serve)
