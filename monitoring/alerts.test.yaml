# For `promtool test rules`. Each series has one value a minute.
rule_files: [alerts.yaml]
tests:
  - name: a good rollout, a restart and one failed backup raise nothing
    input_series:
      - {series: 'up{job="bootkube", instance="a"}', values: 1 0 1x60}
      - {series: 'up{job="etcd", instance="a"}', values: 0x60}
      - {series: 'bootkube_component_state{component="c", state="temporary"}', values: 0 1x9 0x50}
      - {series: 'bootkube_component_state{component="c", state="down"}', values: 0 1 0x60}
      - {series: 'bootkube_component_edit_failed{component="c"}', values: 0 1 0x60}
      - {series: bootkube_etcd_healthy, values: 1 0 0 1x60}
      - {series: bootkube_etcd_size_bytes, values: 69 75 75 40x60}
      - {series: bootkube_etcd_quota_bytes, values: 100x60}
      - {series: bootkube_revision, values: 1x40 2x20}
      - {series: bootkube_cluster_revision, values: 2x60}
      - {series: bootkube_backup_failures, values: 0 1 0x60}
      - {series: bootkube_backup_interval_seconds, values: 600x60}
      - {series: bootkube_backup_last_success_timestamp_seconds, values: 0+60x60}
      # One of a day has a third left, when it is renewed; one of ten years has 31 days.
      - {series: 'bootkube_certificate_expiry_timestamp_seconds{name="day"}', values: 28800x60}
      - {series: 'bootkube_certificate_lifetime_seconds{name="day"}', values: 86400x60}
      - {series: 'bootkube_certificate_expiry_timestamp_seconds{name="ca"}', values: 2678400x60}
      - {series: 'bootkube_certificate_lifetime_seconds{name="ca"}', values: 315360000x60}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[2h])
        eval_time: 1h
        exp_samples: []

  - name: each trouble that lasts raises its alert, and one of the cluster only once
    input_series:
      - {series: 'up{job="bootkube", instance="a"}', values: 0x70}
      - {series: 'bootkube_component_state{component="c", state="temporary"}', values: 1x70}
      - {series: 'bootkube_component_state{component="d", state="down"}', values: 1x70}
      - {series: 'bootkube_component_edit_failed{component="c"}', values: 1x70}
      - {series: bootkube_etcd_healthy, values: 0x70}
      - {series: bootkube_etcd_size_bytes, values: 71x70}
      - {series: bootkube_etcd_quota_bytes, values: 100x70}
      - {series: bootkube_revision, values: 1x70}
      - {series: bootkube_cluster_revision, values: 2x70}
      - {series: 'bootkube_warning{subject="s"}', values: 1x70}
      - {series: 'bootkube_backup_failures{instance="a"}', values: 2x70}
      - {series: 'bootkube_backup_failures{instance="b"}', values: 0x70}
      - {series: 'bootkube_backup_interval_seconds{instance="a"}', values: 600x70}
      - {series: 'bootkube_backup_last_success_timestamp_seconds{instance="a"}', values: 0x70}
      - {series: 'bootkube_backup_last_success_timestamp_seconds{instance="b"}', values: 0+60x70}
      - {series: 'bootkube_certificate_expiry_timestamp_seconds{name="day"}', values: 8000x70}
      - {series: 'bootkube_certificate_lifetime_seconds{name="day"}', values: 86400x70}
      - {series: 'bootkube_certificate_expiry_timestamp_seconds{name="ca"}', values: 2505600x70}
      - {series: 'bootkube_certificate_lifetime_seconds{name="ca"}', values: 315360000x70}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples:
          - {labels: '{alertname="BootkubeAgentDown"}', value: 1}
          - {labels: '{alertname="BootkubeEditFailed"}', value: 1}
          - {labels: '{alertname="BootkubeComponentCovered"}', value: 1}
          - {labels: '{alertname="BootkubeComponentDown"}', value: 1}
          - {labels: '{alertname="BootkubeBackupsFailing"}', value: 1}
          - {labels: '{alertname="BootkubeBackupOverdue"}', value: 1}
          - {labels: '{alertname="BootkubeCertificateExpiring"}', value: 2}
          - {labels: '{alertname="BootkubeEtcdUnhealthy"}', value: 1}
          - {labels: '{alertname="BootkubeEtcdNearQuota"}', value: 1}
          - {labels: '{alertname="BootkubeHostBehind"}', value: 1}
          - {labels: '{alertname="BootkubeWarning"}', value: 1}
