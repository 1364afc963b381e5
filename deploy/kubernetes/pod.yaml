# A pod in the mesh, with no injector, no shell and no consul binary. It needs Kubernetes 1.29 and a Consul agent on
# each host, and passes the `restricted` security level.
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
  securityContext:
    runAsNonRoot: true
    seccompProfile: {type: RuntimeDefault}
  volumes:
    - name: pillion
      emptyDir: {medium: Memory}
  initContainers:
    - name: pillion
      image: ${PILLION_IMAGE}
      args: [install, /pillion]
      volumeMounts: &mounts
        - {name: pillion, mountPath: /pillion}
      securityContext: &confined
        runAsUser: 65532
        runAsGroup: 65532
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      resources:
        limits: {memory: "${INIT_MEMORY}", cpu: "${INIT_CPUS}"}
    # As a sidecar container, this is ready before the application starts, and is stopped after it.
    - name: envoy
      restartPolicy: Always
      image: ${ENVOY_IMAGE}
      command: [/pillion/pillion-bootstrap]
      args:
        - run
        - --auth-method=${AUTH_METHOD}
        - --bearer-token-file=/var/run/secrets/kubernetes.io/serviceaccount/token
        - --meta=pod=$(POD_NAMESPACE)/$(POD_NAME)
        # With this, a container that was killed logs its last token out when it starts again.
        - --token-sink-file=/pillion/token
        - --http=:20300
        - --
        - --concurrency
        - "1"
      env:
        - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
        - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
        - {name: CONSUL_HTTP_ADDR, value: "$(HOST_IP):${CONSUL_PORT}"}
        - {name: CONSUL_GRPC_ADDR, value: "$(HOST_IP):${CONSUL_GRPC_PORT}"}
        - {name: TMPDIR, value: /pillion}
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
      startupProbe:
        httpGet: {path: /readyz, port: 20300}
        periodSeconds: 1
        failureThreshold: 120
      readinessProbe:
        httpGet: {path: /readyz, port: 20300}
      volumeMounts: *mounts
      securityContext: *confined
      resources:
        limits: {memory: "${SIDECAR_MEMORY}", cpu: "${SIDECAR_CPUS}"}
  containers:
    - name: app
      image: ${APP_IMAGE}
      ports:
        - containerPort: 8080
      securityContext:
        runAsUser: ${APP_USER}
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
