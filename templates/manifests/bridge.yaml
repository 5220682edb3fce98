# A pod network for hosts on one link: a bridge on each, and a route to each other host's pods.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: bridge
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bootkube:bridge
rules:
- apiGroups: [""]
  resources: [nodes]
  verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bootkube:bridge
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "bootkube:bridge"}
subjects:
- {kind: ServiceAccount, name: bridge, namespace: kube-system}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: bridge
  namespace: kube-system
data:
  masquerade.nft: |
    table inet bootkube
    delete table inet bootkube
    table inet bootkube {
      chain masquerading {
        type nat hook postrouting priority srcnat
        {{#each pod_ranges}}
        {{{nft}}} saddr {{{range}}} {{{nft}}} daddr != {{{range}}} fib daddr type != multicast masquerade
        {{/each}}
      }
    }
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: bridge
  namespace: kube-system
  labels:
    k8s-app: bridge
spec:
  selector:
    matchLabels:
      k8s-app: bridge
  template:
    metadata:
      labels:
        k8s-app: bridge
    spec:
      hostNetwork: true
      priorityClassName: system-node-critical
      serviceAccountName: bridge
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
      - operator: Exists
      securityContext:
        seLinuxOptions:
          type: spc_t
      containers:
      # The host's bootkube and nft, with the host's libraries. The kube-proxy image is on every node already.
      - name: routes
        image: {{images.proxy}}
        command: [/host/bootkube, bridge, --node-name=$(NODE_NAME)]
        env:
        - name: KUBERNETES_SERVICE_HOST
          value: {{endpoint.host}}
        - name: KUBERNETES_SERVICE_PORT
          value: {{endpoint.port}}
        - name: NODE_NAME
          valueFrom:
            fieldRef:
              fieldPath: spec.nodeName
        resources:
          requests: {cpu: 10m, memory: 16Mi}
        securityContext:
          capabilities: {drop: [ALL], add: [NET_ADMIN]}
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - {name: config, mountPath: /etc/bridge, readOnly: true}
        - {name: bootkube, mountPath: /host/bootkube, readOnly: true}
        - {name: usr, mountPath: /usr, readOnly: true}
        - {name: lib, mountPath: /lib, readOnly: true}
        - {name: lib64, mountPath: /lib64, readOnly: true}
        - {name: cni-config, mountPath: /etc/cni/net.d}
        - {name: door, mountPath: /run/bootkube.kubeconfig, readOnly: true}
      volumes:
      # It leads to this host's door. On a host with no agent it is empty, and the variables count.
      - name: door
        hostPath: {path: /run/bootkube.kubeconfig, type: FileOrCreate}
      - name: config
        configMap:
          name: bridge
      - name: bootkube
        hostPath: {path: /opt/bin/bootkube, type: File}
      - name: usr
        hostPath: {path: /usr}
      - name: lib
        hostPath: {path: /lib}
      - name: lib64
        hostPath: {path: /lib64}
      - name: cni-config
        hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}
