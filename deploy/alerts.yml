# Alerting rules for Prometheus, for a job named `phdfs` that scrapes every node of one cluster.
groups:
  - name: phdfs
    rules:
      - alert: PhdfsNoLeader
        expr: absent(phdfs_leader == 1 and phdfs_ready == 1)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No namenode leads. Nothing can be written or opened.
      - alert: PhdfsMissingBlocks
        expr: phdfs_missing_blocks > 0 and phdfs_leader == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} blocks have no live replica. `phdfs fsck` lists them."
      - alert: PhdfsUnderReplicatedBlocks
        expr: phdfs_under_replicated_blocks > 0 and phdfs_leader == 1
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} blocks still lack replicas."
      - alert: PhdfsNodeDown
        expr: up{job="phdfs"} == 0 or phdfs_ready == 0
        for: 3m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is down or not ready."
      - alert: PhdfsLeaderMissesNodes
        expr: (phdfs_datanodes{state="dead"} > 0 or phdfs_silent_namenodes > 0) and on (instance) phdfs_leader == 1
        for: 3m
        labels: { severity: warning }
        annotations:
          summary: The leader does not hear from some nodes. Its status page names them.
      - alert: PhdfsCertificateExpires
        expr: phdfs_certificate_expiry_time_seconds - time() < 30 * 86400
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The certificate of {{ $labels.instance }} has under 30 days left, or cannot be read."
      - alert: PhdfsDiskDown
        expr: phdfs_disk_up == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.disk }} on {{ $labels.instance }} is not in use, or is read-only. The datanode's log says why."
      - alert: PhdfsNearlyFull
        expr: phdfs_free_bytes / phdfs_capacity_bytes < 0.1 and phdfs_leader == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Less than a tenth of the cluster is free.
