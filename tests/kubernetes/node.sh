# Makes a Kubernetes node with a Consul agent out of the empty namespaces that it runs in.

# The configuration files use these.
export node_ip=10.87.0.1 pod_subnet=10.87.0.0/24 admin_token
export KUBECONFIG=$work/kubeconfig.yaml CONTAINERD_ADDRESS=$work/containerd.sock CONTAINERD_NAMESPACE=k8s.io

start() { "${@:2}" &>"$work/logs/$1.log" & } # NAME COMMAND...

set_up_machine() {
  local name file
  for name in /run /var/lib /var/log; do
    mount -t tmpfs -o mode=755 tmpfs "$name"
  done
  # With protectKernelDefaults the kubelet only reads these, and refuses to start if they differ.
  for name in "${!kubelet_sysctls[@]}"; do
    file=/run/${name//\//.}
    echo "${kubelet_sysctls[$name]}" >"$file"
    mount --bind "$file" "/proc/sys/$name"
  done
  # unshare has made every mount private, so these are shared with the containers and not with the machine.
  mount --make-rshared /
  echo node >/proc/sys/kernel/hostname
  ip link set lo up
  # Without an address of its own, a bridge takes that of a port, and changes it as pods come and go.
  ip link add pods address 02:00:00:00:00:01 type bridge
  ip address add "$node_ip/24" dev pods
  ip link set pods up

  admin_token=$(openssl rand -hex 16)
  for file in "$here"/config/*; do
    envsubst <"$file" >"${file##*/}"
  done
}

start_kubernetes() {
  local image
  echo "$admin_token,admin,admin,system:masters" >tokens.csv
  openssl genrsa -out accounts.key 2048 2>/dev/null
  start etcd etcd --data-dir /var/lib/etcd
  start apiserver kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir certificates \
    --bind-address "$node_ip" --advertise-address "$node_ip" --endpoint-reconciler-type none \
    --service-cluster-ip-range 10.88.0.0/24 --kubelet-preferred-address-types InternalIP \
    --token-auth-file tokens.csv --authorization-mode RBAC --service-account-issuer "https://$node_ip:6443" \
    --service-account-key-file accounts.key --service-account-signing-key-file accounts.key

  install -D pods.conflist cni/pods.conflist
  start containerd containerd --config containerd.toml
  eventually containerd ctr version
  for image in images/*.tar; do
    ctr images import "$image" >/dev/null
  done

  eventually "the API server" kubectl get --raw /readyz
  start kubelet kubelet --config kubelet.yaml --kubeconfig "$KUBECONFIG" --node-ip "$node_ip"
  kubectl apply -f cluster.yaml >/dev/null
  # A controller manager would publish this.
  kubectl create configmap kube-root-ca.crt --from-file ca.crt=certificates/apiserver.crt >/dev/null
  eventually "the node" kubectl wait --for condition=Ready --timeout 0 node/node
}

api() { # METHOD PATH [BODY]
  curl --silent --show-error --fail-with-body --max-time 10 --request "$1" --header "X-Consul-Token: ${management:-}" \
    ${3:+--data-binary "$3"} "http://$node_ip:8500/v1/$2"
}

start_consul() {
  start consul "$consul" agent -dev -config-file consul.hcl
  eventually "Consul's ACLs" bootstrap_acls
  management=$(jq -r .SecretID management.json)
  api PUT agent/token/agent "$(jq '{Token: .SecretID}' management.json)"
  api PUT acl/auth-method "$(
    jq -n --arg Host "https://$node_ip:6443" --rawfile CACert certificates/apiserver.crt \
      --arg ServiceAccountJWT "$(kubectl create token consul)" \
      '{Name: "pods", Type: "kubernetes", Config: {$Host, $CACert, $ServiceAccountJWT}}'
  )" >/dev/null
  api PUT acl/binding-rule '{"AuthMethod": "pods", "BindType": "service", "BindName": "${serviceaccount.name}"}' >/dev/null
}

bootstrap_acls() { api PUT acl/bootstrap >management.json; }
