# A control plane, two workers and a demo trainer: docker compose up --build
# docs/operations/containers.md has the variables, the GPU profile, and how to add your own trainer.
name: feedline

x-container: &container
  build: &build
    context: .
    dockerfile: deploy/Dockerfile
    target: cpu
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-mounts:
  - &scripts ./deploy/compose:/compose:ro
  - &tokens tokens:/var/lib/feedline-tokens:ro
  - &data
    type: bind
    source: ${FEEDLINE_DATA:-./server/feedline_server/photos}
    target: /data
    read_only: true
    bind: {create_host_path: false}

x-daemon-environment: &daemon-environment
  FEEDLINE_CONTROL: http://control:8400  # also for the commands of `docker compose exec`
  FEEDLINE_HOST: 0.0.0.0
  FEEDLINE_TOKEN_FILE: /var/lib/feedline-tokens/token
  FEEDLINE_READ_TOKEN_FILE: /var/lib/feedline-tokens/read-token

x-health: &health
  interval: 5s
  timeout: 5s
  start_period: 2m

x-worker: &worker
  <<: *container
  entrypoint: [sh, /compose/worker.sh]
  environment:
    <<: *daemon-environment
    FEEDLINE_PORT: 8401
    FEEDLINE_METRICS_PORT: 8402
    FEEDLINE_TCP_PORT: 8403
    FEEDLINE_DATA_ROOT: /data
    FEEDLINE_SOCKET_DIR: /run/feedline
    # These two come from your shell, if it sets them.
    FEEDLINE_THREADS:
    FEEDLINE_MEMORY:
  volumes: [*scripts, *tokens, *data, "cache:/var/cache/feedline", "sockets:/run/feedline"]
  healthcheck:
    <<: *health
    test: [CMD, python, /compose/ready.py, "8402"]
  depends_on:
    control: {condition: service_healthy}
  restart: unless-stopped
  stop_grace_period: 30s  # a worker drains for up to 20 s

services:
  tokens:
    <<: *container
    entrypoint: [python, /compose/make_tokens.py, /var/lib/feedline-tokens]
    volumes: [*scripts, "tokens:/var/lib/feedline-tokens"]

  control:
    <<: *container
    command: [control]
    environment:
      <<: *daemon-environment
      FEEDLINE_PORT: 8400
      FEEDLINE_STATE_DIR: /var/lib/feedline
    ports: ["127.0.0.1:${FEEDLINE_PORT:-8400}:8400"]
    volumes: [*scripts, *tokens, "cache:/var/cache/feedline", "state:/var/lib/feedline"]
    healthcheck:
      <<: *health
      test: [CMD, python, /compose/ready.py, "8400"]
    depends_on:
      tokens: {condition: service_completed_successfully}
    restart: unless-stopped

  worker:
    <<: *worker
    command: [--device, cpu]
    deploy:
      replicas: 2

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build:
      <<: *build
      target: cuda
    command: [--device, gpu]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  trainer:
    <<: *container
    entrypoint: [python, /compose/trainer.py]
    environment:
      FEEDLINE_CONTROL: http://control:8400
      FEEDLINE_TOKEN_FILE: /var/lib/feedline-tokens/token  # the full one, since it registers its pipeline
      FEEDLINE_DATA:
    volumes: [*scripts, *tokens, "sockets:/run/feedline:ro"]
    depends_on:
      worker: {condition: service_healthy}
      # A loader keeps to the kind of worker that it starts with.
      gpu-worker: {condition: service_healthy, required: false}

volumes:
  tokens:
  state:
  sockets:
  cache:
