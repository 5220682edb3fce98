apiVersion: v1
kind: Secret
metadata:
  annotations:
    bootkube.io/ttl: 1d
  name: bootstrap-token-REDACTED
  namespace: kube-system
stringData:
  auth-extra-groups: system:bootstrappers:bootkube
  description: Rendered with the cluster
  token-id: REDACTED
  token-secret: REDACTED
type: bootstrap.kubernetes.io/token
