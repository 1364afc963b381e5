service {
  name = "client"
  connect {
    sidecar_service {
      proxy {
        upstreams {
          destination_name = "web"
          local_bind_port  = 9191
        }
      }
    }
  }
}
