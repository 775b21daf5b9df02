from sublet import service
from sublet_gateway.service import serve

service.run("gateway", serve)
