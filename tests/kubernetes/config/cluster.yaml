apiVersion: v1
kind: Namespace
metadata:
  name: shop
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: web}
---
# Consul's auth method reviews tokens and reads service accounts as this one.
apiVersion: v1
kind: ServiceAccount
metadata: {name: consul}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: consul}
rules:
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [""], resources: [serviceaccounts], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: consul}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: consul}
subjects:
  - {kind: ServiceAccount, name: consul, namespace: shop}
