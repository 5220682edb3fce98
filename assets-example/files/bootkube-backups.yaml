kind: BackupSchedule
every: 12h
keep: 5
to: /var/backups/bootkube
recipients: []
