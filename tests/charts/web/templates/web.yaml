apiVersion: apps/v1
kind: Deployment
metadata: {name: greeter}
spec:
  replicas: 1
  selector: {matchLabels: {app: greeter}}
  template:
    metadata: {labels: {app: greeter}}
    spec:
      terminationGracePeriodSeconds: 0
      nodeSelector: {kubernetes.io/os: none}
      containers:
      - name: web
        image: {{ .Values.image }}
        command: [{{ .Values.program }}, -f]
        env: [{name: GREETING, value: {{ .Values.greeting }}}]
        readinessProbe: {tcpSocket: {port: 80}, periodSeconds: 1}
---
# As many charts do, it keeps the password that the cluster has.
apiVersion: v1
kind: Secret
metadata: {name: minted}
data:
  password: {{ dig "data" "password" (randAlphaNum 12 | b64enc) (lookup "v1" "Secret" .Release.Namespace "minted") }}
{{- if .Values.claim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: migrate
  annotations: {helm.sh/hook: pre-upgrade}
spec:
  template:
    spec:
      restartPolicy: Never
      nodeSelector: {kubernetes.io/os: none}
      containers: [{name: hook, image: "docker.io/lab/busybox:1", command: [echo, {{ .Values.greeting }}]}]
