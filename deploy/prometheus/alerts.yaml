# Scrape /metrics on every service, in a job called `pillion`. The rules on the fleet need `pillion-monitor`.
groups:
  - name: pillion
    rules:
      - alert: PillionResourcesStuck
        expr: max by (kind, scope, reason) (pillion_fleet_unready_seconds) > 600
        labels: {severity: page}
        annotations:
          summary: "A {{ $labels.kind }} in {{ $labels.scope }} has not been ready for ten minutes: {{ $labels.reason }}"
          action: "pillion get --stuck 10m {{ $labels.kind }} {{ $labels.scope }}"

      - alert: PillionMonitorBlind
        expr: absent(time() - pillion_fleet_read_timestamp_seconds < 300)
        for: 5m
        labels: {severity: page}
        annotations:
          summary: No monitor can read the fleet, so nothing that is stuck would be noticed
          action: See the monitor's /readyz, and whether NATS has a quorum

      - alert: PillionCredentialExpiring
        expr: max by (kind, scope, reason) (pillion_fleet_warnings{reason=~"TokenExpiring|CertificateExpiring"}) > 0
        labels: {severity: ticket}
        annotations:
          summary: "A {{ $labels.kind }} in {{ $labels.scope }} warns of {{ $labels.reason }}"
          action: "pillion get {{ $labels.kind }} {{ $labels.scope }}"

      - alert: PillionProcessDown
        expr: up{job="pillion"} == 0
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} has not answered for ten minutes"
          action: pillion services

      - alert: PillionVolumeUnexplained
        expr: max by (plugin, what) (pillion_csi_unexplained) > 0
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "The plugin {{ $labels.plugin }} has a {{ $labels.what }} that no claim explains"
          action: "pillion get volume {{ $labels.plugin }}"

      - alert: PillionNomadImageFailed
        expr: max(pillion_nomad_images{state="failed"}) > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: A Nomad node has no Envoy image that is known to run
          action: See pillion-nomad's log, or run pillion audit

      # The audit leaves its file on each client that it has run on, so only the newest counts.
      - alert: PillionAuditFinding
        expr: max by (check) (pillion_audit_findings and on (instance) topk(1, pillion_audit_last_run_timestamp_seconds)) > 0
        for: 20m
        labels: {severity: ticket}
        annotations:
          summary: "The audit's check {{ $labels.check }} keeps finding something"
          action: pillion audit --fix --dry-run

      - alert: PillionAuditUnchecked
        expr: max(pillion_audit_unchecked and on (instance) topk(1, pillion_audit_last_run_timestamp_seconds)) > 0
        for: 1h
        labels: {severity: ticket}
        annotations:
          summary: The audit has not been able to check everything for an hour
          action: See the log of the job pillion-audit's last run

      - alert: PillionAuditNotRunning
        expr: time() - max(pillion_audit_last_run_timestamp_seconds) > 7200
        labels: {severity: ticket}
        annotations:
          summary: The audit has not ended for two hours
          action: nomad job status pillion-audit
