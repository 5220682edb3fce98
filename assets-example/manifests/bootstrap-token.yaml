apiVersion: v1
kind: Secret
metadata:
  name: bootstrap-token-REDACTED
  namespace: kube-system
  annotations:
    bootkube.io/ttl: 1d
type: bootstrap.kubernetes.io/token
stringData:
  description: Rendered with the cluster
  token-id: REDACTED
  token-secret: REDACTED
  usage-bootstrap-authentication: "true"
  auth-extra-groups: system:bootstrappers:bootkube
