# promtool test rules deploy/prometheus/alerts.test.yaml
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'pillion_fleet_unready_seconds{kind="proxy", scope="pi4", reason="TokenDenied"}', values: 0+60x40}
      - {series: 'pillion_fleet_warnings{kind="proxy", scope="pi4", reason="TokenExpiring"}', values: 1x40}
      - {series: 'pillion_fleet_warnings{kind="ingress", scope="dc1", reason="Contested"}', values: 1x40}
      - {series: pillion_fleet_read_timestamp_seconds, values: 0+60x20 1200x20}
      - {series: 'up{job="pillion", instance="pi4:9460"}', values: 1x5 0x35}
      - {series: 'pillion_csi_unexplained{plugin="disk", what="mount"}', values: 1x40}
      - {series: 'pillion_nomad_images{state="failed"}', values: 0x5 1x35}
    alert_rule_test:
      - {eval_time: 9m, alertname: PillionResourcesStuck}
      - eval_time: 12m
        alertname: PillionResourcesStuck
        exp_alerts:
          - exp_labels: {severity: page, kind: proxy, scope: pi4, reason: TokenDenied}
            exp_annotations:
              summary: "A proxy in pi4 has not been ready for ten minutes: TokenDenied"
              action: pillion get --stuck 10m proxy pi4
      - {eval_time: 20m, alertname: PillionMonitorBlind}
      - eval_time: 35m
        alertname: PillionMonitorBlind
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: No monitor can read the fleet, so nothing that is stuck would be noticed
              action: See the monitor's /readyz, and whether NATS has a quorum
      - eval_time: 1m
        alertname: PillionCredentialExpiring
        exp_alerts:
          - exp_labels: {severity: ticket, kind: proxy, scope: pi4, reason: TokenExpiring}
            exp_annotations: {summary: A proxy in pi4 warns of TokenExpiring, action: pillion get proxy pi4}
      - {eval_time: 12m, alertname: PillionProcessDown}
      - eval_time: 20m
        alertname: PillionProcessDown
        exp_alerts:
          - exp_labels: {severity: ticket, job: pillion, instance: "pi4:9460"}
            exp_annotations: {summary: "pi4:9460 has not answered for ten minutes", action: pillion services}
      - eval_time: 31m
        alertname: PillionVolumeUnexplained
        exp_alerts:
          - exp_labels: {severity: ticket, plugin: disk, what: mount}
            exp_annotations:
              summary: The plugin disk has a mount that no claim explains
              action: pillion get volume disk
      - {eval_time: 15m, alertname: PillionNomadImageFailed}
      - eval_time: 25m
        alertname: PillionNomadImageFailed
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations:
              summary: A Nomad node has no Envoy image that is known to run
              action: See pillion-nomad's log, or run pillion audit
  - interval: 5m
    input_series:
      - {series: 'pillion_audit_last_run_timestamp_seconds{instance="before"}', values: 0x40}
      - {series: 'pillion_audit_findings{instance="before", check="volumes"}', values: 1x40}
      - {series: 'pillion_audit_last_run_timestamp_seconds{instance="now"}', values: 1+300x9 2701x40}
      - {series: 'pillion_audit_findings{instance="now", check="volumes"}', values: 0x40}
      - {series: 'pillion_audit_findings{instance="now", check="jobs"}', values: 2x40}
      - {series: 'pillion_audit_unchecked{instance="now", check="jobs"}', values: 1x40}
    alert_rule_test:
      - {eval_time: 15m, alertname: PillionAuditFinding}
      - eval_time: 25m
        alertname: PillionAuditFinding
        exp_alerts:
          - exp_labels: {severity: ticket, check: jobs}
            exp_annotations: {summary: "The audit's check jobs keeps finding something", action: pillion audit --fix --dry-run}
      - {eval_time: 55m, alertname: PillionAuditUnchecked}
      - eval_time: 65m
        alertname: PillionAuditUnchecked
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations:
              summary: The audit has not been able to check everything for an hour
              action: See the log of the job pillion-audit's last run
      - {eval_time: 160m, alertname: PillionAuditNotRunning}
      - eval_time: 170m
        alertname: PillionAuditNotRunning
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations: {summary: The audit has not ended for two hours, action: nomad job status pillion-audit}
