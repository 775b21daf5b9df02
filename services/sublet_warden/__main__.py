from sublet import service
from sublet_warden.service import serve

service.run("warden", serve)
