# Each host adds its member's name, its addresses and its peers, unless those flags are given here.
apiVersion: v1
kind: Pod
metadata:
  name: etcd
  namespace: kube-system
  labels:
    tier: control-plane
    k8s-app: etcd
spec:
  hostNetwork: true
  priorityClassName: system-node-critical
  # A kubelet does not look the class up, and shuts pods down by this number.
  priority: 2000001000
  securityContext:
    seccompProfile:
      type: RuntimeDefault
    seLinuxOptions:
      type: spc_t
  containers:
  - name: etcd
    image: "registry.k8s.io/etcd:3.6.14-0"
    command:
    - etcd
    - "--data-dir=/var/lib/etcd"
    - "--snapshot-count=10000"
    - "--experimental-initial-corrupt-check=true"
    - "--experimental-watch-progress-notify-interval=5s"
    - "--listen-metrics-urls=http://127.0.0.1:2381"
    - "--socket-reuse-port=true"
    - "--socket-reuse-address=true"
    - "--client-cert-auth=true"
    - "--trusted-ca-file=/etc/kubernetes/tls/etcd/ca.crt"
    - "--cert-file=/etc/kubernetes/tls/etcd/server.crt"
    - "--key-file=/etc/kubernetes/tls/etcd/server.key"
    - "--peer-client-cert-auth=true"
    - "--peer-trusted-ca-file=/etc/kubernetes/tls/etcd/ca.crt"
    - "--peer-cert-file=/etc/kubernetes/tls/etcd/peer.crt"
    - "--peer-key-file=/etc/kubernetes/tls/etcd/peer.key"
    resources:
      requests: {cpu: "150m", memory: 100Mi}
    securityContext:
      allowPrivilegeEscalation: false
      capabilities:
        drop: [ALL]
        # A distribution's etcd package may have left the data folder to a user of its own.
        add: [DAC_OVERRIDE]
    readinessProbe:
      httpGet: {host: 127.0.0.1, port: 2381, path: /readyz}
      periodSeconds: 2
      timeoutSeconds: 15
    livenessProbe:
      httpGet: {host: 127.0.0.1, port: 2381, path: /livez}
      initialDelaySeconds: 240
      timeoutSeconds: 15
      failureThreshold: 8
    # When the host shuts down, its agent answers once the API server has stopped.
    lifecycle:
      preStop:
        httpGet: {host: "127.0.0.3", port: 10261, path: "/etcd" }
    terminationMessagePolicy: FallbackToLogsOnError
    volumeMounts:
    - name: data
      mountPath: /var/lib/etcd
    - name: tls
      mountPath: /etc/kubernetes/tls/etcd
      readOnly: true
  volumes:
  - name: data
    hostPath:
      path: /var/lib/etcd
      type: DirectoryOrCreate
  - name: tls
    hostPath:
      path: /etc/kubernetes/keys/etcd/etcd
      type: Directory
