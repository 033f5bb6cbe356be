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
      - alert: PhdfsDiskDown
        expr: phdfs_disk_up == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.disk }} on {{ $labels.instance }} cannot be reached."
      - alert: PhdfsNearlyFull
        expr: phdfs_free_bytes / phdfs_capacity_bytes < 0.1 and phdfs_leader == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Less than a tenth of the cluster is free.
