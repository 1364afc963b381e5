# The newest Envoy that the node's Consul agent supports.
kind: image
scope: dev
name: envoy
spec:
  role: sidecar
  # This keeps the quickstart off the network. Without it, the image is checked on Docker Hub.
  verify: "off"
