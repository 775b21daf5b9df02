apiVersion: 1
providers:
  - {name: sublet, type: file, options: {path: /etc/grafana/provisioning/dashboards}}
