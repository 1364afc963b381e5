//! Answering `pillion diff` from the writer's own planners, and `pillion migrate` from Consul.

use std::collections::HashMap;
use std::convert::Infallible;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use pillion_bus::Bus;
use pillion_consul::ConfigEntry;
use pillion_consul_config::Freshness;
use pillion_runtime::{Goal, Want};
use pillion_schemas::{Change, Fault, Key, Reason};

use super::Writer;
use super::read::Source;
use super::texts::Sources;
use crate::declaration::{Declaration, decode};
use crate::identity::Identity;
use crate::migrate;
use crate::order::Wish;
use crate::plan::Surroundings;
use crate::plan::rehearse::rehearse;
use crate::preview::{Preview, Request, Sent, address};

const MOST_AT_ONCE: usize = 16;

/// The goal that a message would set, and the spec that it would replace.
type Replacement = (Goal<Declaration>, Option<Declaration>);

impl Writer {
    pub(super) async fn serve_calls(&self, bus: &Bus) -> Infallible {
        let Ok(mut calls) = bus.listen(&address(self.cache.primary.as_str())).await else {
            return std::future::pending().await;
        };
        let mut answers = FuturesUnordered::new();
        loop {
            tokio::select! {
                biased;
                call = calls.next(), if answers.len() < MOST_AT_ONCE => answers.push(async move {
                    match call.request() {
                        Ok(Request::Preview { message, beside }) => {
                            let failed = |fault| Preview { writes: Vec::new(), obstacle: Some(fault) };
                            call.reply(&self.preview(&message, &beside).await.unwrap_or_else(failed)).await;
                        }
                        Ok(Request::Migration { ingress }) => {
                            call.reply(&migrate::plan(&self.cache.consul, &self.cache.primary, &ingress).await).await;
                        }
                        Err(_) => {}
                    }
                }),
                Some(()) = answers.next() => {}
            }
        }
    }

    /// An orphan has no goal.
    fn goal_of(&self, sent: &Sent) -> Result<Option<Replacement>, Fault> {
        let implied = self.cache.implied_tenancy();
        let (key, change) =
            decode(sent, &implied).map_err(|invalid| Fault::stalled(Reason::InvalidMessage, invalid.to_string()))?;
        let (last, held) = self.records.of(&key).live(&key, &implied)?.map(|live| (live.spec, live.held)).unzip();
        let held = held.unwrap_or_default();
        let (stale, want) = match change {
            Change::Apply(wanted) => (&held - &Identity::all(&key, &wanted), Want::Present(wanted)),
            Change::Delete => (held, Want::Gone(last.clone())),
            Change::Orphan => return Ok(None),
        };
        Ok(Some((Goal { key, want, stale }, last)))
    }

    async fn preview(&self, message: &Sent, beside: &[Sent]) -> Result<Preview, Fault> {
        let Some((goal, _)) = self.goal_of(message)? else { return Ok(Preview::default()) };
        let mut seen = self.read(goal, Source::Consul).await?;
        self.read_surroundings(&mut seen, Freshness::Followed).await?;

        let mut wishes = vec![(seen.goal.key.clone(), seen.wishes())];
        let mut imagined =
            HashMap::<Key, _>::from_iter(seen.goal.wanted().map(|own| (seen.goal.key.clone(), own.clone())));
        for (goal, last) in beside.iter().filter_map(|sent| self.goal_of(sent).ok()?) {
            let mut theirs = goal.wanted().map(|wanted| wanted.wishes(&seen.implied)).unwrap_or_default();
            let old =
                last.map(|last| seen.implied.id(&last.address())).filter(|old| theirs.iter().all(|(id, _)| id != old));
            theirs.extend(old.map(|old| (old, Wish::Deletion)));
            wishes.push((goal.key.clone(), theirs));
            imagined.extend(goal.wanted().cloned().map(|wanted| (goal.key, wanted)));
        }
        // An entry that its resource gives up in the same apply is handed over, and is no conflict.
        let is_given_up = |entry: &ConfigEntry| {
            let (holder, deletion) = (self.marked_key(entry), (seen.id_of(entry), Wish::Deletion));
            wishes.iter().any(|(key, theirs)| holder.as_ref() == Some(key) && theirs.contains(&deletion))
        };
        if seen.current.as_ref().is_some_and(is_given_up)
            && let Want::Present(wanted) = &mut seen.goal.want
        {
            (wanted.adopt, seen.is_declared_twice) = (true, false);
        }
        let preview = self.graph.lock().imagine(wishes, |graph| {
            seen.surroundings = Surroundings::of(graph, &seen);
            let mut sources = Sources::new(self, graph, seen.marks.message.stream);
            sources.imagined = imagined;
            rehearse(graph, &seen, &sources)
        });
        if let Some(wanted) = seen.goal.wanted().filter(|_| !preview.writes.is_empty()) {
            self.without_secrets(self.cache.check(&seen.marked(wanted)).await, Some(&wanted.entry)).await?;
        }
        Ok(preview)
    }
}
