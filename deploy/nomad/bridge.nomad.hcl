# pillion-nomad, for the region that runs this job. It needs the resolver, from cluster.nomad.hcl.

variable "image_prefix" {
  description = "What stands before pillion-nomad, such as a registry and a slash"
  default     = ""
}

variable "tag" {
  description = "The image's tag"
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
  description = "On the host: credentials/nomad/"
  default     = "/etc/pillion"
}

variable "node_class" {
  description = "The class of the clients that hold those credentials; with none, any client"
  default     = ""
}

variable "pin" {
  description = "Whether to change the nodes' meta, and not only report"
  default     = false
}

variable "only" {
  description = "Which nodes to pin, as in node.class=canary; with none, all"
  type        = list(string)
  default     = []
}

variable "arguments" {
  description = "More flags, such as --cluster or --envoy-versions"
  type        = list(string)
  default     = []
}

variable "memory" {
  description = "In MiB"
  default     = 64
}

variable "cpu" {
  description = "In MHz"
  default     = 250
}

job "pillion-nomad" {
  node_pool = var.node_pool

  dynamic "constraint" {
    for_each = compact([var.node_class])

    content {
      attribute = "$${node.class}"
      value     = constraint.value
    }
  }

  group "nomad" {
    count = 2

    network {
      port "http" {}
    }

    service {
      name = "pillion"
      tags = ["nomad"]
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
      user   = "65532:65532"

      config {
        image           = "${var.image_prefix}pillion-nomad:${var.tag}"
        args            = concat([for condition in var.only : "--only=${condition}"], var.arguments)
        network_mode    = "host"
        readonly_rootfs = true
        volumes         = ["${var.config_dir}/credentials/nomad:/run/credentials:ro"]
      }

      env {
        NATS_URL               = var.nats_url
        NATS_CA                = "/run/credentials/ca.pem"
        NATS_NKEY              = "/run/credentials/nats.nk"
        CONSUL_HTTP_ADDR       = var.consul_address
        CONSUL_HTTP_TOKEN_FILE = "/run/credentials/consul-token"
        PILLION_HTTP           = "${NOMAD_ADDR_http}"
        PILLION_PIN            = var.pin

        # The client's own socket for tasks, which needs no TLS files.
        NOMAD_ADDR = "unix://${NOMAD_SECRETS_DIR}/api.sock"
      }

      # That socket wants a token even where ACLs are off. With ACLs, bind a policy to this job.
      identity {
        env = true
      }

      resources {
        memory = var.memory
        cpu    = var.cpu
      }
    }
  }
}
