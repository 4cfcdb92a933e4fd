# One server, with Prometheus and Grafana. docker-compose.replicas.yml has two behind a proxy.
# CPU:  docker compose up --build
# GPU:  docker compose --profile gpu up --build gatrack-gpu prometheus grafana
# Nothing here asks for a password, so every port is published on loopback only.
name: gatrack

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]

x-server: &server
  <<: *confined
  environment:
    GATRACK_ALLOW_UNAUTHENTICATED: "true"
  ports:
    - 127.0.0.1:50051:50051
    - 127.0.0.1:9464:9464
  stop_grace_period: 15s
  # Each worker passes its crops through up to 3.2 MB of this.
  shm_size: 1gb
  read_only: true
  tmpfs: [/tmp]
  volumes:
    - downloads:/home/gatrack/.cache

services:
  gatrack:
    <<: *server
    # This target serves only `fast`. docs/deployment.md shows how to serve the others on a CPU.
    build: { context: ., target: cpu }

  gatrack-gpu:
    <<: *server
    profiles: [gpu]
    build: { context: ., target: cuda }
    networks:
      default:
        # Prometheus finds either server under this name.
        aliases: [gatrack]
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - ./deploy/prometheus/targets-single.yml:/etc/prometheus/targets.yml:ro
      - prometheus:/prometheus

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.0
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./deploy/grafana/grafana.ini:/etc/grafana/grafana.ini:ro
      - ./deploy/grafana/datasource.yml:/etc/grafana/provisioning/datasources/gatrack.yml:ro
      - ./deploy/grafana/provider.yml:/etc/grafana/provisioning/dashboards/gatrack.yml:ro
      - ./deploy/grafana/dashboard.json:/etc/grafana/dashboards/gatrack.json:ro

volumes:
  downloads:
  prometheus:
