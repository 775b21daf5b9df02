from sublet import service
from sublet_api.service import serve

service.run("api", serve)
