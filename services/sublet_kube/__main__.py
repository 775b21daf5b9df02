from sublet.daemon import main
from sublet_kube.service import serve

main.run("kube", serve)
