groups:
  - name: gpuguard
    rules:
      - alert: GpuMemoryHeldIdle
        expr: gpuguard_memory_used_bytes{within=""} > 2 * 2^30 and gpuguard_utilization_ratio == 0
        for: 6h
        annotations:
          summary: "{{ $labels.user }}'s job {{ $labels.job }} has held {{ $value | humanize1024 }}B for 6 hours with no work"
      - alert: GpuQueueStalled
        expr: gpuguard_longest_wait_seconds > 6 * 3600
        annotations:
          summary: "A job on {{ $labels.instance }} has waited {{ $value | humanizeDuration }} for a card"
      - alert: GpuJobKeepsBeingRefused
        expr: increase(gpuguard_refusals_total{within=""}[10m]) > 0
        for: 30m
        annotations:
          summary: "{{ $labels.user }}'s job {{ $labels.job }} has been at a limit for half an hour"
      - alert: GpuguardCannotReadJobs
        expr: gpuguard_unreadable_users > 0
        for: 5m
        annotations:
          summary: "The exporter on {{ $labels.instance }} needs CAP_IPC_OWNER to read every user's jobs"
