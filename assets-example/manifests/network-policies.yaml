# Enforces NetworkPolicies, which neither flannel nor the bridge network does.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kube-network-policies
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bootkube:kube-network-policies
rules:
- apiGroups: [""]
  resources: [namespaces, pods]
  verbs: [list, watch]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bootkube:kube-network-policies
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "bootkube:kube-network-policies"}
subjects:
- {kind: ServiceAccount, name: kube-network-policies, namespace: kube-system}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kube-network-policies
  namespace: kube-system
  labels:
    k8s-app: kube-network-policies
spec:
  selector:
    matchLabels:
      k8s-app: kube-network-policies
  template:
    metadata:
      labels:
        k8s-app: kube-network-policies
    spec:
      hostNetwork: true
      priorityClassName: system-node-critical
      serviceAccountName: kube-network-policies
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
      - operator: Exists
      securityContext:
        seLinuxOptions:
          type: spc_t
      containers:
      - name: kube-network-policies
        image: "registry.k8s.io/networking/kube-network-policies:v1.1.1"
        command:
        - /bin/netpol
        - --kubeconfig=/run/bootkube.kubeconfig
        - --hostname-override=$(NODE_NAME)
        - --metrics-bind-address=127.0.0.1:10268
        # Otherwise a crash, or a flood that fills its queue, would let everything through.
        - --fail-open=false
        # The host's agent sends the connections of new pods there too.
        - --nfqueue-id=100
        env:
        - name: KUBERNETES_SERVICE_HOST
          value: "127.0.0.1"
        - name: KUBERNETES_SERVICE_PORT
          value: "6443"
        - name: NODE_NAME
          valueFrom:
            fieldRef:
              fieldPath: spec.nodeName
        resources:
          requests: {cpu: 20m, memory: 50Mi}
        securityContext:
          capabilities:
            add: [NET_ADMIN]
        readinessProbe:
          httpGet: {host: 127.0.0.1, port: 10268, path: /metrics}
          periodSeconds: 5
          timeoutSeconds: 5
        # The host's agent keeps the packet rules in force until the next pod runs.
        lifecycle:
          preStop:
            httpGet: {host: "127.0.0.1", port: 10261 }
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - {name: door, mountPath: /run/bootkube.kubeconfig, readOnly: true}
        - {name: nri, mountPath: /var/run/nri}
      volumes:
      # It leads to this host's door. On a host with no agent it is empty, and the variables count.
      - name: door
        hostPath: {path: /run/bootkube.kubeconfig, type: FileOrCreate}
      # A runtime that has NRI names a pod's address here before the pod can send anything.
      - name: nri
        hostPath: {path: /var/run/nri, type: DirectoryOrCreate}
