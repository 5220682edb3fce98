apiVersion: apps/v1
kind: DaemonSet
metadata: {name: net}
spec:
  selector: {matchLabels: {app: net}}
  template:
    metadata: {labels: {app: net}}
    spec:
      terminationGracePeriodSeconds: 0
      containers:
      - name: net
        image: docker.io/lab/busybox:1
        command: [sh, -c, 'echo "$CONFIG" >/cni/.net && mv /cni/.net /cni/10-net.conflist && exec sleep 86400']
        env:
        - name: CONFIG
          value: |
            {"cniVersion": "1.0.0", "name": "net", "plugins": [{
              "type": "bridge", "isDefaultGateway": true, "mtu": {{ .Values.mtu }},
              "ipam": {"type": "host-local", "subnet": "{{ .Values.podCidr }}"}}]}
        volumeMounts: [{name: cni, mountPath: /cni}]
      volumes: [{name: cni, hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}}]
---
apiVersion: v1
kind: Secret
metadata: {name: minted}
stringData: {key: {{ randAlphaNum 20 | quote }}}
{{- if .Capabilities.APIVersions.Has "example.test/v1/Network" }}
---
apiVersion: example.test/v1
kind: Network
metadata: {name: of-the-chart}
{{- end }}
