# For `rule_files`. Each `for` outlasts what a good rollout does. `bootkube status` says more of each alert.
groups:
  - name: bootkube
    rules:
      - alert: BootkubeAgentDown
        expr: up{job="bootkube"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is down, or no agent guards its control plane"
      - alert: BootkubeEditFailed
        expr: bootkube_component_edit_failed == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "An edit of {{ $labels.component }} has failed on {{ $labels.instance }}"
      - alert: BootkubeComponentCovered
        expr: bootkube_component_state{state="temporary"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A temporary copy serves for {{ $labels.component }} on {{ $labels.instance }}"
      - alert: BootkubeComponentDown
        expr: bootkube_component_state{state="down"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Neither {{ $labels.component }} nor its copy serves on {{ $labels.instance }}"
      - alert: BootkubeBackupsFailing
        expr: max without (instance) (bootkube_backup_failures) >= 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} backups in a row have failed"
      - alert: BootkubeBackupOverdue
        # With folders, each host reports its own, and the oldest counts.
        expr: >-
          time() - min without (instance) (bootkube_backup_last_success_timestamp_seconds)
          > 2 * max without (instance) (bootkube_backup_interval_seconds)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "A host's last backup is {{ $value | humanizeDuration }} old"
      - alert: BootkubeCertificateExpiring
        # A tenth of its life or 30 days, as in `bootkube certs check`.
        expr: >-
          bootkube_certificate_expiry_timestamp_seconds - time()
          < clamp_max(bootkube_certificate_lifetime_seconds / 10, 30 * 86400)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The certificate {{ $labels.name }} on {{ $labels.instance }} is near its end"
      - alert: BootkubeEtcdUnhealthy
        expr: bootkube_etcd_healthy == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "etcd does not serve on {{ $labels.instance }}"
      - alert: BootkubeEtcdNearQuota
        expr: bootkube_etcd_size_bytes / bootkube_etcd_quota_bytes >= 0.7
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "etcd on {{ $labels.instance }} has used {{ $value | humanizePercentage }} of its quota"
      - alert: BootkubeHostBehind
        expr: bootkube_revision < bootkube_cluster_revision
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} still runs revision {{ $value }}"
      - alert: BootkubeWarning
        expr: bootkube_warning == 1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "The agent on {{ $labels.instance }} warns of {{ $labels.subject }}"
