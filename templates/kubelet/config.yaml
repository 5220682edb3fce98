apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
clusterDNS:
- {{dns_address}}
clusterDomain: {{domain}}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: systemd
staticPodPath: /etc/kubernetes/manifests
# The default is under /usr, which some systems mount read-only.
volumePluginDir: /var/lib/kubelet/volume-plugins
authentication:
  anonymous:
    enabled: false
  webhook:
    enabled: true
  x509:
    clientCAFile: /etc/kubernetes/tls/ca.crt
authorization:
  mode: Webhook
rotateCertificates: true
serverTLSBootstrap: true
enableProfilingHandler: false
enableDebugFlagsHandler: false
{{#if shutdown}}
# A shutdown waits this long for pods. Debian's unattended-upgrades allows no more.
shutdownGracePeriod: 30s
# The last part of it is the control plane's and the network's.
shutdownGracePeriodCriticalPods: 15s
{{/if}}
