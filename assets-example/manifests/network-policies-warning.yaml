# Warns whoever writes a NetworkPolicy while nothing enforces it. It is here, and silent, in a
# cluster that does enforce them, so that adding the add-on ends the warning without a --prune.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: bootkube-network-policies
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
    - apiGroups: [networking.k8s.io]
      apiVersions: ["*"]
      operations: [CREATE, UPDATE]
      resources: [networkpolicies]
  validations:
  - expression: "true"
    message: "nothing in this cluster enforces NetworkPolicies; to add what does, set `no-network-policies: false` in bootkube's config"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: bootkube-network-policies
spec:
  policyName: bootkube-network-policies
  validationActions: [Warn]
