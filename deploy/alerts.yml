groups:
  - name: instar
    rules:
      - alert: InstarHandoffRolledBack
        expr: sum without (result, trigger) (increase(instar_handoffs_total{result="rolled_back"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A reconfigure of {{ $labels.instance }} rolled back; `instar history` has the cause."
      - alert: InstarConfigNotApplied
        expr: instar_config_last_reload_successful == 0
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: "The config of {{ $labels.instance }} is not in force, and a restart may fail."
      - alert: InstarHandoffPauseLong
        expr: increase(instar_handoff_pause_seconds_sum[15m]) / increase(instar_handoff_pause_seconds_count[15m]) > 0.5
        labels: {severity: warning}
        annotations:
          summary: "Reconfigures of {{ $labels.instance }} pause its clients for over half a second."
      - alert: InstarDaemonRestarted
        expr: increase(instar_daemon_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The daemon of {{ $labels.instance }} crashed or was stuck."
      - alert: InstarWorkHeldUp
        expr: instar_problems > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} delays or refuses work; `instar status` has the cause."
      - alert: InstarJobsLost
        expr: sum without (state) (increase(instar_jobs_finished_total{state="lost"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} lost jobs; see `instar ps --state lost`."
      - alert: InstarDown
        expr: up{job="instar"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer; with no daemon, nothing is started or restarted."

  # A deploy may leave a service with no instance for as long as the old ones' grace, and has a deadline of its own.
  - name: instar-services
    rules:
      - alert: InstarServiceDown
        expr: |
          instar_service_instances_missing > 0 and instar_service_instances_ready == 0
          unless instar_service_deploying == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.service }} on {{ $labels.instance }} has no ready instance; see `instar services`."
      - alert: InstarServiceDegraded
        expr: |
          instar_service_instances_missing > instar_service_instances_failed and instar_service_instances_ready > 0
          unless instar_service_deploying == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} on {{ $labels.instance }} lacks instances; see `instar services`."
      - alert: InstarServiceGaveUp
        expr: instar_service_instances_failed > 0 unless instar_service_deploying == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.service }} on {{ $labels.instance }} has failed instances that wait for `instar start`."
      - alert: InstarServiceCrashLooping
        # `for` is longer than the window, so that a burst which is over does not count.
        expr: increase(instar_service_restarts_total[10m]) / (instar_service_instances_wanted > 0) > 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} on {{ $labels.instance }} keeps being restarted; see its `instar logs`."
      - alert: InstarServiceProxyDown
        expr: instar_service_proxy_up == 0 and instar_service_instances_ready > 0 unless instar_service_deploying == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The proxy of {{ $labels.service }} on {{ $labels.instance }} is down; see `instar services`."
      - alert: InstarServiceErrors
        # A few errors are a large share of a quiet service, so there must also be ten.
        expr: |
          sum without (code) (rate(instar_service_requests_total{code="5xx"}[5m]))
            / sum without (code) (rate(instar_service_requests_total[5m])) > 0.05
          and sum without (code) (increase(instar_service_requests_total{code="5xx"}[5m])) >= 10
          unless instar_service_deploying == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.service }} on {{ $labels.instance }} answers over 5% of its requests with 5xx."
      - alert: InstarDeployRolledBack
        expr: sum without (result) (increase(instar_service_deploys_total{result="rolled_back"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A deploy on {{ $labels.instance }} rolled back; `instar releases` has the cause."
      - alert: InstarReleaseTakenBack
        expr: instar_service_taken_back == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} on {{ $labels.instance }} went bad after a deploy, and was taken back."

  # A long queue is no fault, so no rule looks at its length or at how long jobs wait.
  - name: instar-queue
    rules:
      - alert: InstarQueueStalled
        expr: instar_queue_waiting > 0 and instar_queue_started == 0 unless instar_drained == 1
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "Jobs wait on {{ $labels.instance }} though none runs; `instar ps` has the reason."
      - alert: InstarJobsTooBig
        expr: instar_queue_too_big == 1 unless instar_drained == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Queued jobs need more than {{ $labels.instance }} can ever give them; `instar ps` has the reason."
