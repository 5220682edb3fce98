apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kube-scheduler
  namespace: kube-system
  labels:
    tier: control-plane
    k8s-app: kube-scheduler
spec:
  selector:
    matchLabels:
      tier: control-plane
      k8s-app: kube-scheduler
  # One host at a time, and only once the last has stayed up. Meanwhile its agent runs a copy.
  minReadySeconds: 5
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 1
  template:
    metadata:
      labels:
        tier: control-plane
        k8s-app: kube-scheduler
    spec:
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      priorityClassName: system-node-critical
      serviceAccountName: control-plane
      automountServiceAccountToken: false
      nodeSelector:
        node-role.kubernetes.io/control-plane: ""
      tolerations:
      - operator: Exists
      securityContext:
        seccompProfile:
          type: RuntimeDefault
        seLinuxOptions:
          type: spc_t
      # The host's agent sets this once the pod has proved itself there.
      readinessGates:
      - conditionType: bootkube.io/serving
      containers:
      # It declares no ports: on the host network they would keep a second copy off the host.
      - name: kube-scheduler
        image: "registry.k8s.io/kube-scheduler:v1.36.6"
        command:
        - kube-scheduler
        - "--bind-address=127.0.0.1"
        - "--profiling=false"
        - "--tls-cert-file=/etc/kubernetes/tls/scheduler.crt"
        - "--tls-private-key-file=/etc/kubernetes/tls/scheduler.key"
        - "--kubeconfig=/etc/kubernetes/auth/scheduler.kubeconfig"
        - "--authentication-kubeconfig=/etc/kubernetes/auth/scheduler.kubeconfig"
        - "--authorization-kubeconfig=/etc/kubernetes/auth/scheduler.kubeconfig"
        - "--leader-elect-retry-period=1s"
        - "--leader-elect-lease-duration=40s"
        - "--leader-elect-renew-deadline=35s"
        env:
        - name: HOST_IP
          valueFrom:
            fieldRef:
              fieldPath: status.hostIP
        resources:
          requests:
            cpu: 50m
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop: [ALL]
            add: [NET_BIND_SERVICE]
        livenessProbe:
          httpGet: {scheme: HTTPS, host: "127.0.0.1", port: 10259, path: "/healthz" }
          # A slow host takes minutes to start it. The agent ends one that hangs.
          initialDelaySeconds: 600
          timeoutSeconds: 15
          failureThreshold: 8
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - name: tls
          mountPath: /etc/kubernetes/tls
          readOnly: true
        - name: files
          mountPath: /etc/kubernetes/files
          readOnly: true
        - name: auth
          mountPath: /etc/kubernetes/auth
          readOnly: true
      volumes:
      - name: tls
        hostPath:
          path: /etc/kubernetes/keys/kube-scheduler
          type: DirectoryOrCreate
      - name: files
        hostPath:
          path: /etc/kubernetes/files
          type: DirectoryOrCreate
      - name: auth
        hostPath:
          path: /etc/kubernetes/auth
          type: DirectoryOrCreate
