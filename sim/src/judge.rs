//! Once the faults have stopped, the world must come to match the last messages, and then stay so.

use std::time::Duration;

use pillion_bus::Stream;
use pillion_schemas::{Reason, State, Status};
use tokio::time::{Instant, sleep};

use crate::publisher::{Publisher, ROLLOUT, Sent};
use crate::site::{NODES, RESYNC, Site};
use crate::world::Version;

/// This outlasts a pause, a lease, a backoff and a resync.
const PATIENCE: Duration = Duration::from_secs(180);
/// This outlasts a write that is late, and a pause.
const AFTERSHOCKS: Duration = Duration::from_secs(45);

pub(crate) async fn judge(site: &Site, publisher: &mut Publisher) {
    sleep(AFTERSHOCKS).await;
    // The manual asks for what NATS has lost to be sent again. A message that NATS has must take effect by itself.
    let messages = site.server.contents(Stream::Desired);
    for (key, sent) in publisher.sent.clone() {
        let is_it = |stored: &pillion_bus::Stored| {
            stored.key == key
                && stored.revision == sent.generation
                && stored.body.as_deref() == Some(sent.body.as_bytes())
        };
        if !messages.iter().any(is_it) {
            publisher.send(&key, sent.version).await;
        }
    }

    let began = Instant::now();
    let problem = || publisher.sent.iter().find_map(|(key, sent)| check(site, key, sent).err());
    while problem().is_some() && began.elapsed() < PATIENCE {
        sleep(Duration::from_secs(1)).await;
    }
    site.trace.require(problem().is_none(), || problem().unwrap_or_default());

    let writes = || {
        let last = |stream| site.server.contents(stream).iter().map(|stored| stored.revision).max();
        (site.world.lock().writes, [Stream::Desired, Stream::Status, Stream::State].map(last))
    };
    sleep(RESYNC).await;
    let before = writes();
    sleep(RESYNC * 3 / 2).await;
    site.trace.require(problem().is_none(), || format!("it did not stay: {}", problem().unwrap_or_default()));
    site.trace.require(writes() == before, || "something is written though all has converged".into());
    site.world.lock().has_lost_data = false;
}

fn status_of(site: &Site, key: &str) -> Option<Status> {
    let stored = site.server.contents(Stream::Status).into_iter().find(|stored| stored.key == key)?;
    serde_json::from_slice(&stored.body?).ok()
}

fn version_of(site: &Site, key: &str) -> Option<Version> {
    site.world.lock().objects.get(&key.parse().ok()?).map(|object| object.version)
}

fn check(site: &Site, key: &str, sent: &Sent) -> Result<(), String> {
    let status = status_of(site, key).filter(|status| status.answers(sent.generation, sent.body.as_bytes()));
    let status = status.ok_or_else(|| format!("the last message of {key} has no status"))?;
    let on_nodes = || NODES.map(|node| version_of(site, &format!("image.{node}.rolled")));
    let has = |reason: Reason| status.reason == Some(reason.into());
    let is_right = match sent.version {
        None => status.state == State::Deleted && version_of(site, key).is_none(),
        Some(version) if key != ROLLOUT => status.state == State::Ready && version_of(site, key) == Some(version),
        Some(version) if !version.is_bad => status.state == State::Ready && on_nodes() == [Some(version); NODES.len()],
        // A first version has no way back, and nor has one whose record NATS has lost.
        Some(_) if has(Reason::RolloutHalted) => true,
        Some(_) => {
            let is_back = |version: &Option<Version>| *version == on_nodes()[0] && version.is_some_and(|it| !it.is_bad);
            has(Reason::RolloutReverted) && on_nodes().iter().all(is_back)
        }
    };
    let reason = status.reason.as_ref().map(ToString::to_string).unwrap_or_default();
    if is_right { Ok(()) } else { Err(format!("{key} is {} {reason} for {:?}", status.state, sent.version)) }
}
