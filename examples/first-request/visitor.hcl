# What is sent to port 21903 goes to `menu`, through both sidecars and with mTLS between them.
service {
  name    = "visitor"
  address = "127.0.0.1"

  connect {
    sidecar_service {
      port = 21902
      proxy {
        local_service_port = 1
        upstreams {
          destination_name = "menu"
          local_bind_port  = 21903
        }
      }
    }
  }
}
