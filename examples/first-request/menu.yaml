# The application listens on loopback, and its sidecar takes the mesh's requests on port 21201.
kind: proxy
scope: dev
name: menu
spec:
  relay: true
  admin_bind: 127.0.0.1:21204
  services:
    - name: menu
      address: 127.0.0.1
      port: 21200
      check: {tcp: "127.0.0.1:21200", interval: 1s}
      connect:
        sidecar_service:
          port: 21201
          # These are Consul's default checks, but more frequent. The second takes the sidecar out with its application.
          checks:
            - {tcp: "127.0.0.1:21201", interval: 1s}
            - {alias_service: menu}
