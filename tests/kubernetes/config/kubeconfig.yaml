apiVersion: v1
kind: Config
clusters:
  - name: test
    cluster: {server: "https://${node_ip}:6443", certificate-authority: certificates/apiserver.crt}
users:
  - name: admin
    user: {token: "${admin_token}"}
contexts:
  - name: test
    context: {cluster: test, user: admin, namespace: shop}
current-context: test
