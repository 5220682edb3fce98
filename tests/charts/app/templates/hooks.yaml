{{- range list "post-install" "pre-delete" "test" }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ . }}
  annotations: {helm.sh/hook: {{ . }}}
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      containers:
      - name: hook
        image: docker.io/lab/busybox:1
        # The test holds it up with one file, and fails it with another.
        command: [sh, -c, 'while [ -e /hooks/hold ]; do sleep 0.2; done; ! rm /hooks/fail && echo {{ $.Release.Name }}-{{ . }}-$WORD >>/hooks/log']
        envFrom: [{secretRef: {name: from-manifests}}]
        volumeMounts: [{name: hooks, mountPath: /hooks}]
      volumes: [{name: hooks, hostPath: {path: /run/hooks, type: DirectoryOrCreate}}]
{{- end }}
