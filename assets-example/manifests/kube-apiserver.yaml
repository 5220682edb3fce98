apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kube-apiserver
  namespace: kube-system
  labels:
    tier: control-plane
    k8s-app: kube-apiserver
spec:
  selector:
    matchLabels:
      tier: control-plane
      k8s-app: kube-apiserver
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
        k8s-app: kube-apiserver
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
      terminationGracePeriodSeconds: 600
      containers:
      # It declares no ports: on the host network they would keep a second copy off the host.
      - name: kube-apiserver
        image: "registry.k8s.io/kube-apiserver:v1.36.6"
        command:
        - kube-apiserver
        - "--advertise-address=$(HOST_IP)"
        - "--secure-port=6443"
        - "--service-cluster-ip-range=10.3.0.0/24"
        - "--permit-port-sharing=true"
        - "--shutdown-delay-duration=3s"
        - "--shutdown-watch-termination-grace-period=1s"
        - "--allow-privileged=true"
        - "--profiling=false"
        - "--authentication-config=/etc/kubernetes/files/authentication.yaml"
        - "--authorization-mode=Node,RBAC"
        - "--enable-admission-plugins=NodeRestriction"
        - "--enable-bootstrap-token-auth=true"
        - "--audit-policy-file=/etc/kubernetes/files/audit-policy.yaml"
        - "--audit-log-path=/var/log/kubernetes/audit.log"
        - "--audit-log-maxsize=100"
        - "--audit-log-maxbackup=10"
        - "--audit-log-maxage=30"
        - "--encryption-provider-config=/etc/kubernetes/tls/encryption.yaml"
        - "--client-ca-file=/etc/kubernetes/tls/ca.crt"
        - "--tls-cert-file=/etc/kubernetes/tls/apiserver.crt"
        - "--tls-private-key-file=/etc/kubernetes/tls/apiserver.key"
        - "--etcd-servers=https://127.0.0.1:2379"
        - "--etcd-cafile=/etc/kubernetes/tls/etcd-client-ca.crt"
        - "--etcd-certfile=/etc/kubernetes/tls/etcd-client.crt"
        - "--etcd-keyfile=/etc/kubernetes/tls/etcd-client.key"
        - "--kubelet-certificate-authority=/etc/kubernetes/tls/ca.crt"
        - "--kubelet-client-certificate=/etc/kubernetes/tls/apiserver-kubelet.crt"
        - "--kubelet-client-key=/etc/kubernetes/tls/apiserver-kubelet.key"
        - "--kubelet-preferred-address-types=InternalIP,ExternalIP,Hostname"
        - "--proxy-client-cert-file=/etc/kubernetes/tls/front-proxy-client.crt"
        - "--proxy-client-key-file=/etc/kubernetes/tls/front-proxy-client.key"
        - "--requestheader-client-ca-file=/etc/kubernetes/tls/front-proxy-ca.crt"
        - "--requestheader-allowed-names=front-proxy-client"
        - "--requestheader-username-headers=X-Remote-User"
        - "--requestheader-group-headers=X-Remote-Group"
        - "--requestheader-extra-headers-prefix=X-Remote-Extra-"
        - "--service-account-issuer=https://kubernetes.default.svc.cluster.local"
        - "--service-account-key-file=/etc/kubernetes/tls/service-account.pub"
        - "--service-account-signing-key-file=/etc/kubernetes/tls/service-account.key"
        env:
        - name: HOST_IP
          valueFrom:
            fieldRef:
              fieldPath: status.hostIP
        resources:
          requests:
            cpu: 250m
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop: [ALL]
            add: [NET_BIND_SERVICE]
        livenessProbe:
          httpGet: {scheme: HTTPS, host: "127.0.0.3", port: 6443, path: "/livez?exclude=etcd" }
          # A slow host takes minutes to start it. The agent ends one that hangs.
          initialDelaySeconds: 600
          timeoutSeconds: 15
          failureThreshold: 8
        # The host's agent answers once the temporary copy serves.
        lifecycle:
          preStop:
            httpGet: {host: "127.0.0.3", port: 10261 }
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - name: tls
          mountPath: /etc/kubernetes/tls
          readOnly: true
        - name: files
          mountPath: /etc/kubernetes/files
          readOnly: true
        - name: audit
          mountPath: /var/log/kubernetes
          readOnly: false
      volumes:
      - name: tls
        hostPath:
          path: /etc/kubernetes/keys/kube-apiserver
          type: DirectoryOrCreate
      - name: files
        hostPath:
          path: /etc/kubernetes/files
          type: DirectoryOrCreate
      - name: audit
        hostPath:
          path: /var/log/kubernetes
          type: DirectoryOrCreate
