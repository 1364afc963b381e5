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
