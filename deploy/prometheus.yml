# For docker-compose.yml. Each node has a token of its own, and so a job of its own.
# A node's ports are the executor's, the HTTP API's and the sensor's. The scheduler's second is its storage service's.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: sublet
    authorization: {credentials_file: /run/secrets/demo}
    static_configs:
      - targets: ["scheduler:9879", "scheduler:9883", "gateway:9877"]

  - job_name: sim-1
    authorization: {credentials_file: /run/secrets/sim-1}
    static_configs:
      - targets: ["sim-1:9875", "sim-1:9876", "sim-1:9878"]

  - job_name: sim-2
    authorization: {credentials_file: /run/secrets/sim-2}
    static_configs:
      - targets: ["sim-2:9875", "sim-2:9876", "sim-2:9878"]

  # Down unless the gpu profile is on.
  - job_name: gpu
    authorization: {credentials_file: /run/secrets/gpu}
    static_configs:
      - targets: ["gpu:9875", "gpu:9876", "gpu:9878"]
