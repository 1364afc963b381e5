//! Once the faults have stopped, the world must come to match the last messages, and then stay so.

use std::time::Duration;

use pillion_bus::{Stored, Stream};
use pillion_schemas::Status;
use tokio::time::{Instant, sleep};

use crate::publisher::{Message, Messages, Publisher};
use crate::site::{RESYNC, Site};

/// This outlasts a pause, a lease, a backoff and a resync.
const PATIENCE: Duration = Duration::from_secs(180);
/// This outlasts a write that is late, and a lease.
const AFTERSHOCKS: Duration = Duration::from_secs(20);

/// If the order of messages is lost, the manual allows a new one to stall with `Rewound` until it is sent again.
pub(crate) async fn judge(site: &Site, publisher: &mut Publisher, is_order_lost: bool) {
    let (trace, ledger) = (&site.stage.trace, &site.stage.ledger);
    sleep(AFTERSHOCKS).await;
    // The manual asks for what NATS has lost to be sent again. A message that NATS has must take effect by itself.
    let stored = site.server.contents(Stream::Desired);
    for (key, message) in publisher.last.clone() {
        if !stored.iter().any(|stored| stored.key == key && is_same(stored, &message)) {
            publisher.send(key, message).await;
        }
    }

    let stream = site.stage.bus.incarnation(Stream::Desired).await.map_or(0, |stream| stream.id);
    let began = Instant::now();
    let mut may_resend = true;
    while check(site, &publisher.last).is_err() && began.elapsed() < PATIENCE {
        sleep(Duration::from_secs(1)).await;
        if began.elapsed() > RESYNC {
            site.scenario.tidy_up(&publisher.last, stream);
        }
        if began.elapsed() > 2 * RESYNC && std::mem::take(&mut may_resend) {
            resend_where_asked(site, publisher, is_order_lost).await;
        }
    }
    let problem = || check(site, &publisher.last).err();
    trace.require(problem().is_none(), || problem().unwrap_or_default());

    let writes = || {
        let last = |stream| site.server.contents(stream).iter().map(|stored| stored.revision).max();
        (ledger.lock().changes, site.scenario.writes(), [Stream::Desired, Stream::Status, Stream::State].map(last))
    };
    sleep(RESYNC).await;
    let before = writes();
    sleep(RESYNC * 3 / 2).await;
    trace.require(problem().is_none(), || format!("it did not stay: {}", problem().unwrap_or_default()));
    trace.require(writes() == before, || format!("it went on writing, from {before:?} to {:?}", writes()));
    ledger.lock().remember_again();
}

fn is_same(stored: &Stored, message: &Message) -> bool {
    Some(stored.revision) == message.generation && stored.body.as_deref() == Some(message.body().as_bytes())
}

fn status_in(statuses: &[Stored], key: &str) -> Option<Status> {
    serde_json::from_slice(statuses.iter().find(|stored| stored.key == key)?.body.as_ref()?).ok()
}

async fn resend_where_asked(site: &Site, publisher: &mut Publisher, is_order_lost: bool) {
    let statuses = site.server.contents(Stream::Status);
    let asks = |status: Status| (is_order_lost && status.is_rewound()) || site.scenario.may_ask_again(&status);
    for (key, message) in publisher.last.clone() {
        if status_in(&statuses, &key).is_some_and(asks) {
            publisher.send(key, message).await;
        }
    }
}

fn check(site: &Site, last: &Messages) -> Result<(), String> {
    let statuses = site.server.contents(Stream::Status);
    for (key, message) in last {
        let status = status_in(&statuses, key);
        let status = status.filter(|status| status.answers(message.generation.unwrap_or(0), message.body().as_bytes()));
        let status = status.ok_or_else(|| format!("the last message of {key} has no status"))?;
        if !site.scenario.is_met(key, &status, last) {
            return Err(format!(
                "{key} is {} for {}: {}",
                status.state,
                message.serial,
                status.fault().unwrap_or_default()
            ));
        }
    }
    Ok(())
}
