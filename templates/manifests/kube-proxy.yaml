apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kube-proxy
  namespace: kube-system
  labels:
    k8s-app: kube-proxy
spec:
  selector:
    matchLabels:
      k8s-app: kube-proxy
  template:
    metadata:
      labels:
        k8s-app: kube-proxy
    spec:
      hostNetwork: true
      priorityClassName: system-node-critical
      serviceAccountName: kube-proxy
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
      - operator: Exists
      containers:
      - name: kube-proxy
        image: {{images.proxy}}
        # Flags, not --config: with a config file kube-proxy silently ignores them all.
        command:
        - kube-proxy
        {{#each flags.proxy}}
        - {{this}}
        {{/each}}
        env:
        - name: KUBERNETES_SERVICE_HOST
          value: {{endpoint.host}}
        - name: KUBERNETES_SERVICE_PORT
          value: {{endpoint.port}}
        - name: NODE_NAME
          valueFrom:
            fieldRef:
              fieldPath: spec.nodeName
        # With no request, a busy host would starve it, and its Services would lag.
        resources:
          requests: {cpu: 75m}
        securityContext:
          privileged: true
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - name: kubeconfig
          mountPath: /etc/kube-proxy
          readOnly: true
        - name: modules
          mountPath: /lib/modules
          readOnly: true
        - name: xtables-lock
          mountPath: /run/xtables.lock
        - {name: door, mountPath: /run/bootkube.kubeconfig, readOnly: true}
      volumes:
      # It leads to this host's door. On a host with no agent it is empty, and the variables count.
      - name: door
        hostPath: {path: /run/bootkube.kubeconfig, type: FileOrCreate}
      - name: kubeconfig
        configMap:
          name: kube-proxy
      - name: modules
        hostPath:
          path: /lib/modules
      - name: xtables-lock
        hostPath:
          path: /run/xtables.lock
          type: FileOrCreate
