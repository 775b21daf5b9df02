# A local fleet: docker compose up. With this machine's GPUs too: docker compose --profile gpu up.
# Needs Docker Engine 26 or newer, for volume subpaths. See docs/deploy.md.
name: sublet

x-unprivileged: &unprivileged
  user: "10001:10001"
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-sublet: &sublet
  <<: *unprivileged
  image: sublet:local
  pull_policy: never # init builds it
  init: true
  depends_on: &after-init
    init: {condition: service_completed_successfully}

x-member: &member
  <<: *sublet
  depends_on:
    <<: *after-init
    broker: {condition: service_started}

x-node: &node
  <<: *member
  command: [sublet, node, --config, /etc/sublet/sublet.toml]
  # For harvest.stop_grace, and then the upload of guests' last files. With none to send, a node does not wait.
  stop_grace_period: 15m
  # Containers stop in the reverse order, so the scheduler's storage service is still there for those uploads.
  depends_on:
    <<: *after-init
    broker: {condition: service_started}
    scheduler: {condition: service_started}
  # Docker's default profiles, and the covers that it puts on /proc, forbid a guest's sandbox.
  security_opt: ["no-new-privileges:true", seccomp=unconfined, apparmor=unconfined, systempaths=unconfined]

x-telemetry: &telemetry
  SUBLET_METRICS_HOST: 0.0.0.0
  OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318
  OTEL_EXPORTER_OTLP_PROTOCOL: http/protobuf

x-lending: &lending
  <<: *telemetry
  SUBLET_NODE_LISTEN: 0.0.0.0:9876
  SUBLET_HARVEST_ALLOW_EXEC: "true"
  SUBLET_GUESTS_NETWORK: ${GUESTS_NETWORK:-false}

x-simulating: &simulating
  <<: *lending
  SUBLET_NODE_SIMULATE: "4"
  SUBLET_TRUST_GUESTS: ${TRUST_GUESTS:-false}
  SUBLET_HARVEST_IDLE_WINDOW: 2s

# Each container gets only its own part of the fleet's folder. That part does not exist until init
# has run, and nocopy keeps Docker from looking for it when the container is created.
x-part: &part
  type: volume
  source: fleet
  target: /etc/sublet
  read_only: true

services:
  # Also the admin's shell: docker compose run --rm init sublet user add alice
  init:
    <<: *sublet
    build: {context: ., dockerfile: deploy/Dockerfile}
    command: sublet init --if-missing --broker broker --user demo --node sim-1 --node sim-2 --node gpu
    environment:
      SUBLET_FLEET: /fleet
      SUBLET_CREDENTIALS: /fleet/users/admin/credentials.json
    volumes: ["fleet:/fleet"]
    depends_on: {}
    restart: "no"

  broker:
    <<: *sublet
    command: [sublet, broker, /etc/sublet, --store, /var/lib/sublet]
    volumes:
      - {<<: *part, volume: {nocopy: true, subpath: brokers/broker}}
      - store:/var/lib/sublet
    ports: ["127.0.0.1:${NATS_PORT:-4222}:4222"]

  scheduler:
    <<: *member
    command: [sublet, scheduler, --config, /etc/sublet/sublet.toml]
    environment:
      <<: *telemetry
      SUBLET_AUTH_TOKEN_FILE: /run/secrets/token
    volumes:
      - {<<: *part, volume: {nocopy: true, subpath: scheduler}}
      - {<<: *part, target: /run/secrets/token, volume: {nocopy: true, subpath: users/demo/token}}

  # Also the user's shell: docker compose exec gateway sublet jobs
  gateway:
    <<: *member
    command: [sublet, gateway, --config, /etc/sublet/sublet.toml]
    environment:
      <<: *telemetry
      SUBLET_GATEWAY_LISTEN: 0.0.0.0:9877
      SUBLET_GATEWAY_TRACE_URL: "http://localhost:${JAEGER_PORT:-16686}/trace/{trace_id}"
      SUBLET_CREDENTIALS: /etc/sublet/credentials.json
    volumes:
      - {<<: *part, volume: {nocopy: true, subpath: users/demo}}
    ports: ["127.0.0.1:${GATEWAY_PORT:-9877}:9877"]
    # Passes once a scheduler answers, so that after `up --wait` a plain publish is stored.
    healthcheck:
      test: [CMD, sublet, gpus]
      interval: 1m
      start_period: 1m
      start_interval: 1s

  # A node knows leftover guests by its folder's path, so no two on a machine may have the same.
  sim-1:
    <<: *node
    environment: {<<: *simulating, SUBLET_STATE: /var/lib/sublet/sim-1}
    volumes:
      - {<<: *part, volume: {nocopy: true, subpath: nodes/sim-1}}
      - sim-1:/var/lib/sublet

  sim-2:
    <<: *node
    environment: {<<: *simulating, SUBLET_STATE: /var/lib/sublet/sim-2}
    volumes:
      - {<<: *part, volume: {nocopy: true, subpath: nodes/sim-2}}
      - sim-2:/var/lib/sublet

  gpu:
    <<: *node
    profiles: [gpu]
    image: sublet:local-cuda # with CuPy, for pulses
    build: {context: ., dockerfile: deploy/Dockerfile, args: {EXTRAS: cuda12}}
    shm_size: 1gb
    ulimits: {memlock: -1} # NCCL locks memory
    pid: host # or it could not see the owners' processes
    environment: {<<: *lending, SUBLET_STATE: /var/lib/sublet/gpu}
    volumes:
      - {<<: *part, volume: {nocopy: true, subpath: nodes/gpu}}
      - gpu:/var/lib/sublet
      # NVIDIA's toolkit covers part of /proc, and a sandbox gets its own only if there is one with nothing covered.
      - /proc:/run/host-proc
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu, compute, utility]}

  jaeger:
    <<: *unprivileged
    image: jaegertracing/jaeger:2.10.0
    environment:
      JAEGER_LISTEN_HOST: 0.0.0.0
    ports: ["127.0.0.1:${JAEGER_PORT:-16686}:16686"]

  prometheus:
    <<: *unprivileged
    image: prom/prometheus:v3.5.0
    depends_on: *after-init
    tmpfs: ["/prometheus:uid=10001,gid=10001"]
    volumes:
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/alerts.yml:/etc/prometheus/alerts.yml:ro
      - {<<: *part, target: /run/secrets/demo, volume: {nocopy: true, subpath: users/demo/token}}
      - {<<: *part, target: /run/secrets/sim-1, volume: {nocopy: true, subpath: nodes/sim-1/token}}
      - {<<: *part, target: /run/secrets/sim-2, volume: {nocopy: true, subpath: nodes/sim-2/token}}
      - {<<: *part, target: /run/secrets/gpu, volume: {nocopy: true, subpath: nodes/gpu/token}}
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]

  # Anybody who reaches it may look. It has no account, so nobody can change it.
  grafana:
    <<: *unprivileged
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/sublet.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    tmpfs: ["/var/lib/grafana:uid=10001,gid=10001"]
    volumes: ["./deploy/grafana:/etc/grafana/provisioning:ro"]
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]

volumes:
  fleet:
  store:
  sim-1:
  sim-2:
  gpu:
