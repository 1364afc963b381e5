# The whole of pillion on one machine, as the node `dev`. `just up` makes the credentials in PILLION_STACK and starts it.

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-nats: &nats
  <<: *confined
  image: pillion-stack-nats
  command: [--config, /etc/nats/nats.conf]
  mem_limit: ${NATS_MEMORY:-512m}
  cpus: ${NATS_CPUS:-1}

x-nats-config: &nats-config ./nats/nats.conf:/etc/nats/nats.conf:ro
x-nats-credentials: &nats-credentials ${PILLION_STACK:?run just up}/credentials/nats:/etc/nats/credentials:ro

# Only paths: variables show in `docker inspect`.
x-environment: &environment
  NATS_URL: tls://nats-1:4222,tls://nats-2:4222,tls://nats-3:4222
  NATS_CA: /run/credentials/ca.pem
  NATS_NKEY: /run/credentials/nats.nk
  CONSUL_HTTP_ADDR: consul:8500
  CONSUL_HTTP_TOKEN_FILE: /run/credentials/consul-token
  PILLION_NODE: dev
  PILLION_SECRETS_DIR: /run/secrets

x-resolver: &resolver
  <<: *confined
  image: pillion-resolver:${PILLION_TAG:-latest}
  environment: *environment
  volumes: ["${PILLION_STACK}/credentials/resolver:/run/credentials:ro"]
  mem_limit: ${RESOLVER_MEMORY:-64m}
  cpus: ${RESOLVER_CPUS:-0.5}

x-ingress: &ingress
  <<: *confined
  image: pillion-ingress:${PILLION_TAG:-latest}
  command: [--datacenter, dc1]
  environment: *environment
  volumes:
    - ${PILLION_STACK}/credentials/ingress:/run/credentials:ro
    - ${PILLION_STACK}/secrets:/run/secrets:ro
  mem_limit: ${INGRESS_MEMORY:-80m}
  cpus: ${INGRESS_CPUS:-0.25}

x-csi-controller: &csi-controller
  <<: *confined
  image: pillion-csi:${PILLION_TAG:-latest}
  command: [controller, --plugin, "dir=unix:///run/csi/dev.sock"]
  # It must be able to write to the plugin's socket. Most plugins allow only 0:0.
  user: "${CSI_CONTROLLER_USER:-65532:0}"
  environment: *environment
  volumes:
    - ${PILLION_STACK}/credentials/csi-controller:/run/credentials:ro
    - ${PILLION_STACK}/secrets:/run/secrets:ro
    - csi-sockets:/run/csi:ro
  mem_limit: ${CSI_CONTROLLER_MEMORY:-32m}
  cpus: ${CSI_CONTROLLER_CPUS:-0.25}

x-rollout: &rollout
  <<: *confined
  image: pillion-rollout:${PILLION_TAG:-latest}
  environment: *environment
  volumes: ["${PILLION_STACK}/credentials/rollout:/run/credentials:ro"]
  mem_limit: ${ROLLOUT_MEMORY:-64m}
  cpus: ${ROLLOUT_CPUS:-0.25}

services:
  nats-1:
    <<: *nats
    environment: {SERVER_NAME: nats-1}
    volumes: [*nats-config, *nats-credentials, "nats-1:/data"]
    ports: ["127.0.0.1:${NATS_PORT_1:-4222}:4222"]
  nats-2:
    <<: *nats
    environment: {SERVER_NAME: nats-2}
    volumes: [*nats-config, *nats-credentials, "nats-2:/data"]
    ports: ["127.0.0.1:${NATS_PORT_2:-4223}:4222"]
  nats-3:
    <<: *nats
    environment: {SERVER_NAME: nats-3}
    volumes: [*nats-config, *nats-credentials, "nats-3:/data"]
    ports: ["127.0.0.1:${NATS_PORT_3:-4224}:4222"]

  consul:
    <<: *confined
    image: pillion-stack-consul
    command: [agent, -config-file, /etc/consul/consul.hcl, -config-file, /run/credentials/tokens.json]
    volumes:
      - ./consul/consul.hcl:/etc/consul/consul.hcl:ro
      - ${PILLION_STACK}/credentials/consul:/run/credentials:ro
      - consul:/data
    ports: ["127.0.0.1:${CONSUL_PORT:-8500}:8500"]
    mem_limit: ${CONSUL_MEMORY:-512m}
    cpus: ${CONSUL_CPUS:-1}

  # For the cluster. A lease picks the replica that acts.
  resolver-1: *resolver
  resolver-2: *resolver
  ingress-1: *ingress
  ingress-2: *ingress
  csi-controller-1: *csi-controller
  csi-controller-2: *csi-controller
  rollout-1: *rollout
  rollout-2: *rollout

  monitor:
    <<: *confined
    image: pillion-monitor:${PILLION_TAG:-latest}
    environment: *environment
    volumes: ["${PILLION_STACK}/credentials/monitor:/run/credentials:ro"]
    mem_limit: ${MONITOR_MEMORY:-64m}
    cpus: ${MONITOR_CPUS:-0.25}

  # For the node. On a real one, the agent also takes the host's network and its root: see the Nomad job.
  node:
    <<: *confined
    image: pillion-node:${PILLION_TAG:-latest}
    # Where workloads' ports are mapped, on the host.
    command: [--host-network, default=127.0.0.1]
    environment: *environment
    volumes: ["${PILLION_STACK}/credentials/node:/run/credentials:ro", "node:/var/lib/pillion"]
    mem_limit: ${NODE_MEMORY:-24m}
    cpus: ${NODE_CPUS:-0.1}

  bootstrap:
    <<: *confined
    image: pillion-bootstrap:${PILLION_TAG:-latest}
    environment:
      <<: *environment
      CONSUL_GRPC_ADDR: consul:8502
      PILLION_OUTPUT_DIR: ${PILLION_STACK}/proxies
      # With `true`, a proxy that names no token is given this service's own, which can register any service.
      PILLION_SHARE_TOKEN: ${PILLION_SHARE_TOKEN:-false}
    volumes:
      - ${PILLION_STACK}/credentials/bootstrap:/run/credentials:ro
      - ${PILLION_STACK}/secrets:/run/secrets:ro
      # At the host's own path, so that a status's `path` can be given to `docker run`.
      - ${PILLION_STACK}/proxies:${PILLION_STACK}/proxies
      - bootstrap:/var/lib/pillion
    mem_limit: ${BOOTSTRAP_MEMORY:-64m}
    cpus: ${BOOTSTRAP_CPUS:-0.25}

  csi-node:
    <<: *confined
    image: pillion-csi:${PILLION_TAG:-latest}
    command: [node, --plugin, "dir=unix:///run/csi/dev.sock", --root, "${PILLION_STACK}/volumes"]
    # It makes and removes the directories that the plugin mounts on.
    user: "0:0"
    cap_add: [DAC_OVERRIDE]
    environment: *environment
    volumes:
      - ${PILLION_STACK}/credentials/csi-node:/run/credentials:ro
      - ${PILLION_STACK}/secrets:/run/secrets:ro
      - ${PILLION_STACK}/volumes:${PILLION_STACK}/volumes:rslave
      - csi-sockets:/run/csi:ro
      - csi-node:/var/lib/pillion
    mem_limit: ${CSI_NODE_MEMORY:-32m}
    cpus: ${CSI_NODE_CPUS:-0.25}

  # Only with COMPOSE_PROFILES=workload: whoever may publish can then run containers on this machine.
  workload:
    <<: *confined
    profiles: [workload]
    image: pillion-workload:${PILLION_TAG:-latest}
    command: [--driver, docker, --volume-root, "${PILLION_STACK}/volumes"]
    user: "0:0"
    # To read the bootstraps, to remove what tasks have written, and to end a script check that hangs.
    cap_add: [DAC_OVERRIDE, FOWNER, KILL]
    pid: host
    environment:
      <<: *environment
      PILLION_STATE_DIR: ${PILLION_STACK}/groups
      PILLION_RESOLV_CONF: /etc/resolv.conf.host
    volumes:
      - ${PILLION_STACK}/credentials/workload:/run/credentials:ro
      - ${PILLION_STACK}/secrets:/run/secrets:ro
      - /var/run/docker.sock:/var/run/docker.sock
      # At the host's own paths, which is where Docker looks for them.
      - ${PILLION_STACK}/groups:${PILLION_STACK}/groups
      - ${PILLION_STACK}/proxies:${PILLION_STACK}/proxies:ro
      - ${PILLION_STACK}/volumes:${PILLION_STACK}/volumes:ro,rslave
      # The host's resolver, in place of the one that Docker gives this container.
      - /etc/resolv.conf:/etc/resolv.conf.host:ro
      - /run/systemd/resolve:/run/systemd/resolve:ro
    mem_limit: ${WORKLOAD_MEMORY:-32m}
    cpus: ${WORKLOAD_CPUS:-0.25}

  # Put your own plugin here.
  csi-plugin:
    <<: *confined
    image: pillion-csi-dir:${PILLION_TAG:-latest}
    command: [--data-dir, /data, --node-id, dev, --log-format, json]
    cap_add: [SYS_ADMIN, DAC_OVERRIDE]
    # Docker's usual profile forbids mounting.
    security_opt: ["apparmor:unconfined"]
    network_mode: none
    environment: {CSI_ENDPOINT: "unix:///run/csi/dev.sock"}
    volumes:
      - ${PILLION_STACK}/volumes:${PILLION_STACK}/volumes:rshared
      - csi-sockets:/run/csi
      - csi-data:/data
    mem_limit: ${CSI_PLUGIN_MEMORY:-24m}
    cpus: ${CSI_PLUGIN_CPUS:-0.25}

  # Not started with the rest: `just compose run --rm admin gc`.
  admin:
    <<: *confined
    restart: "no"
    profiles: [admin]
    image: pillion-cli:${PILLION_TAG:-latest}
    environment: *environment
    volumes: ["${PILLION_STACK}/credentials/admin:/run/credentials:ro"]
    healthcheck: {disable: true}

volumes:
  nats-1:
  nats-2:
  nats-3:
  consul:
  node:
  bootstrap:
  csi-node:
  csi-data:
  csi-sockets:
