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
