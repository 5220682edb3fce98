apiVersion: v1
kind: ServiceAccount
metadata:
  name: hooks
  annotations: {helm.sh/hook: pre-install, helm.sh/hook-weight: "-1", helm.sh/hook-delete-policy: hook-succeeded}
{{- range $name, $weight := dict "a-second" "10" "b-first" "9" }}
---
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}
  annotations: {helm.sh/hook: pre-install, helm.sh/hook-weight: "{{ $weight }}", helm.sh/hook-delete-policy: hook-succeeded}
spec:
  serviceAccountName: hooks
  restartPolicy: Never
  containers:
  - name: hook
    image: docker.io/lab/busybox:1
    command: [sh, -c, 'echo {{ $name }} >>/hooks/log']
    volumeMounts: [{name: hooks, mountPath: /hooks}]
  volumes: [{name: hooks, hostPath: {path: /run/hooks, type: DirectoryOrCreate}}]
{{- end }}
