# For `promtool test rules`, beside the rules of a release "kvrelay" in the namespace "llm".
rule_files: [rules.yaml]
tests:
  - name: a healthy release raises nothing
    interval: 1m
    input_series:
      - {series: 'kvrelay_prefill_workers{job="llm/kvrelay",pod="d",state="up"}', values: 1x30}
      - {series: 'kvrelay_prefill_workers{job="llm/kvrelay",pod="d",state="down"}', values: 0x30}
      - {series: 'up{job="llm/kvrelay",container="decode",pod="d"}', values: 1x30}
      - {series: 'up{job="llm/kvrelay",container="decode",pod="starting"}', values: 0x30}
      - {series: 'kvrelay_requests_ended_total{job="llm/kvrelay",container="decode",outcome="ok"}', values: 0+1000x30}
      - {series: 'kvrelay_requests_ended_total{job="llm/kvrelay",container="decode",outcome="failed"}', values: 0+5x30}
      - {series: 'kvrelay_requests_refused_total{job="llm/kvrelay",container="decode"}', values: 7x30}
      - {series: 'kvrelay_handoffs_total{job="llm/kvrelay",container="decode"}', values: 0+100x30}
      - {series: 'kvrelay_fallbacks_total{job="llm/kvrelay",container="decode"}', values: 0+4x30}
      - {series: 'kvrelay_kv_pages{job="llm/kvrelay",container="decode",pod="d",state="in_use"}', values: 99x30}
      - {series: 'kvrelay_kv_idle_session_pages{job="llm/kvrelay",container="decode",pod="d"}', values: 60x30}
      - {series: 'kvrelay_kv_pages{job="llm/kvrelay",container="decode",pod="d",state="cached"}', values: 1x30}
      - {series: 'kvrelay_first_token_seconds_bucket{job="llm/kvrelay",le="1"}', values: 0+95x30}
      - {series: 'kvrelay_first_token_seconds_bucket{job="llm/kvrelay",le="5"}', values: 0+100x30}
      - {series: 'kvrelay_first_token_seconds_bucket{job="llm/kvrelay",le="+Inf"}', values: 0+100x30}
      - {series: 'kvrelay_token_gap_seconds_bucket{job="llm/kvrelay",le="0.05"}', values: 0+95x30}
      - {series: 'kvrelay_token_gap_seconds_bucket{job="llm/kvrelay",le="1"}', values: 0+100x30}
      - {series: 'kvrelay_token_gap_seconds_bucket{job="llm/kvrelay",le="+Inf"}', values: 0+100x30}
      - {series: 'kvrelay_state_dir_errors_total{job="llm/kvrelay",pod="d",operation="write"}', values: 3x30}
      - {series: 'kvrelay_sessions{job="llm/kvrelay",pod="d",standing="owned"}', values: 9x30}
      - {series: 'kvrelay_sessions{job="llm/kvrelay",pod="d",standing="unreadable"}', values: 0x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 20m, exp_samples: []}

  - name: a sick one raises every alert
    interval: 1m
    input_series:
      - {series: 'up{job="llm/kvrelay",container="decode",pod="d"}', values: 0x30}
      - {series: 'up{job="llm/other",container="decode",pod="d"}', values: 1x30}
      - {series: 'kvrelay_prefill_workers{job="llm/kvrelay",pod="d",state="up"}', values: 0x30}
      - {series: 'kvrelay_requests_ended_total{job="llm/kvrelay",container="decode",outcome="ok"}', values: 0+1000x30}
      - {series: 'kvrelay_requests_ended_total{job="llm/kvrelay",container="decode",outcome="failed"}', values: 0+20x30}
      - {series: 'kvrelay_requests_refused_total{job="llm/kvrelay",container="decode"}', values: 0+1x30}
      - {series: 'kvrelay_handoffs_total{job="llm/kvrelay",container="decode"}', values: 0+100x30}
      - {series: 'kvrelay_fallbacks_total{job="llm/kvrelay",container="decode"}', values: 0+6x30}
      - {series: 'kvrelay_kv_pages{job="llm/kvrelay",container="decode",pod="d",state="in_use"}', values: 99x30}
      - {series: 'kvrelay_kv_idle_session_pages{job="llm/kvrelay",container="decode",pod="d"}', values: 1x30}
      - {series: 'kvrelay_kv_pages{job="llm/kvrelay",container="decode",pod="d",state="cached"}', values: 1x30}
      - {series: 'kvrelay_first_token_seconds_bucket{job="llm/kvrelay",le="1"}', values: 0+50x30}
      - {series: 'kvrelay_first_token_seconds_bucket{job="llm/kvrelay",le="5"}', values: 0+100x30}
      - {series: 'kvrelay_first_token_seconds_bucket{job="llm/kvrelay",le="+Inf"}', values: 0+100x30}
      - {series: 'kvrelay_token_gap_seconds_bucket{job="llm/kvrelay",le="0.05"}', values: 0+50x30}
      - {series: 'kvrelay_token_gap_seconds_bucket{job="llm/kvrelay",le="1"}', values: 0+100x30}
      - {series: 'kvrelay_token_gap_seconds_bucket{job="llm/kvrelay",le="+Inf"}', values: 0+100x30}
      - {series: 'kvrelay_state_dir_errors_total{job="llm/kvrelay",pod="d",operation="write"}', values: 0+1x30}
      - {series: 'kvrelay_sessions{job="llm/kvrelay",pod="d",standing="owned"}', values: 9x30}
      - {series: 'kvrelay_sessions{job="llm/kvrelay",pod="d",standing="unreadable"}', values: 1x30}
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: "{}", value: 10}]
