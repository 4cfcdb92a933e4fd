# Two replicas behind HAProxy, with their sessions in Valkey:
#   docker compose -f docker-compose.replicas.yml up --build
# Ports are published on loopback only. docker-compose.tls.yml opens gRPC to other machines.
name: gatrack-replicas

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]

x-replica: &replica
  <<: *confined
  # This target serves only `fast`. The others need `cuda`, with GATRACK_DEVICE: cpu if no GPU.
  build: { context: ., target: cpu }
  environment:
    GATRACK_STORE: redis://:${STORE_PASSWORD:-}@valkey:6379/0
    GATRACK_ALLOW_UNAUTHENTICATED: "true"
    GATRACK_LOG_FORMAT: json
    # Left alone, each replica would take every core.
    GATRACK_THREADS: ${REPLICA_THREADS:-2}
  depends_on: [valkey]
  networks: [default, store]
  # More than --drain-delay-s and --stop-grace-s together.
  stop_grace_period: 15s
  # Each worker passes its crops through up to 3.2 MB of this.
  shm_size: 1gb
  tmpfs: [/tmp]
  volumes:
    - downloads:/home/gatrack/.cache

services:
  replica-1: *replica
  replica-2: *replica

  haproxy:
    <<: *confined
    # Before 3.1, a stream that waits for its replica holds up the others on its connection.
    image: haproxy:3.2-alpine
    environment:
      PROXY_ADDRESS: :50051
      PROXY_METRICS_ADDRESS: :8405
      REPLICA_1: replica-1:50051
      REPLICA_1_METRICS_PORT: 9464
      REPLICA_2: replica-2:50051
      REPLICA_2_METRICS_PORT: 9464
    ports:
      - 127.0.0.1:50051:50051
    # The image's own signal waits for streams to end, which a camera's never does.
    stop_signal: SIGTERM
    volumes:
      - ./deploy/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro

  valkey:
    <<: *confined
    image: valkey/valkey:9.1-alpine
    user: valkey
    # No disk: snapshots are rewritten twice a second, and replicas refill an empty store.
    # No eviction: a full store refuses new sessions rather than lose old ones.
    command: >-
      valkey-server --save "" --maxmemory 1gb --maxmemory-policy noeviction
      --protected-mode no --requirepass "${STORE_PASSWORD:-}"
    networks: [store]

  prometheus:
    extends: { file: docker-compose.yml, service: prometheus }
    volumes:
      - ./deploy/prometheus/targets-replicas.yml:/etc/prometheus/targets.yml:ro

  grafana:
    extends: { file: docker-compose.yml, service: grafana }

networks:
  store:
    internal: true

volumes:
  downloads:
  prometheus:
