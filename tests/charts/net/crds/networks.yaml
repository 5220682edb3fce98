# A generated CRD can carry a line like the next, as if it were a template.
---
# Source: net/templates/networks.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: networks.example.test}
spec:
  group: example.test
  scope: Cluster
  names: {kind: Network, plural: networks}
  versions:
  - {name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}
