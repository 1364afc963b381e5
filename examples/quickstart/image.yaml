# The newest Envoy that the node's Consul agent supports.
kind: image
scope: dev
name: envoy
spec:
  role: sidecar
