# For `scrape_config_files` of a Prometheus that runs in a pod, with the rights of rbac.yaml.
scrape_configs:
  - job_name: bootkube
    <<: &control-plane-hosts
      scheme: https
      authorization:
        credentials_file: /var/run/secrets/kubernetes.io/serviceaccount/token
      tls_config:
        ca_file: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt
        server_name: kubernetes
      kubernetes_sd_configs:
        - role: node
          selectors:
            - role: node
              label: node-role.kubernetes.io/control-plane
      relabel_configs:
        - source_labels: [__address__]
          regex: (.*):\d+
          replacement: $1:10262
          target_label: __address__
  # Leave this one out if etcd is external.
  - job_name: etcd
    metrics_path: /metrics/etcd
    <<: *control-plane-hosts
  - job_name: kube-controller-manager
    metrics_path: /metrics/kube-controller-manager
    <<: *control-plane-hosts
  - job_name: kube-scheduler
    metrics_path: /metrics/kube-scheduler
    <<: *control-plane-hosts
