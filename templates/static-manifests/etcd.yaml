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
    image: {{images.etcd}}
    command:
    - etcd
    {{#each flags.etcd}}
    - {{this}}
    {{/each}}
    resources:
      requests: {cpu: {{etcd_cpu}}, memory: 100Mi}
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
    {{#if shutdown}}
    # When the host shuts down, its agent answers once the API server has stopped.
    lifecycle:
      preStop:
        httpGet: {host: {{shutdown.host}}, port: {{{shutdown.port}}}, path: {{shutdown.path}} }
    {{/if}}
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
      path: {{{etcds_tls}}}/etcd
      type: Directory
