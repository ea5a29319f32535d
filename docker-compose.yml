# docker compose up                        the default model on localhost:8000
# docker compose up gpu                    the same on a GPU, on localhost:8001
# docker compose up proxy                  two replicas behind HAProxy, on localhost:8080
# docker compose up first-stage            one model in two containers, on localhost:8002
# docker compose --profile monitoring up   adds Prometheus on localhost:9090 and Grafana on localhost:3000
name: latentserve

x-settings: &settings
  LATENTSERVE_MODEL:
  LATENTSERVE_API_KEY:
  LATENTSERVE_API_KEYS:
  LATENTSERVE_QUANTIZATION:
  LATENTSERVE_EMBEDDING_MODEL:
  LATENTSERVE_RERANK_MODEL:
  HF_TOKEN:

x-server: &server
  build: { context: ., target: cpu }
  environment: *settings
  volumes: [cache:/cache]
  read_only: true
  tmpfs: ["/tmp:exec"]
  cap_drop: [ALL]
  restart: on-failure:3
  stop_grace_period: 45s # longer than the shutdown delay and timeout together

services:
  server:
    <<: *server
    ports: ["${PUBLISH_ON:-127.0.0.1}:8000:8000"]

  gpu:
    <<: *server
    profiles: [gpu]
    build: { context: ., target: gpu }
    ports: ["${PUBLISH_ON:-127.0.0.1}:8001:8000"]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  replica:
    <<: *server
    profiles: [replicas]
    environment:
      <<: *settings
      LATENTSERVE_SHUTDOWN_DELAY: 5 # the proxy notices /ready within 3 s
      LATENTSERVE_FORWARDED_ALLOW_IPS: "*" # a replica publishes no port, so only the proxy brings it clients
    deploy:
      replicas: ${REPLICAS:-2}
      resources:
        limits: { cpus: "${REPLICA_CPUS:-2}", memory: "${REPLICA_MEMORY:-4g}" }

  proxy:
    profiles: [replicas]
    image: haproxy:3.0-alpine
    depends_on: [replica]
    environment:
      PROXY_ADDRESS: ":8080"
      REPLICA_DNS: replica:8000
    volumes: [./deploy/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro]
    ports: ["${PUBLISH_ON:-127.0.0.1}:8080:8080"]
    stop_grace_period: 45s

  # The stages' link has a network of its own, and only the first stage has an address there under this name.
  first-stage:
    <<: *server
    profiles: [stages]
    depends_on: [second-stage]
    environment: &stage
      <<: *settings
      LATENTSERVE_NNODES: 2
      LATENTSERVE_MASTER_ADDR: first-stage-link
    networks: { default: {}, link: { aliases: [first-stage-link] } }
    ports: ["${PUBLISH_ON:-127.0.0.1}:8002:8000"]

  second-stage:
    <<: *server
    profiles: [stages]
    environment: { <<: *stage, LATENTSERVE_NODE_RANK: 1 }
    networks: [default, link]

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    volumes: [./deploy/prometheus:/etc/prometheus:ro]
    environment: [PROMETHEUS_API_KEY] # an admin's key, for each key's usage. Prometheus reads it only from a file.
    tmpfs: [/run/latentserve]
    entrypoint: [sh, -c, 'echo "$$PROMETHEUS_API_KEY" > /run/latentserve/api-key && exec prometheus "$$@"', sh]
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    depends_on: [prometheus]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/latentserve.json
    volumes:
      - ./deploy/grafana/datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./deploy/grafana/dashboard.json:/etc/dashboards/latentserve.json:ro
    ports: ["127.0.0.1:3000:3000"]

networks:
  link: { internal: true }

volumes:
  cache:
