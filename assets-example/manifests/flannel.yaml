apiVersion: v1
kind: Namespace
metadata:
  name: kube-flannel
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: flannel
  namespace: kube-flannel
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bootkube:flannel
rules:
- apiGroups: [""]
  resources: [pods]
  verbs: [get]
- apiGroups: [""]
  resources: [nodes]
  verbs: [get, list, watch]
- apiGroups: [""]
  resources: [nodes/status]
  verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bootkube:flannel
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "bootkube:flannel"}
subjects:
- {kind: ServiceAccount, name: flannel, namespace: kube-flannel}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: flannel
  namespace: kube-flannel
data:
  net-conf.json: |
    {
      "Network": "10.2.0.0/16",
      "EnableIPv4": true,
      "EnableIPv6": false,
      "EnableNFTables": false,
      "Backend": {"Type": "vxlan"}
    }
  cni-conf.json: |
    {
      "name": "flannel",
      "cniVersion": "0.3.1",
      "plugins": [
        {"type": "flannel", "delegate": {"hairpinMode": true, "isDefaultGateway": true} },
        {"type": "portmap", "capabilities": {"portMappings": true} }
      ]
    }
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: flannel
  namespace: kube-flannel
  labels:
    k8s-app: flannel
spec:
  selector:
    matchLabels:
      k8s-app: flannel
  template:
    metadata:
      labels:
        k8s-app: flannel
    spec:
      hostNetwork: true
      priorityClassName: system-node-critical
      serviceAccountName: flannel
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
      - operator: Exists
      securityContext:
        seLinuxOptions:
          type: spc_t
      initContainers:
      - name: install-plugin
        image: "ghcr.io/flannel-io/flannel-cni-plugin:v1.9.1-flannel3"
        command: [cp, -f, /flannel, /opt/cni/bin/flannel]
        volumeMounts:
        - {name: cni-plugins, mountPath: /opt/cni/bin}
      containers:
      - name: flannel
        image: "ghcr.io/flannel-io/flannel:v0.28.9"
        command:
        - /opt/bin/flanneld
        - --ip-masq
        - --kube-subnet-mgr
        - --kubeconfig-file=/run/bootkube.kubeconfig
        - --healthz-ip=127.0.0.1
        - --healthz-port=10267
        # Otherwise it takes the link of the default route, which may be a public one.
        - --iface=$(HOST_IP)
        env:
        - name: HOST_IP
          valueFrom:
            fieldRef:
              fieldPath: status.hostIP
        - name: KUBERNETES_SERVICE_HOST
          value: "127.0.0.1"
        - name: KUBERNETES_SERVICE_PORT
          value: "6443"
        - name: POD_NAME
          valueFrom:
            fieldRef:
              fieldPath: metadata.name
        - name: POD_NAMESPACE
          valueFrom:
            fieldRef:
              fieldPath: metadata.namespace
        resources:
          requests: {cpu: 50m, memory: 50Mi}
        securityContext:
          capabilities:
            add: [NET_ADMIN, NET_RAW]
        # The CNI config makes the node Ready. A pod that came before flannel's subnet file would fail, and wait ten seconds.
        lifecycle:
          postStart:
            exec:
              command:
              - sh
              - -c
              - |
                timeout 10 sh -c 'until [ -e /run/flannel/subnet.env ]; do sleep 0.1; done'
                /opt/bin/install-conf /etc/kube-flannel/cni-conf.json /etc/cni/net.d/10-flannel.conflist
        readinessProbe:
          httpGet: {host: 127.0.0.1, port: 10267, path: /readyz}
        livenessProbe:
          httpGet: {host: 127.0.0.1, port: 10267, path: /healthz}
          initialDelaySeconds: 30
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - {name: run, mountPath: /run/flannel}
        - {name: cni-config, mountPath: /etc/cni/net.d}
        - {name: config, mountPath: /etc/kube-flannel, readOnly: true}
        - {name: xtables-lock, mountPath: /run/xtables.lock}
        - {name: door, mountPath: /run/bootkube.kubeconfig, readOnly: true}
      volumes:
      # It leads to this host's door. On a host with no agent it is empty, and the variables count.
      - name: door
        hostPath: {path: /run/bootkube.kubeconfig, type: FileOrCreate}
      - name: config
        configMap:
          name: flannel
      - name: run
        hostPath: {path: /run/flannel, type: DirectoryOrCreate}
      - name: cni-plugins
        hostPath: {path: /opt/cni/bin, type: DirectoryOrCreate}
      - name: cni-config
        hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}
      - name: xtables-lock
        hostPath: {path: /run/xtables.lock, type: FileOrCreate}
