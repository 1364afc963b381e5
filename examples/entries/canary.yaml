# Sends a tenth of the requests for `api` to its second version. The order of these does not matter.
kind: entry
scope: dc1
name: service-splitter.api
spec:
  entry:
    Kind: service-splitter
    Name: api
    Splits:
      - {Weight: 90, ServiceSubset: v1}
      - {Weight: 10, ServiceSubset: v2}
---
kind: entry
scope: dc1
name: service-resolver.api
spec:
  entry:
    Kind: service-resolver
    Name: api
    Subsets:
      v1: {Filter: Service.Meta.version == 1}
      v2: {Filter: Service.Meta.version == 2}
---
kind: entry
scope: dc1
name: service-defaults.api
spec:
  entry: {Kind: service-defaults, Name: api, Protocol: http}
