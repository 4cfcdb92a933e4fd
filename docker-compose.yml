# CPU:  docker compose up --build
# GPU:  docker compose --profile gpu up --build gatrack-gpu prometheus
# The server has no authentication, so every port is published on loopback only.
name: gatrack

x-server: &server
  ports:
    - 127.0.0.1:50051:50051
    - 127.0.0.1:9464:9464
  restart: unless-stopped
  stop_grace_period: 15s
  read_only: true
  tmpfs: [/tmp]
  volumes:
    - downloads:/home/gatrack/.cache
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]

services:
  gatrack:
    <<: *server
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
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    restart: unless-stopped
    volumes:
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus

volumes:
  downloads:
  prometheus:
