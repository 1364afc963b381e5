# pillion's cluster services. Docker's driver needs `volumes { enabled = true }`, and the streams need `pillion setup`.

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

variable "node_class" {
  description = "The class of the clients that hold these services' credentials; with none, any client"
  default     = ""
}

variable "mirrors" {
  description = "Registries to read in place of others, as in docker.io=mirror.example/hub"
  type        = list(string)
  default     = []
}

variable "registry_logins" {
  description = "On the host: a Docker config.json that the user 65532 can read"
  default     = ""
}

variable "resolver_arguments" {
  description = "More flags for the resolver, such as --plain-http"
  type        = list(string)
  default     = []
}

variable "consul_datacenter" {
  description = "The federation's primary datacenter"
  default     = "dc1"
}

variable "rollout" {
  description = "Whether to run pillion-rollout, which needs credentials of its own"
  type        = bool
  default     = false
}

variable "csi_plugin" {
  description = "A CSI plugin's id; with none, the CSI service is left out"
  default     = ""
}

variable "csi_socket" {
  description = "Its socket on the host"
  default     = "/run/csi/csi.sock"
}

variable "csi_user" {
  description = "Who may write to that socket; most plugins allow only 0:0"
  default     = "65532:0"
}

variable "memory" {
  description = "In MiB"
  type        = map(number)
  default     = { resolver = 64, ingress = 80, csi-controller = 32, rollout = 64, monitor = 64 }
}

variable "cpu" {
  description = "In MHz"
  type        = map(number)
  default     = { resolver = 500, ingress = 250, csi-controller = 250, rollout = 250, monitor = 250 }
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
  }

  left_out = compact([var.csi_plugin == "" ? "csi-controller" : "", var.rollout ? "" : "rollout"])

  services = {
    resolver = {
      count = 2
      image = "pillion-resolver"
      args = concat(
        [for mirror in var.mirrors : "--mirror=${mirror}"],
        [for file in compact([var.registry_logins]) : "--docker-config=/run/registry-logins.json"],
        var.resolver_arguments,
      )
      volumes = [for file in compact([var.registry_logins]) : "${file}:/run/registry-logins.json:ro"]
    }
    ingress = { count = 2, image = "pillion-ingress", args = ["--datacenter", var.consul_datacenter], volumes = [] }
    rollout = { count = 2, image = "pillion-rollout", args = [], volumes = [] }
    monitor = { count = 1, image = "pillion-monitor", args = [], volumes = [] }
    csi-controller = {
      count   = 2
      image   = "pillion-csi"
      args    = ["controller", "--plugin", "${var.csi_plugin}=unix:///run/csi/${local.socket_name}"]
      volumes = ["${local.socket_dir}:/run/csi:ro"]
    }
  }
}

job "pillion" {
  node_pool = var.node_pool

  # One at a time, so that a standby is there to take the lease.
  update {
    max_parallel = 1
    auto_revert  = true
  }

  dynamic "constraint" {
    for_each = compact([var.node_class])

    content {
      attribute = "$${node.class}"
      value     = constraint.value
    }
  }

  spread {
    attribute = "${node.unique.id}"
  }

  dynamic "group" {
    for_each = { for role, service in local.services : role => service if !contains(local.left_out, role) }
    labels   = [group.key]

    content {
      count = group.value.count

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
        user   = group.key == "csi-controller" ? var.csi_user : "65532:65532"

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

        env = local.environment

        resources {
          memory = var.memory[group.key]
          cpu    = var.cpu[group.key]
        }
      }
    }
  }
}
