format: 2
pod-cidr:
- 10.2.0.0/16
service-cidr:
- 10.3.0.0/24
network-provider: flannel
no-network-policies: false
proxy-mode: iptables
no-proxy-cluster-cidr: false
cluster-domain: cluster.local
api-servers:
- https://127.0.0.1:6443
no-graceful-shutdown: false
cluster-name: bootkube
kubernetes-version: v1.36.6
token-ttl: 1d
key-algorithm: ecdsa-p256
cert-lifetime: 365d
backup-every: 12h
backup-keep: 5
