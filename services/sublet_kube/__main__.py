from sublet import service
from sublet_kube.service import serve

service.run("kube", serve)
