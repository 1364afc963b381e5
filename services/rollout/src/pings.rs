//! Finding the nodes that are silent. A dead node leaves its last status behind, so only a ping can tell.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use pillion_client::{Client, Liveness};
use pillion_runtime::Resources;
use pillion_schemas::kinds::node::{AGENT, Node};
use pillion_schemas::kinds::rollout::Rollout;
use pillion_schemas::{Key, Kind, Segment};
use tokio::time::{Instant, sleep};

use crate::cache::{Cache, NODES};

/// A service is silent once it has missed every ping for this long, so a restart does not count.
const SILENCE: Duration = Duration::from_secs(10);

pub(crate) fn agent_of(node: &Segment) -> Option<Key> {
    Key::new(Node::NAME, node.as_str(), AGENT).ok()
}

/// The answers to the latest pings, each with the time at which it was sent.
#[derive(Default)]
pub(crate) struct Pings {
    answers: VecDeque<(Instant, Liveness)>,
    is_long_enough: bool,
    /// Until some node's agent has answered, silence more likely means that the nodes lack the permission to.
    has_heard_an_agent: bool,
}

impl Pings {
    pub(crate) fn clear(&mut self) {
        self.answers.clear();
        self.is_long_enough = false;
    }

    fn add<'a>(&mut self, sent_at: Instant, answers: Liveness, nodes: impl Iterator<Item = &'a Segment>) {
        self.has_heard_an_agent |= nodes.filter_map(agent_of).any(|agent| answers.has_heard(&agent));
        self.answers.push_back((sent_at, answers));
        let is_old = |(sent_at, _): &(Instant, Liveness)| sent_at.elapsed() >= SILENCE;
        while self.answers.get(1).is_some_and(is_old) {
            self.answers.pop_front();
        }
        self.is_long_enough = self.answers.len() > 1 && self.answers.front().is_some_and(is_old);
    }

    pub(crate) fn can_tell(&self) -> bool {
        self.is_long_enough && self.has_heard_an_agent
    }

    /// Says whether the resource's service has missed them all. A node that was `heard_at` a later time may be new.
    pub(crate) fn have_missed(&self, resource: &Key, heard_at: Instant) -> bool {
        self.answers.iter().all(|(sent_at, answers)| heard_at < *sent_at && !answers.has_heard(resource))
    }
}

fn note(cache: &Cache, sent_at: Instant, answers: Liveness) {
    let known = &mut *cache.known.lock();
    known.pings.add(sent_at, answers, known.nodes.keys());
}

pub(crate) async fn forever(
    client: Client,
    cache: Arc<Cache>,
    rollouts: Arc<Resources<Rollout>>,
    resync: Duration,
) -> Infallible {
    confirm_snapshot(&client, &cache).await;
    loop {
        let sent_at = Instant::now();
        if rollouts.keys().is_empty() {
            cache.known.lock().pings.clear();
        } else if let Ok(answers) = client.liveness().await {
            note(&cache, sent_at, answers);
            cache.rollouts.wake(NODES);
        }
        sleep(resync.min(SILENCE / 2)).await;
    }
}

/// NATS may have come back older or empty, so a status in a snapshot counts only once its service has vouched for it.
async fn confirm_snapshot(client: &Client, cache: &Cache) {
    let mut children = std::mem::take(&mut cache.known.lock().former);
    children.0.extend(cache.known.lock().all_children().map(|child| (child.stored.key.clone(), child.stored.clone())));
    let began = Instant::now();
    while began.elapsed() < SILENCE {
        let sent_at = Instant::now();
        let Ok(answers) = client.liveness_of(&children).await else { break };
        if !children.stuck(&answers).iter().any(|stuck| stuck.is_undated) {
            break;
        }
        note(cache, sent_at, answers);
    }
    cache.known.lock().confirmed_at = Some(Instant::now());
    cache.changed.notify_waiters();
}
