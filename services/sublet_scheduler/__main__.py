from sublet.daemon import main
from sublet_scheduler.service import serve

main.run("scheduler", serve)
