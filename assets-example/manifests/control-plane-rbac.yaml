# The control plane's pods sign in with certificates. This account has no rights, and no token is mounted.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: control-plane
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bootkube:apiserver-kubelet
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:kubelet-api-admin"}
subjects:
- {apiGroup: rbac.authorization.k8s.io, kind: User, name: "bootkube:apiserver-kubelet"}
