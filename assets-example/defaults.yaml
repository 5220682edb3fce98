# What `bootkube render` keeps for this cluster, unless its config says otherwise.
kubernetes-version: v1.36.6
network-provider: flannel
no-network-policies: false
no-graceful-shutdown: false
etcd-cpu: 150m
