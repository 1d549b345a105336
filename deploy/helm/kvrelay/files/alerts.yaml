# The chart fills in the job and the limits. The label `container` is the worker's role.
groups:
  - name: kvrelay
    rules:
      - alert: KvrelayNoDecodeWorker
        expr: absent(up{job="$job",container="decode"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No decode worker of $job is up, so nothing is served.
      - alert: KvrelayNoPrefillWorker
        expr: min by (job) (kvrelay_prefill_workers{job="$job",state="up"}) < $min_prefill_workers
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A decode worker reaches no prefill worker, so long prompts interrupt its answers.
      - alert: KvrelayRequestsFailing
        expr: >-
          sum by (job) (rate(kvrelay_requests_ended_total{job="$job",container="decode",outcome="failed"}[5m]))
          / sum by (job) (rate(kvrelay_requests_ended_total{job="$job",container="decode"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail. The decode workers' logs say why."
      - alert: KvrelayRequestsRefused
        expr: sum by (job, container) (rate(kvrelay_requests_refused_total{job="$job"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.container }} workers' queues are full. Add replicas."
      - alert: KvrelayHandoffsFailing
        expr: >-
          sum by (job) (rate(kvrelay_fallbacks_total{job="$job"}[5m]))
          / sum by (job) (rate(kvrelay_handoffs_total{job="$job",container="decode"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of hand-offs fail. The dashboard has the causes."
      - alert: KvrelayKvPoolFull
        expr: >-
          (sum by (job, pod) (kvrelay_kv_pages{job="$job",container="decode",state="in_use"})
          - sum by (job, pod) (kvrelay_kv_idle_session_pages{job="$job",container="decode"}))
          / sum by (job, pod) (kvrelay_kv_pages{job="$job",container="decode"}) > 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} is out of KV pages. Add decode workers or memory."
      - alert: KvrelayStateVolumeFailing
        expr: sum by (job, pod, operation) (rate(kvrelay_state_dir_errors_total{job="$job"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pod }} has failed to {{ $labels.operation }} its state volume, which may be full."
      - alert: KvrelaySessionsUnreadable
        expr: sum by (job, pod) (kvrelay_sessions{job="$job",standing="unreadable"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} has {{ $value }} sessions that are damaged or of another model."
      - alert: KvrelayFirstTokenSlow
        expr: >-
          histogram_quantile(0.9, sum by (job, le) (rate(kvrelay_first_token_seconds_bucket{job="$job"}[5m])))
          > $first_token_seconds
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of requests wait over {{ $value | humanizeDuration }} for a first token."
      - alert: KvrelayTokensSlow
        expr: >-
          histogram_quantile(0.9, sum by (job, le) (rate(kvrelay_token_gap_seconds_bucket{job="$job"}[5m])))
          > $token_gap_seconds
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of the gaps between tokens are over {{ $value | humanizeDuration }}."
