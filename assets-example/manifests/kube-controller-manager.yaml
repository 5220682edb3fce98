apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kube-controller-manager
  namespace: kube-system
  labels:
    tier: control-plane
    k8s-app: kube-controller-manager
spec:
  selector:
    matchLabels:
      tier: control-plane
      k8s-app: kube-controller-manager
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
        k8s-app: kube-controller-manager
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
      - name: kube-controller-manager
        image: "registry.k8s.io/kube-controller-manager:v1.36.6"
        command:
        - kube-controller-manager
        - "--bind-address=127.0.0.1"
        - "--profiling=false"
        - "--tls-cert-file=/etc/kubernetes/tls/controller-manager.crt"
        - "--tls-private-key-file=/etc/kubernetes/tls/controller-manager.key"
        - "--kubeconfig=/etc/kubernetes/auth/controller-manager.kubeconfig"
        - "--authentication-kubeconfig=/etc/kubernetes/auth/controller-manager.kubeconfig"
        - "--authorization-kubeconfig=/etc/kubernetes/auth/controller-manager.kubeconfig"
        - "--leader-elect-retry-period=1s"
        - "--leader-elect-lease-duration=40s"
        - "--leader-elect-renew-deadline=35s"
        - "--cluster-name=bootkube"
        - "--controllers=*,tokencleaner"
        - "--use-service-account-credentials=true"
        - "--kube-api-qps=100"
        - "--kube-api-burst=200"
        - "--root-ca-file=/etc/kubernetes/tls/ca.crt"
        - "--cluster-signing-cert-file=/etc/kubernetes/tls/ca-signer.pem"
        - "--cluster-signing-key-file=/etc/kubernetes/tls/ca.key"
        - "--cluster-signing-duration=31536000s"
        - "--service-account-private-key-file=/etc/kubernetes/tls/service-account.key"
        - "--service-cluster-ip-range=10.3.0.0/24"
        - "--allocate-node-cidrs=true"
        - "--cluster-cidr=10.2.0.0/16"
        - "--node-cidr-mask-size-ipv4=24"
        env:
        - name: HOST_IP
          valueFrom:
            fieldRef:
              fieldPath: status.hostIP
        resources:
          requests:
            cpu: 100m
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop: [ALL]
            add: [NET_BIND_SERVICE]
        livenessProbe:
          httpGet: {scheme: HTTPS, host: "127.0.0.1", port: 10257, path: "/healthz" }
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
          path: /etc/kubernetes/keys/kube-controller-manager
          type: DirectoryOrCreate
      - name: files
        hostPath:
          path: /etc/kubernetes/files
          type: DirectoryOrCreate
      - name: auth
        hostPath:
          path: /etc/kubernetes/auth
          type: DirectoryOrCreate
