# Registers `web` and its sidecar with Consul, and writes the sidecar's Envoy bootstrap.
kind: proxy
scope: dev
name: web
labels: {repo: shop}
spec:
  services:
    - name: web
      port: 8080
      connect:
        sidecar_service:
          proxy:
            upstreams:
              - {destination_name: db, local_bind_port: 5432}
