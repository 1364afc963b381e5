# `pillion audit` on a schedule. It only reads, and needs no NATS. Docker's driver needs `volumes { enabled = true }`.

variable "image_prefix" {
  description = "What stands before pillion-cli, such as a registry and a slash"
  default     = ""
}

variable "tag" {
  description = "The image's tag"
  default     = "0.2.0"
}

variable "schedule" {
  description = "When it runs, as a cron expression. The alerts expect a run at least once an hour"
  default     = "*/15 * * * *"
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
  description = "On the host: credentials/audit/"
  default     = "/etc/pillion"
}

variable "node_class" {
  description = "The class of the clients that hold those credentials; with none, any client"
  default     = ""
}

variable "metrics_dir" {
  description = "On the host: the directory of node_exporter's textfile collector, which the user 65532 can write to"
  default     = "/var/lib/prometheus/node-exporter"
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

variable "pause_image" {
  description = "The clients' infra_image, or `default`. Set it if they use TLS, or on Nomad 1.6, whose agents do not tell a job"
  default     = ""
}

variable "arguments" {
  description = "More flags, such as --skip"
  type        = list(string)
  default     = []
}

variable "memory" {
  description = "In MiB"
  default     = 256
}

variable "cpu" {
  description = "In MHz"
  default     = 250
}

job "pillion-audit" {
  node_pool = var.node_pool
  type      = "batch"

  periodic {
    crons            = [var.schedule]
    prohibit_overlap = true
  }

  dynamic "constraint" {
    for_each = compact([var.node_class])

    content {
      attribute = "$${node.class}"
      value     = constraint.value
    }
  }

  group "audit" {
    # A run with findings fails, and running it again at once would change nothing.
    restart {
      attempts = 0
      mode     = "fail"
    }

    reschedule {
      attempts  = 0
      unlimited = false
    }

    task "audit" {
      driver = "docker"
      user   = "65532:65532"

      config {
        image = "${var.image_prefix}pillion-cli:${var.tag}"
        args = concat(
          ["audit", "--namespace=*", "--metrics-file=/run/metrics/pillion-audit.prom"],
          [for mirror in var.mirrors : "--mirror=${mirror}"],
          [for file in compact([var.registry_logins]) : "--docker-config=/run/registry-logins.json"],
          var.arguments,
        )
        network_mode    = "host"
        readonly_rootfs = true
        volumes = concat(
          ["${var.config_dir}/credentials/audit:/run/credentials:ro", "${var.metrics_dir}:/run/metrics"],
          [for file in compact([var.registry_logins]) : "${file}:/run/registry-logins.json:ro"],
        )
      }

      env {
        CONSUL_HTTP_ADDR       = var.consul_address
        CONSUL_HTTP_TOKEN_FILE = "/run/credentials/consul-token"
        PILLION_PAUSE_IMAGE    = var.pause_image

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
