# Two groups on bridge networks. `visitor` fetches a page from `menu` every second, through both sidecars.
kind: workload
scope: dev
name: menu
spec:
  network: {mode: bridge}
  services:
    - name: menu
      port: 8080
      connect: {sidecar_service: {}}
  tasks:
    - name: web
      driver: docker
      config:
        image: docker.io/library/busybox:1.36
        command: sh
        args: [-c, "echo soup > /local/index.html; exec httpd -f -p 127.0.0.1:8080 -h /local"]
      resources: {memory: 16}
      kill_timeout: 0s
---
kind: workload
scope: dev
name: visitor
spec:
  network: {mode: bridge}
  services:
    - name: visitor
      connect:
        sidecar_service:
          proxy:
            upstreams: [{destination_name: menu, local_bind_port: 9090}]
  tasks:
    - name: client
      driver: docker
      config:
        image: docker.io/library/busybox:1.36
        command: sh
        args: [-c, "while sleep 1; do wget -q -O - http://${NOMAD_UPSTREAM_ADDR_menu}/ || echo refused; done"]
      resources: {memory: 16}
      kill_timeout: 0s
