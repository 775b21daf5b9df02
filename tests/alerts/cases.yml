# For `promtool test rules`. Each alert has series that must fire it, and series that must not.
rule_files: [../../deploy/alerts.yml]
tests:
  - name: slow hand-back
    interval: 1m
    input_series:
      - {series: 'sublet_handback_seconds_count{instance="slow",signal="claim"}', values: 0x4 1x30}
      - {series: 'sublet_handback_seconds_bucket{instance="slow",signal="claim",le="5.0"}', values: 0x35}
      # One was slow long ago, and every one since has been quick.
      - {series: 'sublet_handback_seconds_count{instance="quick",signal="claim"}', values: 1+3x35}
      - {series: 'sublet_handback_seconds_bucket{instance="quick",signal="claim",le="5.0"}', values: 0+3x35}
      - {series: 'sublet_handback_seconds_count{instance="restarted",signal="claim"}', values: 9x4 0+1x30}
      - {series: 'sublet_handback_seconds_bucket{instance="restarted",signal="claim",le="5.0"}', values: 8x4 0+1x30}
    alert_rule_test:
      - {alertname: SubletSlowHandback, eval_time: 4m}
      - alertname: SubletSlowHandback
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: slow, signal: claim}
            exp_annotations: {summary: "An owner waited over 5 s for a GPU on slow (signal: claim)"}
      - {alertname: SubletSlowHandback, eval_time: 25m}

  - name: stuck GPU
    interval: 1m
    input_series:
      - {series: 'sublet_stuck_leases{instance="stuck"}', values: 0 1 1 1 0}
      - {series: 'sublet_stuck_leases{instance="freed"}', values: 0 0 1 0 0}
    alert_rule_test:
      - alertname: SubletStuckGpu
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, instance: stuck}
            exp_annotations: {summary: A guest or its memory will not leave a GPU on stuck}
      - {alertname: SubletStuckGpu, eval_time: 4m}

  - name: silent node, across a failover
    interval: 1m
    input_series:
      - {series: 'sublet_node_silent{instance="first",node="down"}', values: 1 1 stale}
      - {series: 'sublet_node_silent{instance="second",node="down"}', values: _ _ 1 1 stale}
      - {series: 'sublet_node_silent{instance="second",node="restarted"}', values: _ _ 1 stale}
    alert_rule_test:
      - {alertname: SubletSilentNode, eval_time: 1m}
      - alertname: SubletSilentNode
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, node: down}
            exp_annotations: {summary: The scheduler does not hear down}
      - {alertname: SubletSilentNode, eval_time: 4m}

  - name: a failover, then only standbys, then no scheduler at all
    interval: 1m
    input_series:
      - {series: 'sublet_scheduler_leader{instance="first"}', values: 1 0 0 0 0 1 stale}
      - {series: 'sublet_scheduler_leader{instance="second"}', values: 0 0 1 0 0 0 stale}
    alert_rule_test:
      - {alertname: SubletNoLeader, eval_time: 1m}
      - alertname: SubletNoLeader
        eval_time: 4m
        exp_alerts: &leaderless
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No scheduler leads, so no job is placed and no lease is renewed"}
      - {alertname: SubletNoLeader, eval_time: 5m}
      - {alertname: SubletNoLeader, eval_time: 7m, exp_alerts: *leaderless}

  - name: quarantine
    interval: 1m
    input_series:
      - {series: 'sublet_gpu_fault{instance="n1",gpu="1",reason="manual",enforced="true"}', values: 1 1 1 stale}
      - {series: 'sublet_gpu_fault{instance="n1",gpu="2",reason="manual",enforced="false"}', values: 1 1 1 1}
    alert_rule_test:
      - alertname: SubletGpuQuarantined
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, gpu: "1", reason: manual, enforced: "true"}
            exp_annotations: {summary: "GPU 1 on n1 is quarantined: manual"}
      - {alertname: SubletGpuQuarantined, eval_time: 3m}

  - name: a short outage of the store, then a long one during which a job is evicted
    interval: 1m
    input_series:
      - {series: 'sublet_jobs_unsaved{state="running"}', values: 0 1 1 0 2 2 2 1 1 1 1 0}
      - {series: 'sublet_jobs_unsaved{state="queued"}', values: 0 0 0 0 0 0 0 1 1 1 1 0}
    alert_rule_test:
      - {alertname: SubletFilesNotSaved, eval_time: 2m}
      - {alertname: SubletFilesNotSaved, eval_time: 8m}
      - alertname: SubletFilesNotSaved
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Jobs whose files are not being saved: 2"}
      - {alertname: SubletFilesNotSaved, eval_time: 11m}
