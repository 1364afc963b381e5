//! `serve monitor`: what `get --stuck` sees, as metrics. A service that has stopped cannot report that itself.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use pillion_bus::NatsArgs;
use pillion_runtime::ServiceArgs;
use pillion_schemas::{State, Status, Timestamp};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::gauge::ConstGauge;

use crate::fleet::Fleet;
use crate::stuck::{self, Trouble};

#[derive(clap::Args)]
#[command(after_help = "Example:
  pillion serve monitor --http 127.0.0.1:9100")]
pub(crate) struct Args {
    #[command(flatten)]
    service: ServiceArgs,
}

/// By kind, scope and reason.
type Series = BTreeMap<[String; 3], u64>;

#[derive(Debug, Default)]
struct Figures {
    unready: Series,
    longest: Series,
    warnings: Series,
    /// In seconds since 1970.
    taken_at: u64,
}

#[derive(Clone, Debug, Default)]
struct Latest(Arc<Mutex<Figures>>);

/// `undated` remembers when each stopped service was first missed.
fn figures(fleet: &Fleet, troubles: Vec<Trouble>, undated: &mut HashMap<String, Timestamp>, now: Timestamp) -> Figures {
    let series = |status: &Status, reason: String| [status.kind.clone(), status.scope.clone(), reason];
    let mut figures = Figures { taken_at: now.after(UNIX_EPOCH.into()).as_secs(), ..Figures::default() };
    let earlier = std::mem::take(undated);
    for Trouble { status, is_undated } in troubles {
        let since =
            earlier.get(&status.key()).filter(|_| is_undated).map_or(status.since, |first| status.since.min(*first));
        undated.extend(is_undated.then(|| (status.key(), since)));
        let series = series(&status, status.reason.as_ref().map_or("none".into(), ToString::to_string));
        *figures.unready.entry(series.clone()).or_default() += 1;
        let longest = figures.longest.entry(series).or_default();
        *longest = now.after(since).as_secs().max(*longest);
    }
    for status in fleet.entries().filter_map(|entry| entry.status()).filter(|status| status.state == State::Ready) {
        for warning in &status.warnings {
            *figures.warnings.entry(series(status, warning.reason.to_string())).or_default() += 1;
        }
    }
    figures
}

impl Collector for Latest {
    fn encode(&self, mut out: DescriptorEncoder<'_>) -> fmt::Result {
        let figures = self.0.lock();
        for (name, help, series) in [
            ("fleet_unready", "Resources that are not ready, or whose service has stopped", &figures.unready),
            ("fleet_unready_seconds", "The longest that one of them has been so", &figures.longest),
            ("fleet_warnings", "Warnings in statuses", &figures.warnings),
        ] {
            let mut family = out.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for ([kind, scope, reason], value) in series {
                let labels = [("kind", kind.as_str()), ("scope", scope), ("reason", reason)];
                ConstGauge::new(*value).encode(family.encode_family(&labels)?)?;
            }
        }
        let help = "When the fleet was last read whole";
        ConstGauge::new(figures.taken_at).encode(out.encode_descriptor(
            "fleet_read_timestamp_seconds",
            help,
            None,
            MetricType::Gauge,
        )?)
    }
}

pub(crate) fn run(nats: &NatsArgs, args: &Args) -> ExitCode {
    pillion_runtime::run(pillion_runtime::MONITOR, None, nats, &args.service, async |host| {
        let (latest, mut undated) = (Latest::default(), HashMap::new());
        host.export(latest.clone());
        loop {
            host.bus.session().await;
            let survey = stuck::survey(&host.bus, ">").await;
            let problem = survey.as_ref().err().map(|error| format!("cannot read the fleet: {error}"));
            let pause = if problem.is_some() { host.resync.min(Duration::from_secs(2)) } else { host.resync };
            if let Ok((fleet, troubles)) = survey {
                *latest.0.lock() = figures(&fleet, troubles, &mut undated, SystemTime::now().into());
            }
            host.report_health(problem);
            tokio::time::sleep(pause).await;
        }
    })
}
