# What the agents need in the cluster. They apply it themselves, and put back what is deleted.
apiVersion: v1
kind: Namespace
metadata:
  name: bootkube
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: hosts.bootkube.io
spec:
  group: bootkube.io
  scope: Cluster
  names: {kind: Host, plural: hosts}
  versions:
  - name: v1
    served: true
    storage: true
    subresources: {status: {}}
    # Agents of different releases share a cluster, so no field is ever pruned.
    schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
    additionalPrinterColumns:
    - {name: Role, type: string, jsonPath: .status.role}
    - {name: Revision, type: integer, jsonPath: .status.revision}
    - {name: Agent, type: string, jsonPath: .status.agent.version}
    - {name: Heartbeat, type: date, jsonPath: .status.heartbeat}
    - {name: SSH, type: string, jsonPath: .spec.ssh, priority: 1}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: revisions.bootkube.io
spec:
  group: bootkube.io
  scope: Cluster
  names: {kind: Revision, plural: revisions}
  versions:
  - name: v1
    served: true
    storage: true
    schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
    additionalPrinterColumns:
    - {name: Number, type: integer, jsonPath: .spec.revision.number}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: chunks.bootkube.io
spec:
  group: bootkube.io
  scope: Cluster
  names: {kind: Chunk, plural: chunks}
  versions:
  - name: v1
    served: true
    storage: true
    schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: histories.bootkube.io
spec:
  group: bootkube.io
  scope: Cluster
  names: {kind: History, plural: histories}
  versions:
  - name: v1
    served: true
    storage: true
    schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: hosts.bootkube.io
spec:
  matchConstraints:
    resourceRules:
    - {apiGroups: [bootkube.io], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [hosts, hosts/status]}
  matchConditions:
  - {name: by-a-node, expression: "request.userInfo.username.startsWith('system:node:')"}
  validations:
  - expression: request.userInfo.username == 'system:node:' + object.metadata.name
    message: a node may write only its own Host
  - expression: >-
      request.operation == 'UPDATE' ||
      (!has(object.metadata.labels) && (!has(dyn(object).spec) || size(dyn(object).spec) == 0))
    message: a node may write only the status of its Host
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: hosts.bootkube.io
spec: {policyName: hosts.bootkube.io, validationActions: [Deny]}
---
# Pod networks may write any Node's status, from any host, and with it that Node's labels.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodes.bootkube.io
spec:
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes/status]}
  matchConditions:
  - {name: by-a-pod, expression: "request.userInfo.username.startsWith('system:serviceaccount:')"}
  validations:
  - expression: >-
      object.metadata.?labels['node-role.kubernetes.io/control-plane'].hasValue() ==
      oldObject.metadata.?labels['node-role.kubernetes.io/control-plane'].hasValue()
    message: the control-plane label cannot be changed through a Node's status
  - expression: >-
      request.userInfo.username != 'system:serviceaccount:kube-flannel:flannel' ||
      object.metadata.name in request.userInfo.?extra['authentication.kubernetes.io/node-name'].orValue([])
    message: flannel may change only the Node that it runs on
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodes.bootkube.io
spec: {policyName: nodes.bootkube.io, validationActions: [Deny]}
---
# A worker's agent has its kubelet's identity. The policy above holds it to its own Host.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bootkube:host
rules:
- {apiGroups: [bootkube.io], resources: [revisions, hosts], verbs: [get, list, watch]}
- {apiGroups: [bootkube.io], resources: [chunks], verbs: [get]}
- {apiGroups: [bootkube.io], resources: [hosts], verbs: [create]}
- {apiGroups: [bootkube.io], resources: [hosts/status], verbs: [patch]}
- {apiGroups: [apps], resources: [daemonsets], resourceNames: [kube-network-policies], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bootkube:host
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "bootkube:host"}
subjects:
- {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
- {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "bootkube:agents"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bootkube:control-plane-host
rules:
- {apiGroups: [bootkube.io], resources: [hosts], verbs: [patch]}
- {apiGroups: [""], resources: [nodes], verbs: [watch]}
- {apiGroups: [""], resources: [pods], verbs: [watch]}
- {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [watch]}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [kube-controller-manager, kube-scheduler]
  verbs: [list, watch]
- {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [patch]}
- apiGroups: [certificates.k8s.io]
  resources: [signers]
  resourceNames: [kubernetes.io/kube-apiserver-client-kubelet]
  verbs: [approve]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bootkube:control-plane-host
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "bootkube:control-plane-host"}
subjects:
- {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "bootkube:agents"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bootkube:joining-host
rules:
- {apiGroups: [bootkube.io], resources: [revisions], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bootkube:joining-host
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "bootkube:joining-host"}
subjects:
- {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:bootstrappers:bootkube"}
---
# A node pulls with these logins in any case.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: bootkube:registries
  namespace: kube-system
rules:
- {apiGroups: [""], resources: [secrets], resourceNames: [bootkube-registries], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: bootkube:registries
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "bootkube:registries"}
subjects:
- {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
---
# An agent labels its host's API server while it lacks the image for a temporary one.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: held.bootkube.io
spec:
  matchConstraints:
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}
    objectSelector: {matchLabels: {bootkube.io/held: "true"}}
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods]}
  validations:
  - expression: >-
      has(oldObject.metadata.deletionTimestamp) || !(request.userInfo.username in [
      'system:serviceaccount:kube-system:daemon-set-controller',
      'system:serviceaccount:kube-system:generic-garbage-collector', 'system:kube-controller-manager'])
    message: this API server stays, as its host lacks an image to run another with; see `bootkube status`
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: held.bootkube.io
spec: {policyName: held.bootkube.io, validationActions: [Deny]}
---
# For `status`, `history` and `diff`. Nobody is bound to it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bootkube:reader
rules:
- {apiGroups: [""], resources: [nodes], verbs: [get, list]}
- {apiGroups: [bootkube.io], resources: [hosts, revisions, histories], verbs: [get, list]}
- {apiGroups: [bootkube.io], resources: [chunks], verbs: [get]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [bootkube-backups], verbs: [get]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [bootkube-change], verbs: [get]}
