# Prometheus rules. They expect the scrape job to be named warmpod.
groups:
  - name: warmpod
    rules:
      - alert: WarmpodDown
        expr: up{job="warmpod"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: warmpod on {{ $labels.instance }} does not answer
          description: The kubelet may have no runtime. Run `warmpod status` on the node.
      - alert: WarmpodCannotReachContainerd
        expr: warmpod_containerd_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: containerd on {{ $labels.instance }} does not answer warmpod
          description: No pod can start or stop there. See `journalctl -u containerd`.
      - alert: WarmpodRestarting
        expr: changes(process_start_time_seconds{job="warmpod"}[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: warmpod on {{ $labels.instance }} keeps restarting
          description: Each restart ends the captures in progress. See `journalctl -u warmpod`.
      - alert: WarmpodConfigWrong
        expr: warmpod_config_ok == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: warmpod on {{ $labels.instance }} runs on its last good config
          description: '`warmpod status` names the wrong key. Correct it, and run `warmpod install`.'
      - alert: WarmpodRestoresFailing
        expr: |
          sum by (instance, reason) (
            increase(warmpod_outcomes_total{event=~"SnapshotFallback|SnapshotSetAside"}[1h])
          ) > 1
        labels: {severity: warning}
        annotations:
          summary: Restores on {{ $labels.instance }} fail with {{ $labels.reason }}
          description: The pods start cold. Look the reason up on the reasons page.
      - alert: WarmpodCapturesFailing
        expr: |
          sum by (instance, reason) (
            increase(warmpod_outcomes_total{
              event="SnapshotNotCaptured", reason!~"CaptureInProgress|CaptureBackoff|Restarted"
            }[6h])
          ) > 1
        labels: {severity: warning}
        annotations:
          summary: Captures on {{ $labels.instance }} fail with {{ $labels.reason }}
          description: Look the reason up on the reasons page.
      - alert: WarmpodSharedStoreFailing
        expr: |
          sum by (instance, reason) (
            increase(warmpod_outcomes_total{reason=~"StoreUnavailable|SnapshotUntrusted"}[1h])
          ) > 1
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} cannot use the shared store: {{ $labels.reason }}'
          description: Run `warmpod doctor` on the node.
      - alert: WarmpodDiskFull
        expr: warmpod_store_free_bytes < warmpod_store_min_free_bytes
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} has no room for snapshots'
          description: Remove some with `warmpod gc` or `warmpod rm`, or give state_dir a larger disk.
      - alert: WarmpodSlowsTheKubelet
        expr: |
          histogram_quantile(0.99, sum by (instance, le) (
            rate(warmpod_cri_proxy_seconds_bucket{method=~"List.*|.*Status"}[5m])
          )) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: warmpod on {{ $labels.instance }} adds over 50 ms to routine calls
          description: Check that the node leaves CPU for its system services.
