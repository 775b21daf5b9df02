from sublet import service
from sublet_policy.service import serve

service.run("policy", serve)
