# The application listens on loopback, and its sidecar takes the mesh's requests on port 21901.
service {
  name    = "menu"
  address = "127.0.0.1"
  port    = 21900

  connect {
    sidecar_service {
      port = 21901
      check {
        tcp      = "127.0.0.1:21901"
        interval = "1s"
      }
    }
  }
}
