apiVersion: apps/v1
kind: Deployment
metadata: {name: app}
spec:
  replicas: 0
  selector: {matchLabels: {app: app}}
  template:
    metadata: {labels: {app: app}}
    spec:
      containers:
      - name: app
        image: {{ .Values.image }}
        args: [{{ .Values.greeting | quote }}, {{ .Values.colour | quote }}]
---
# Nothing answers, so this refuses the network's DaemonSet and the user's Widget if it comes first.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: {{ .Release.Name }}}
webhooks:
- name: app.example.test
  admissionReviewVersions: [v1]
  sideEffects: None
  clientConfig: {service: {name: absent, namespace: {{ .Release.Namespace }}}}
  rules: [{operations: [CREATE], apiGroups: ["*"], apiVersions: [v1], resources: [daemonsets, widgets]}]
