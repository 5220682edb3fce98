patches:
- kind: AuthenticationConfiguration
  patch:
    jwt:
    - issuer: {url: "https://127.0.0.1:8443", audiences: [kubernetes]}
      claimMappings:
        username: {claim: sub, prefix: "oidc:"}
- kind: DaemonSet
  name: kube-apiserver
  patch:
    spec:
      template:
        spec:
          containers:
          - name: kube-apiserver
            env: [{name: SSL_CERT_FILE, value: /etc/kubernetes/files/oidc-ca.crt}]
- kind: KubeletConfiguration
  patch: {maxPods: 42}
- kind: Pod
  name: etcd
  patch: [{op: add, path: /spec/containers/0/command/-, value: --snapshot-count=4242}]
