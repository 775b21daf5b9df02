from sublet import service
from sublet_sensor.service import serve

service.run("sensor", serve)
