# An ingress gateway's entry, with one listener in front of `web`.
kind: ingress
scope: dc1
name: edge
labels: {repo: shop}
spec:
  entry:
    listeners:
      - port: 8443
        protocol: tcp
        services:
          - name: web
