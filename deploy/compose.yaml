# A prefill and a decode worker on one machine, at 127.0.0.1:7100 (gRPC) and :8100 (HTTP):
#
#   MODEL=HuggingFaceTB/SmolLM2-135M-Instruct docker compose -f deploy/compose.yaml up
#
# Its API key is made at the first start, and kept in a volume:
#
#   export KVRELAY_API_KEY=$(docker compose -f deploy/compose.yaml exec -T decode cat /etc/kvrelay/keys/client-key)
name: kvrelay

x-model: &model ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}

x-container: &container
  image: kvrelay:0.2.0
  pull_policy: never
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes: ["models:/var/cache/kvrelay"]

x-worker: &worker
  <<: *container
  depends_on:
    pull: {condition: service_completed_successfully}
    keys: {condition: service_completed_successfully}
  environment:
    KVRELAY_MODEL: *model
    KVRELAY_WORKER_KEY_FILE: /etc/kvrelay/keys/worker-keys
    HF_HUB_OFFLINE: "1"
  restart: unless-stopped
  # Longer than --drain-timeout.
  stop_grace_period: 30s

services:
  pull:
    <<: *container
    build: {context: .., dockerfile: deploy/Dockerfile, target: cpu}
    command: [kvrelay, pull, *model]
    environment: [HF_TOKEN, HF_ENDPOINT]

  # With the owner "-", a new key reaches the sessions of the last one, and those made without keys.
  keys:
    <<: *container
    depends_on:
      pull: {condition: service_completed_successfully}
    command:
      - sh
      - -ec
      - |
        cd /etc/kvrelay/keys
        umask 077
        new_key() { od -An -N24 -tx1 /dev/urandom | tr -d ' \n'; }
        test -s worker-keys || new_key >worker-keys
        test -s client-key || new_key >client-key
        test -e api-keys || echo "$$(cat client-key) -" >api-keys
    volumes: ["keys:/etc/kvrelay/keys"]

  prefill:
    <<: *worker
    command: [kvrelay-prefill, "--listen=0.0.0.0:7101", "--http=0.0.0.0:8101"]
    volumes: ["models:/var/cache/kvrelay", "keys:/etc/kvrelay/keys:ro"]

  decode:
    <<: *worker
    command:
      - kvrelay-decode
      - --listen=0.0.0.0:7100
      - --http=0.0.0.0:8100
      - --prefill=prefill:7101
      - --state-dir=/var/lib/kvrelay
      - --api-keys-file=/etc/kvrelay/keys/api-keys
    volumes: ["models:/var/cache/kvrelay", "keys:/etc/kvrelay/keys:ro", "state:/var/lib/kvrelay"]
    ports: ["127.0.0.1:7100:7100", "127.0.0.1:8100:8100"]
    healthcheck:
      test: [CMD, sh, -c, "KVRELAY_API_KEY=$$(cat /etc/kvrelay/keys/client-key) kvrelay info"]
      start_period: 5m

volumes:
  keys:
  models:
  state:
