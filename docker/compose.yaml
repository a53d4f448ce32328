# Two read-only replicas behind HAProxy. See docs/operations.md.
#   KERNDEX_TOKEN=... REGISTRY=/srv/kernels docker compose -f docker/compose.yaml up --detach --wait
name: kerndex

x-locked: &locked
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-replica: &replica
  <<: *locked
  init: true
  build: { context: .., dockerfile: docker/Dockerfile, target: cpu }
  environment:
    KERNDEX_TOKEN: ${KERNDEX_TOKEN:?set it to a long random text}
  volumes:
    # The folder, and not the file: a rebuild replaces the file, and pushes lie beside it.
    - ${REGISTRY:?set it to the absolute path of the folder that has kernels.kdx}:/registry:ro
  stop_grace_period: 40s  # Longer than the server's drain.

services:
  replica-a: *replica
  replica-b: *replica
  proxy:
    <<: *locked
    image: haproxy:3.2-alpine
    ports: ["${LISTEN:-127.0.0.1:8470}:8470"]
    volumes: ["./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    depends_on:
      replica-a: { condition: service_healthy }
      replica-b: { condition: service_healthy }
