# What a control-plane host's agent may do. It adds roles for bootkube's own kinds itself.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bootkube:agent
rules:
- apiGroups: [""]
  resources: [nodes]
  verbs: [get, list]
- apiGroups: [certificates.k8s.io]
  resources: [certificatesigningrequests]
  verbs: [list, watch]
- apiGroups: [certificates.k8s.io]
  resources: [certificatesigningrequests/approval]
  verbs: [patch]
- apiGroups: [certificates.k8s.io]
  resources: [signers]
  resourceNames: [kubernetes.io/kubelet-serving]
  verbs: [approve]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bootkube:agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "bootkube:agent"}
subjects:
- {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "bootkube:agents"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: bootkube:agent
  namespace: kube-system
rules:
- apiGroups: [""]
  resources: [pods]
  verbs: [list]
- apiGroups: [apps]
  resources: [daemonsets]
  resourceNames: [kube-apiserver, kube-controller-manager, kube-scheduler]
  verbs: [get]
- apiGroups: [apps]
  resources: [controllerrevisions]
  verbs: [get]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [kube-controller-manager, kube-scheduler]
  verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: bootkube:agent
  namespace: default
rules:
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: bootkube:agent
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "bootkube:agent"}
subjects:
- {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "bootkube:agents"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: bootkube:agent
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "bootkube:agent"}
subjects:
- {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "bootkube:agents"}
