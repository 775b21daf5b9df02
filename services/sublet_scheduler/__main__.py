from sublet import service
from sublet_scheduler.service import serve

service.run("scheduler", serve)
