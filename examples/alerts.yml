# Prometheus alert rules for the metrics of `poll health --format prometheus` and GET /metrics.
groups:
  - name: poll
    rules:
      - alert: PollDown
        expr: poll_up == 0 or absent(poll_up)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No poller is running.

      - alert: PollJobFailing
        expr: poll_job_failing == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Job {{ $labels.poll_job }} cannot work; see `poll health`.

      - alert: PollFailedItems
        expr: poll_items{state="failed"} > 0
        labels: { severity: warning }
        annotations:
          summary: Job {{ $labels.poll_job }} has {{ $value }} failed items; see `poll items --state failed`.

      - alert: PollBacklog
        expr: poll_oldest_waiting_seconds > 3600 unless poll_job_paused == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: An item of job {{ $labels.poll_job }} has waited for over an hour.

      - alert: PollJobPaused
        expr: poll_job_paused == 1
        for: 12h
        labels: { severity: warning }
        annotations:
          summary: Job {{ $labels.poll_job }} has been paused for 12 hours.

      - alert: PollSlowAttempts
        expr: histogram_quantile(0.9, rate(poll_attempt_duration_seconds_bucket[1h])) > 300
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: A tenth of the attempts of job {{ $labels.poll_job }} take over five minutes.
