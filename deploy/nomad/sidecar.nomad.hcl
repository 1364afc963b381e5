# A Connect service on an unmodified Nomad, whose Envoy follows each new token that Nomad writes for it.
#
# Copy the task `pillion` and the `sidecar_task` into your own group.
variable "pillion_image" {
  default = "pillion-bootstrap:0.2.0"
}

variable "app_image" {
  default = "docker.io/library/busybox:1.36"
}

job "menu" {
  group "menu" {
    network {
      mode = "bridge"
    }

    service {
      name = "menu"
      port = "8080"

      connect {
        sidecar_service {}

        sidecar_task {
          # Envoy's image drops root in the entrypoint that is replaced here.
          user         = "65534"
          kill_timeout = "10s"

          env {
            TMPDIR = "${NOMAD_TASK_DIR}"
          }

          config {
            # Nomad starts the sidecar beside the task `pillion`, and not after it.
            entrypoint = ["sh", "-c", "until [ -x $0 ]; do sleep 0.1; done; exec $0 \"$@\""]
            args = [
              "${NOMAD_ALLOC_DIR}/pillion-bootstrap", "run", "--bootstrap", "${NOMAD_SECRETS_DIR}/envoy_bootstrap.json",
              "--", "-l", "${meta.connect.log_level}", "--concurrency", "${meta.connect.proxy_concurrency}",
            ]
          }
        }
      }
    }

    task "pillion" {
      driver = "docker"

      lifecycle {
        hook = "prestart"
      }

      config {
        image = var.pillion_image
        args  = ["install", "${NOMAD_ALLOC_DIR}"]
      }

      resources {
        cpu    = 50
        memory = 32
      }
    }

    task "app" {
      driver = "docker"

      config {
        image      = var.app_image
        entrypoint = ["sh", "-c", "echo soup > /local/index.html; exec httpd -f -p 127.0.0.1:8080 -h /local"]
      }

      resources {
        cpu    = 50
        memory = 32
      }
    }
  }
}
