from sublet.daemon import main
from sublet_sensor.service import serve

main.run("sensor", serve)
