from sublet import service
from sublet_executor.service import serve

service.run("executor", serve)
