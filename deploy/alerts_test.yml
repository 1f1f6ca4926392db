# promtool test rules deploy/alerts_test.yml
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'instar_handoffs_total{instance="a",result="rolled_back",trigger="rpc"}', values: 0x9 1x50}
      - {series: 'instar_handoffs_total{instance="a",result="success",trigger="rpc"}', values: 0+1x60}
      - {series: 'instar_config_last_reload_successful{instance="a"}', values: 1x9 0x50}
      - {series: 'instar_handoff_pause_seconds_sum{instance="a"}', values: 0+0.001x9 1+2x50}
      - {series: 'instar_handoff_pause_seconds_count{instance="a"}', values: 0+1x60}
      - {series: 'instar_daemon_restarts_total{instance="a"}', values: 0x9 1x50}
      - {series: 'instar_jobs_finished_total{instance="a",state="lost"}', values: 0x9 2x50}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 8m, exp_samples: []}
    alert_rule_test:
      - alertname: InstarHandoffRolledBack
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "A reconfigure of a rolled back; `instar history` has the cause."}
      - {alertname: InstarHandoffRolledBack, eval_time: 30m, exp_alerts: []}
      - {alertname: InstarConfigNotApplied, eval_time: 30m, exp_alerts: []}
      - alertname: InstarConfigNotApplied
        eval_time: 45m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: "The config of a is not in force, and a restart may fail."}
      - alertname: InstarHandoffPauseLong
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "Reconfigures of a pause its clients for over half a second."}
      - alertname: InstarDaemonRestarted
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "The daemon of a crashed or was stuck."}
      - alertname: InstarJobsLost
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: "a lost jobs; see `instar ps --state lost`."}
