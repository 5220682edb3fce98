apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{{name}}}
  namespace: kube-system
  labels:
    tier: control-plane
    k8s-app: {{{name}}}
  {{#if virtual_address}}
  annotations:
    bootkube.io/virtual-address: {{virtual_address}}
  {{/if}}
spec:
  selector:
    matchLabels:
      tier: control-plane
      k8s-app: {{{name}}}
  # One host at a time, and only once the last has stayed up. Meanwhile its agent runs a copy.
  minReadySeconds: 5
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 1
  template:
    metadata:
      labels:
        tier: control-plane
        k8s-app: {{{name}}}
    spec:
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      priorityClassName: system-node-critical
      serviceAccountName: control-plane
      automountServiceAccountToken: false
      nodeSelector:
        node-role.kubernetes.io/control-plane: ""
      tolerations:
      - operator: Exists
      securityContext:
        seccompProfile:
          type: RuntimeDefault
        seLinuxOptions:
          type: spc_t
      # The host's agent sets this once the pod has proved itself there.
      readinessGates:
      - conditionType: bootkube.io/serving
      {{#if pre_stop_port}}
      terminationGracePeriodSeconds: 600
      {{/if}}
      containers:
      # It declares no ports: on the host network they would keep a second copy off the host.
      - name: {{{name}}}
        image: {{image}}
        command:
        - {{{name}}}
        {{#each flags}}
        - {{this}}
        {{/each}}
        env:
        - name: HOST_IP
          valueFrom:
            fieldRef:
              fieldPath: status.hostIP
        resources:
          requests:
            cpu: {{{cpu}}}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop: [ALL]
            add: [NET_BIND_SERVICE]
        livenessProbe:
          httpGet: {scheme: HTTPS, host: {{probe.host}}, port: {{{probe.port}}}, path: {{probe.path}} }
          # A slow host takes minutes to start it. The agent ends one that hangs.
          initialDelaySeconds: 600
          timeoutSeconds: 15
          failureThreshold: 8
        {{#if pre_stop_port}}
        # The host's agent answers once the temporary copy serves.
        lifecycle:
          preStop:
            httpGet: {host: {{probe.host}}, port: {{{pre_stop_port}}} }
        {{/if}}
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        {{#each mounts}}
        - name: {{{name}}}
          mountPath: {{{path}}}
          readOnly: {{{read_only}}}
        {{/each}}
      volumes:
      {{#each mounts}}
      - name: {{{name}}}
        hostPath:
          path: {{{source}}}
          type: DirectoryOrCreate
      {{/each}}
