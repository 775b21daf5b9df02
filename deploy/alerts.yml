# Prometheus rules for one cluster. docs/monitoring.md says what to do about each.
groups:
  - name: sublet
    rules:
      - alert: SubletSlowHandback
        # Subtracted first, since increase() may extrapolate two series differently.
        expr: increase((sublet_handback_seconds_count - ignoring (le) sublet_handback_seconds_bucket{le="5.0"})[15m:15s]) > 0
        labels: {severity: warning}
        annotations:
          summary: "An owner waited over 5 s for a GPU on {{ $labels.instance }} (signal: {{ $labels.signal }})"

      - alert: SubletStuckGpu
        expr: sublet_stuck_leases > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A guest or its memory will not leave a GPU on {{ $labels.instance }}"

      - alert: SubletSilentNode
        expr: max by (node) (sublet_node_silent) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The scheduler does not hear {{ $labels.node }}"

      - alert: SubletNoLeader
        expr: absent(sublet_scheduler_leader == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No scheduler leads, so no job is placed and no lease is renewed

      - alert: SubletGpuQuarantined
        expr: sublet_gpu_fault{enforced="true"} > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} is quarantined: {{ $labels.reason }}"

      - alert: SubletFilesNotSaved
        # Summed over states, so that an eviction does not start the wait again.
        expr: sum(sublet_jobs_unsaved) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Jobs whose files are not being saved: {{ $value }}"
