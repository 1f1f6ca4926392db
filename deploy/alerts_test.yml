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

  - name: a disk that stays full, and one that is full for a moment
    interval: 1m
    input_series:
      - {series: 'instar_problems{instance="a",subject="disk"}', values: 0x4 1x20}
      - {series: 'instar_problems{instance="b",subject="disk"}', values: 0x9 1x2 0x10}
    alert_rule_test:
      - {alertname: InstarWorkHeldUp, eval_time: 4m, exp_alerts: []}
      - alertname: InstarWorkHeldUp
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: a, subject: disk, severity: critical}
            exp_annotations: {summary: "a delays or refuses work; `instar status` has the cause."}

  - name: reconfigures that succeed at once, on a node with old troubles
    interval: 1m
    input_series:
      - {series: 'instar_handoff_pause_seconds_sum{instance="a"}', values: 9+0.002x30}
      - {series: 'instar_handoff_pause_seconds_count{instance="a"}', values: 3+1x30}
      - {series: 'instar_daemon_restarts_total{instance="a"}', values: 2x30}
      - {series: 'instar_jobs_finished_total{instance="a",state="lost"}', values: 2x30}
      - {series: 'instar_jobs_finished_total{instance="a",state="failed"}', values: 0+9x30}
    alert_rule_test:
      - {alertname: InstarHandoffPauseLong, eval_time: 20m, exp_alerts: []}
      - {alertname: InstarDaemonRestarted, eval_time: 20m, exp_alerts: []}
      - {alertname: InstarJobsLost, eval_time: 20m, exp_alerts: []}

  - name: a daemon that is gone, one that misses a scrape, and another exporter
    interval: 1m
    input_series:
      - {series: 'up{job="instar",instance="a"}', values: 1x4 0x10}
      - {series: 'up{job="instar",instance="b"}', values: 1x1 0 1x4 0 1x5}
      - {series: 'up{job="other",instance="c"}', values: 0x15}
    alert_rule_test:
      - {alertname: InstarDown, eval_time: 2m, exp_alerts: []}
      - alertname: InstarDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: instar, instance: a, severity: critical}
            exp_annotations: {summary: "a does not answer; with no daemon, nothing is started or restarted."}

  - name: services that lack instances
    interval: 1m
    input_series:
      - {series: 'instar_service_instances_ready{instance="a",service="down"}', values: 2x4 0x40}
      - {series: 'instar_service_instances_missing{instance="a",service="down"}', values: 0x4 2x40}
      - {series: 'instar_service_instances_failed{instance="a",service="down"}', values: 0x45}
      - {series: 'instar_service_deploying{instance="a",service="down"}', values: 0x45}
      - {series: 'instar_service_instances_ready{instance="a",service="half"}', values: 2x4 1x40}
      - {series: 'instar_service_instances_missing{instance="a",service="half"}', values: 0x4 1x40}
      - {series: 'instar_service_instances_failed{instance="a",service="half"}', values: 0x45}
      - {series: 'instar_service_deploying{instance="a",service="half"}', values: 0x45}
      - {series: 'instar_service_instances_ready{instance="a",service="spent"}', values: 2x4 1x40}
      - {series: 'instar_service_instances_missing{instance="a",service="spent"}', values: 0x4 1x40}
      - {series: 'instar_service_instances_failed{instance="a",service="spent"}', values: 0x4 1x40}
      - {series: 'instar_service_deploying{instance="a",service="spent"}', values: 0x45}
    alert_rule_test:
      - {alertname: InstarServiceDown, eval_time: 9m, exp_alerts: []}
      - alertname: InstarServiceDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, service: down, severity: critical}
            exp_annotations: {summary: "down on a has no ready instance; see `instar services`."}
      - {alertname: InstarServiceDegraded, eval_time: 19m, exp_alerts: []}
      - alertname: InstarServiceDegraded
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, service: half, severity: warning}
            exp_annotations: {summary: "half on a lacks instances; see `instar services`."}
      - alertname: InstarServiceGaveUp
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: a, service: spent, severity: critical}
            exp_annotations: {summary: "spent on a has failed instances that wait for `instar start`."}

  - name: slow deploys with no overlap, one of them to mend a failure, and a stopped service
    interval: 1m
    input_series:
      - {series: 'instar_service_instances_ready{instance="a",service="worker"}', values: 2x4 0x9 1x19 2x9}
      - {series: 'instar_service_instances_missing{instance="a",service="worker"}', values: 0x4 2x9 1x19 0x9}
      - {series: 'instar_service_instances_failed{instance="a",service="worker"}', values: 0x44}
      - {series: 'instar_service_proxy_up{instance="a",service="worker"}', values: 1x4 0x29 1x9}
      - {series: 'instar_service_deploying{instance="a",service="worker"}', values: 0x4 1x29 0x9}
      - {series: 'instar_service_instances_failed{instance="a",service="mended"}', values: 1x9 0x34}
      - {series: 'instar_service_deploying{instance="a",service="mended"}', values: 1x9 0x34}
      - {series: 'instar_service_instances_ready{instance="a",service="stopped"}', values: 0x44}
      - {series: 'instar_service_instances_missing{instance="a",service="stopped"}', values: 0x44}
      - {series: 'instar_service_deploys_total{instance="a",result="success"}', values: 0x9 1x24 2x9}
      - {series: 'instar_service_deploys_total{instance="a",result="rolled_back"}', values: 3x44}
      - {series: 'instar_service_taken_back{instance="a",service="worker"}', values: 0x44}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS[1h])', eval_time: 44m, exp_samples: []}
    alert_rule_test:
      - {alertname: InstarServiceDown, eval_time: 14m, exp_alerts: []}
      - {alertname: InstarServiceDegraded, eval_time: 34m, exp_alerts: []}
      - {alertname: InstarServiceGaveUp, eval_time: 9m, exp_alerts: []}
      - {alertname: InstarServiceProxyDown, eval_time: 34m, exp_alerts: []}
      - {alertname: InstarDeployRolledBack, eval_time: 36m, exp_alerts: []}
      - {alertname: InstarReleaseTakenBack, eval_time: 36m, exp_alerts: []}

  - name: a crash loop, a burst that ends, and many workers that each exit now and then
    interval: 1m
    input_series:
      - {series: 'instar_service_restarts_total{instance="a",service="loop"}', values: 0x9 2+2x40}
      - {series: 'instar_service_instances_wanted{instance="a",service="loop"}', values: 1x50}
      - {series: 'instar_service_restarts_total{instance="a",service="burst"}', values: 0x9 9 12x40}
      - {series: 'instar_service_instances_wanted{instance="a",service="burst"}', values: 1x50}
      - {series: 'instar_service_restarts_total{instance="a",service="many"}', values: 0+2x50}
      - {series: 'instar_service_instances_wanted{instance="a",service="many"}', values: 100x50}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing",service!="loop"}[1h])', eval_time: 50m, exp_samples: []}
    alert_rule_test:
      - {alertname: InstarServiceCrashLooping, eval_time: 18m, exp_alerts: []}
      - alertname: InstarServiceCrashLooping
        eval_time: 27m
        exp_alerts:
          - exp_labels: {instance: a, service: loop, severity: warning}
            exp_annotations: {summary: "loop on a keeps being restarted; see its `instar logs`."}

  - name: a proxy that stays down, and one that is started again
    interval: 1m
    input_series:
      - {series: 'instar_service_proxy_up{instance="a",service="web"}', values: 1x4 0x10}
      - {series: 'instar_service_instances_ready{instance="a",service="web"}', values: 2x15}
      - {series: 'instar_service_proxy_up{instance="a",service="api"}', values: 1x7 0 1x6}
      - {series: 'instar_service_instances_ready{instance="a",service="api"}', values: 2x15}
    alert_rule_test:
      - alertname: InstarServiceProxyDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {instance: a, service: web, severity: critical}
            exp_annotations: {summary: "The proxy of web on a is down; see `instar services`."}

  - name: many errors, a small share of them, a quiet service, a deploy's, and a new proxy that counts from 0
    interval: 1m
    input_series:
      - {series: 'instar_service_requests_total{instance="a",service="web",code="2xx"}', values: 0+100x40}
      - {series: 'instar_service_requests_total{instance="a",service="web",code="5xx"}', values: 0x9 20+20x30}
      - {series: 'instar_service_requests_total{instance="a",service="busy",code="2xx"}', values: 0+9000x14 0+9000x25}
      - {series: 'instar_service_requests_total{instance="a",service="busy",code="5xx"}', values: 0+90x14 0+90x25}
      - {series: 'instar_service_requests_total{instance="a",service="quiet",code="2xx"}', values: 0+1x40}
      - {series: 'instar_service_requests_total{instance="a",service="quiet",code="5xx"}', values: 0+1x40}
      - {series: 'instar_service_requests_total{instance="a",service="gap",code="5xx"}', values: 0+50x20 1000x19}
      - {series: 'instar_service_deploying{instance="a",service="gap"}', values: 1x20 0x19}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing",service!="web"}[1h])', eval_time: 40m, exp_samples: []}
    alert_rule_test:
      - {alertname: InstarServiceErrors, eval_time: 15m, exp_alerts: []}
      - alertname: InstarServiceErrors
        eval_time: 25m
        exp_alerts:
          - exp_labels: {instance: a, service: web, severity: critical}
            exp_annotations: {summary: "web on a answers over 5% of its requests with 5xx."}

  - name: a deploy that fails, and a release that its watch takes back
    interval: 1m
    input_series:
      - {series: 'instar_service_deploys_total{instance="a",result="rolled_back"}', values: 0x9 1x30}
      - {series: 'instar_service_taken_back{instance="a",service="web"}', values: 0x9 1x9 0x20}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 30m, exp_samples: []}
    alert_rule_test:
      - alertname: InstarDeployRolledBack
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "A deploy on a rolled back; `instar releases` has the cause."}
      - alertname: InstarReleaseTakenBack
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: a, service: web, severity: warning}
            exp_annotations: {summary: "web on a went bad after a deploy, and was taken back."}

  - name: a queue that starts nothing, and a job that no longer fits
    interval: 1m
    input_series:
      - {series: 'instar_queue_waiting{instance="a"}', values: 3x70}
      - {series: 'instar_queue_started{instance="a"}', values: 2x4 0x65}
      - {series: 'instar_queue_too_big{instance="a"}', values: 0x4 1x65}
      - {series: 'instar_drained{instance="a"}', values: 0x70}
    alert_rule_test:
      - alertname: InstarQueueStalled
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: "Jobs wait on a though none runs; `instar ps` has the reason."}
      - {alertname: InstarJobsTooBig, eval_time: 60m, exp_alerts: []}
      - alertname: InstarJobsTooBig
        eval_time: 65m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "Queued jobs need more than a can ever give them; `instar ps` has the reason."}

  - name: a busy node, an idle one, and one that is drained while its GPUs are replaced
    interval: 1m
    input_series:
      - {series: 'instar_queue_waiting{instance="busy"}', values: 1000+100x70}
      - {series: 'instar_queue_started{instance="busy"}', values: 1x70}
      - {series: 'instar_drained{instance="busy"}', values: 0x70}
      - {series: 'instar_queue_waiting{instance="idle"}', values: 0x70}
      - {series: 'instar_queue_started{instance="idle"}', values: 0x70}
      - {series: 'instar_queue_too_big{instance="idle"}', values: 0x70}
      - {series: 'instar_queue_waiting{instance="drained"}', values: 5x70}
      - {series: 'instar_queue_started{instance="drained"}', values: 0x70}
      - {series: 'instar_queue_too_big{instance="drained"}', values: 1x70}
      - {series: 'instar_drained{instance="drained"}', values: 1x70}
    alert_rule_test:
      - {alertname: InstarQueueStalled, eval_time: 70m, exp_alerts: []}
      - {alertname: InstarJobsTooBig, eval_time: 70m, exp_alerts: []}
