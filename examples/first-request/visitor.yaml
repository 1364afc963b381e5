# What is sent to port 21203 goes to `menu`, through both sidecars and with mTLS between them.
kind: proxy
scope: dev
name: visitor
spec:
  relay: true
  admin_bind: 127.0.0.1:21205
  services:
    - name: visitor
      address: 127.0.0.1
      port: 21206
      connect:
        sidecar_service:
          port: 21202
          # These are Consul's default checks, but more frequent. The second takes the sidecar out with its application.
          checks:
            - {tcp: "127.0.0.1:21202", interval: 1s}
            - {alias_service: visitor}
          proxy:
            upstreams:
              - {destination_name: menu, local_bind_port: 21203}
