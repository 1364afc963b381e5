# The newest Envoy that the Consul agent supports.
kind: image
scope: dev
name: envoy
spec:
  role: sidecar
  platform: linux/amd64
