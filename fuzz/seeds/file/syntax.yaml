%YAML 1.2
---
- &a {kind: node, scope: n, name: agent, spec: {meta: {? k : !!str 1}}}
- <<: *a
  b: |+
    text
  c: >-
    "d"
  'e': [~, 0x1, 1e3, "\u00e9", *a] # f
...
