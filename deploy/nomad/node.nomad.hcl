# pillion's node services, on every client of a pool. Docker's driver needs `volumes { enabled = true }`.

variable "image_prefix" {
  description = "What stands before pillion-<service>, such as a registry and a slash"
  default     = ""
}

variable "tag" {
  description = "The images' tag"
  default     = "0.2.0"
}

variable "nats_url" {
  description = "NATS's URLs, separated by commas"
  default     = "tls://nats.service.consul:4222"
}

variable "consul_address" {
  description = "The agent on each node"
  default     = "127.0.0.1:8500"
}

variable "node_pool" {
  description = "The pool of the clients to run on; `all` for any"
  default     = "default"
}

variable "config_dir" {
  description = "On the host: credentials/<role>/, and the secrets/ that specs may name"
  default     = "/etc/pillion"
}

variable "state_dir" {
  description = "On the host, owned by the user 65532. It must outlive allocations"
  default     = "/var/lib/pillion"
}

variable "node_name" {
  description = "Such as $${meta.pillion_node}; by default, the host name's first label in lower case"
  default     = ""
}

variable "csi_plugin" {
  description = "A CSI plugin's id; with none, the CSI service is left out"
  default     = ""
}

variable "csi_socket" {
  description = "Its socket on the host"
  default     = "/run/csi/csi.sock"
}

variable "memory" {
  description = "In MiB"
  type        = map(number)
  default     = { node = 24, bootstrap = 64, csi-node = 32 }
}

variable "cpu" {
  description = "In MHz"
  type        = map(number)
  default     = { node = 100, bootstrap = 250, csi-node = 250 }
}

variable "share_token" {
  description = "Give the bootstrap runner's own Consul token to each Envoy whose proxy names none"
  default     = false
}

locals {
  # Nomad's API and web interface do not allow `dirname` and `basename`.
  socket_dir  = regex_replace(var.csi_socket, "/[^/]*$", "")
  socket_name = regex_replace(var.csi_socket, "^.*/", "")

  environment = {
    NATS_URL               = var.nats_url
    NATS_CA                = "/run/credentials/ca.pem"
    NATS_NKEY              = "/run/credentials/nats.nk"
    CONSUL_HTTP_ADDR       = var.consul_address
    CONSUL_HTTP_TOKEN_FILE = "/run/credentials/consul-token"
    PILLION_SECRETS_DIR    = "/run/secrets"
    PILLION_HTTP           = "$${NOMAD_ADDR_http}"
    PILLION_STATE_DIR      = var.state_dir
  }

  # At the host's own path, so that the paths in statuses hold there. A plugin's mounts must show through.
  state = "${var.state_dir}:${var.state_dir}:rslave"

  services = {
    node      = { user = "65532:65532", image = "pillion-node", args = ["--host-root", "/host"], volumes = [local.state, "/:/host:ro,rslave"] }
    bootstrap = { user = "65532:65532", image = "pillion-bootstrap", args = compact([var.share_token ? "--share-token" : ""]), volumes = [local.state] }
    csi-node = {
      user    = "0:0"
      image   = "pillion-csi"
      args    = ["node", "--plugin", "${var.csi_plugin}=unix:///run/csi/${local.socket_name}"]
      volumes = [local.state, "${local.socket_dir}:/run/csi:ro"]
    }
  }
}

job "pillion-node" {
  node_pool = var.node_pool
  type      = "system"

  dynamic "group" {
    for_each = { for role, service in local.services : role => service if role != "csi-node" || var.csi_plugin != "" }
    labels   = [group.key]

    content {
      network {
        port "http" {}
      }

      service {
        name = "pillion"
        tags = [group.key]
        port = "http"

        check {
          type     = "http"
          path     = "/readyz"
          interval = "10s"
          timeout  = "3s"
        }
      }

      restart {
        mode  = "delay"
        delay = "2s"
      }

      task "service" {
        driver = "docker"
        user   = group.value.user

        config {
          image           = "${var.image_prefix}${group.value.image}:${var.tag}"
          args            = group.value.args
          network_mode    = "host"
          readonly_rootfs = true
          volumes = concat(group.value.volumes, [
            "${var.config_dir}/credentials/${group.key}:/run/credentials:ro",
            "${var.config_dir}/secrets:/run/secrets:ro",
          ])
        }

        env = merge(local.environment, { for name in compact([var.node_name]) : "PILLION_NODE" => name })

        resources {
          memory = var.memory[group.key]
          cpu    = var.cpu[group.key]
        }
      }
    }
  }
}
