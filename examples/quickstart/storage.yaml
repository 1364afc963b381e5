# A volume of the plugin `dir`, and a claim that mounts it on the node `dev`.
kind: volume
scope: dir
name: shop-db
spec:
  external_id: vol-shop-db
  access_mode: single-node-writer
---
kind: claim
scope: dev
name: dir.shop-db
spec:
  volume: shop-db
