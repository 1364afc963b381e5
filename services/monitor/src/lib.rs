//! `pillion-monitor` gives Prometheus what `pillion get --stuck` sees, because a service that has stopped cannot
//! report that itself. Start at [`run`]; `pillion-client` decides what is stuck. `ui` shows the same on a page.
#![doc(hidden)]

mod ui;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use pillion_bus::{Error, Grants, NatsArgs, inbox};
use pillion_client::{Client, Notice, Stuck};
use pillion_runtime::{MONITOR, ServiceArgs};
use pillion_schemas::{State, Status, Timestamp};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::gauge::ConstGauge;

const RETRY: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pillion-monitor --http 127.0.0.1:9100
  pillion-monitor --ui 127.0.0.1:8080")]
pub struct Args {
    #[command(flatten)]
    ui: ui::UiArgs,
    #[command(flatten)]
    service: ServiceArgs,
}

pub fn run(nats: &NatsArgs, args: &Args) -> ExitCode {
    pillion_runtime::run(MONITOR, None, nats, &args.service, async |runtime| {
        let client = Client::new(runtime.bus.clone(), |notice| {
            if let Notice::Text(text) = notice {
                tracing::warn!("{text}");
            }
        });
        ui::start(&args.ui, client.clone()).await?;
        let latest = LatestGauges::default();
        runtime.export(latest.clone());
        let mut first_missed = HashMap::new();
        loop {
            runtime.bus.session().await;
            let read = read_gauges(&client, &mut first_missed).await.map(|gauges| *latest.0.lock() = gauges);
            let pause = if read.is_ok() { runtime.resync } else { runtime.resync.min(RETRY) };
            runtime.report_health(read.err().map(|error| format!("cannot read the fleet: {error}")));
            tokio::time::sleep(pause).await;
        }
    })
}

pub fn permissions(grants: &mut Grants) {
    pillion_client::grant_survey(grants, &inbox(MONITOR, None));
}

/// A gauge has one value for each kind, scope and reason.
type Series = BTreeMap<[String; 3], u64>;

#[derive(Debug, Default)]
struct Gauges {
    unready: Series,
    longest: Series,
    warnings: Series,
    read_at_unix_seconds: u64,
}

#[derive(Clone, Debug, Default)]
struct LatestGauges(Arc<Mutex<Gauges>>);

/// Nothing records when a service stopped, so `first_missed` remembers when the monitor first saw that, by resource.
async fn read_gauges(client: &Client, first_missed: &mut HashMap<String, Timestamp>) -> Result<Gauges, Error> {
    let fleet = client.list([">"]).await?;
    let stuck = client.stuck(&fleet).await?;
    let now = Timestamp::from(SystemTime::now());
    let labels = |status: &Status, reason: String| [status.kind.clone(), status.scope.clone(), reason];
    let mut gauges = Gauges { read_at_unix_seconds: now.after(UNIX_EPOCH.into()).as_secs(), ..Gauges::default() };
    let missed_before = std::mem::take(first_missed);
    for Stuck { status, is_undated } in stuck {
        let mut since = status.since;
        if is_undated {
            since = missed_before.get(&status.key()).map_or(since, |first| since.min(*first));
            first_missed.insert(status.key(), since);
        }
        let labels = labels(&status, status.reason.as_ref().map_or("none".into(), ToString::to_string));
        *gauges.unready.entry(labels.clone()).or_default() += 1;
        let longest = gauges.longest.entry(labels).or_default();
        *longest = now.after(since).as_secs().max(*longest);
    }
    for status in fleet.statuses().filter(|status| status.state == State::Ready) {
        for warning in &status.warnings {
            *gauges.warnings.entry(labels(status, warning.reason.to_string())).or_default() += 1;
        }
    }
    Ok(gauges)
}

impl Collector for LatestGauges {
    fn encode(&self, mut out: DescriptorEncoder<'_>) -> fmt::Result {
        let gauges = self.0.lock();
        for (name, help, series) in [
            ("fleet_unready", "Resources that are not ready, or whose service has stopped", &gauges.unready),
            ("fleet_unready_seconds", "The longest that one of them has been so", &gauges.longest),
            ("fleet_warnings", "Warnings in statuses", &gauges.warnings),
        ] {
            let mut family = out.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for ([kind, scope, reason], value) in series {
                let labels = [("kind", kind.as_str()), ("scope", scope), ("reason", reason)];
                ConstGauge::new(*value).encode(family.encode_family(&labels)?)?;
            }
        }
        let help = "When the fleet was last read whole";
        let encoder = out.encode_descriptor("fleet_read_timestamp_seconds", help, None, MetricType::Gauge)?;
        ConstGauge::new(gauges.read_at_unix_seconds).encode(encoder)
    }
}
