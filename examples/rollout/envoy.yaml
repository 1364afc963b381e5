# One image resource on every node. `pillion dev examples/rollout` applies it.
kind: rollout
scope: shop
name: envoy
spec:
  nodes: {}
  template:
    kind: image
    name: envoy
    spec: {versions: [1.30.1], verify: "off"}
