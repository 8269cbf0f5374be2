# Prometheus rules for Feedline. docs/operations/monitoring.md says what to do about each.
# Every replica of a control plane exports the same figures, so rules on them take a maximum and never a sum.
groups:
  - name: feedline
    rules:
      - alert: FeedlineControlPlaneDown
        expr: absent(feedline_workers)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No control plane answers, or its database is away. No new loader can open.

      - alert: FeedlineNoWorkers
        expr: max by (namespace, job) (feedline_workers) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No worker is up.

      - alert: FeedlineTrainerStalled
        expr: max by (namespace, pipeline) (feedline_loader_wait_share == 1 and feedline_loader_samples_per_second == 0)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: A trainer of {{ $labels.pipeline }} is waiting, and gets no batch.

      - alert: FeedlineTrainersWait
        expr: >-
          max by (namespace, pipeline) (avg_over_time(feedline_loader_wait_share[5m]) and feedline_loader_wait_share)
          > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A trainer of {{ $labels.pipeline }} waits for data {{ $value | humanizePercentage }} of the time.

      - alert: FeedlineBatchesFail
        expr: sum by (namespace, pipeline) (increase(feedline_failed_batches_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Batches of {{ $labels.pipeline }} raise errors. The workers' logs have the reason.

      - alert: FeedlineManyBadSamples
        expr: >-
          sum by (namespace, pipeline) (rate(feedline_bad_samples_total[15m]))
          / sum by (namespace, pipeline) (rate(feedline_samples_total[15m]) + rate(feedline_bad_samples_total[15m]))
          > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of the samples of {{ $labels.pipeline }} are bad.'

      - alert: FeedlineWorkerMemoryFull
        expr: feedline_memory_used_bytes{memory!="batch_cache"} / feedline_memory_budget_bytes > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The worker {{ $labels.instance }} has little {{ $labels.memory }} memory left for new loaders.

      - alert: FeedlinePipelineNotReady
        expr: max by (namespace, job, status) (feedline_pipelines{status!="ready"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A pipeline is {{ $labels.status }}. `feedline list` shows which.
