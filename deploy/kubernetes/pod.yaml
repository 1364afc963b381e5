# A pod in the mesh, with no injector, no shell and no consul binary. It needs a Consul agent on each host.
#
#   . deploy/kubernetes/pod.env && envsubst < deploy/kubernetes/pod.yaml | kubectl apply -f -
apiVersion: v1
kind: Pod
metadata:
  name: web
  annotations:
    consul.hashicorp.com/connect-inject: "false"
spec:
  # The auth method binds this name to the service.
  serviceAccountName: web
  volumes:
    - name: pillion
      emptyDir: {medium: Memory}
  initContainers:
    - name: pillion
      image: ${PILLION_IMAGE}
      args:
        - once
        - --output=/pillion/envoy.json
        - --install=/pillion
        - --auth-method=${AUTH_METHOD}
        - --bearer-token-file=/var/run/secrets/kubernetes.io/serviceaccount/token
        - --meta=pod=$(POD_NAMESPACE)/$(POD_NAME)
      # A stop hook's arguments are not expanded, so all that it shares with this container is in variables.
      env: &env
        - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
        - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
        - {name: CONSUL_HTTP_ADDR, value: "$(HOST_IP):${CONSUL_PORT}"}
        - {name: CONSUL_GRPC_ADDR, value: "$(HOST_IP):${CONSUL_GRPC_PORT}"}
        - {name: PILLION_TOKEN_SINK_FILE, value: /pillion/token}
        - name: PILLION_DEFINITION
          value: |
            service {
              name    = "web"
              id      = "$(POD_NAMESPACE)-$(POD_NAME)"
              address = "$(POD_IP)"
              port    = 8080
              connect {
                sidecar_service {
                  port = 20000
                  check {
                    tcp                               = "$(POD_IP):20000"
                    interval                          = "10s"
                    deregister_critical_service_after = "10m"
                  }
                }
              }
            }
      volumeMounts: &mounts
        - {name: pillion, mountPath: /pillion}
      # One user for both containers, since only the bootstrap's owner can read it.
      securityContext: &confined
        runAsUser: 65532
        runAsGroup: 65532
        runAsNonRoot: true
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      resources:
        limits: {memory: "${INIT_MEMORY}", cpu: "${INIT_CPUS}"}
  containers:
    - name: app
      image: ${APP_IMAGE}
      ports:
        - containerPort: 8080
    - name: envoy
      image: ${ENVOY_IMAGE}
      command: [envoy, --config-path, /pillion/envoy.json, --disable-hot-restart, --concurrency, "1"]
      env: *env
      volumeMounts: *mounts
      securityContext: *confined
      lifecycle:
        preStop:
          exec:
            command: [/pillion/pillion-bootstrap, deregister]
      resources:
        limits: {memory: "${SIDECAR_MEMORY}", cpu: "${SIDECAR_CPUS}"}
