# The user's own. They need the charts' namespaces and CRDs, and the charts' hooks need the Secrets.
apiVersion: v1
kind: Secret
metadata: {name: from-manifests, namespace: three}
stringData: {WORD: ok}
---
apiVersion: v1
kind: Secret
metadata: {name: from-manifests, namespace: four}
stringData: {WORD: ok}
---
apiVersion: example.test/v1
kind: Widget
metadata: {name: of-the-user}
---
# Nothing answers, so this refuses the charts' Deployments if it comes first.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: of-the-user}
webhooks:
- name: user.example.test
  admissionReviewVersions: [v1]
  sideEffects: None
  clientConfig: {service: {name: absent, namespace: default}}
  rules: [{operations: [CREATE], apiGroups: [apps], apiVersions: [v1], resources: [deployments]}]
