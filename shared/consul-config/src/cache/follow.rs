//! The blocking queries that keep the cache current: one for each kind and scope that has been asked about.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use pillion_consul::{Listing, PackedEntry, is_enterprise_only, is_unknown_kind};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::{Fault, Severity};
use tokio::sync::{Notify, watch};

use super::Cache;
use crate::address::{Address, list_scope};

/// The least time between two queries for one kind. A write to any entry may end every query, each with a whole list.
const PAUSE: Duration = Duration::from_millis(200);
/// A long list gets a longer pause, or the cost of writing many entries would grow with the square of their number.
const PAUSE_FOR_EACH_ENTRY: Duration = Duration::from_micros(300);
/// A kind or a scope that Consul does not have is asked for this rarely.
const UNSUPPORTED_PAUSE: Duration = Duration::from_secs(60);

pub enum CacheEvent<'a> {
    /// The entry may have changed. Its name is in lower case.
    Changed(&'a Address),
    /// Nothing that the cache has answered so far can be trusted.
    Invalidated,
}

/// How new a list has to be.
#[derive(Clone, Copy, PartialEq)]
pub enum Freshness {
    /// Any list will do, while its query works.
    Followed,
    /// The list must have been asked for after this call began.
    Current,
}

#[derive(Default)]
pub struct Coverage {
    /// Whether there may be entries that the lists lack.
    pub is_partial: bool,
    /// Why Consul gave no list of some kind.
    pub refusal: Option<Fault>,
}

#[derive(Default)]
pub(super) struct Query {
    /// Someone waits for a new list.
    wanted: Notify,
    /// When the last query that has ended began, and its fault.
    outcome: watch::Sender<Option<(Instant, Result<(), Fault>)>>,
}

impl Query {
    /// Asks for a new list if the last will not do. All who wait at one time share it.
    fn outcome_for(&self, freshness: Freshness, asked: Instant) -> Option<Result<(), Fault>> {
        match &*self.outcome.borrow() {
            Some((_, Ok(()))) if freshness == Freshness::Followed => Some(Ok(())),
            Some((began, listed)) if *began >= asked => Some(listed.clone()),
            _ => {
                self.wanted.notify_one();
                None
            }
        }
    }

    async fn until_ended(&self, freshness: Freshness, asked: Instant) -> Result<(), Fault> {
        let mut outcomes = self.outcome.subscribe();
        loop {
            if let Some(outcome) = self.outcome_for(freshness, asked) {
                return outcome;
            }
            let _ = outcomes.changed().await;
        }
    }
}

impl Cache {
    /// Has the kind followed from now on, in the scope that covers `tenancy`.
    pub(super) fn query(&self, kind: &str, tenancy: &Tenancy) -> Arc<Query> {
        let added = || {
            self.query_added.notify_one();
            Arc::default()
        };
        self.queries.lock().entry((kind.into(), list_scope(tenancy))).or_insert_with(added).clone()
    }

    /// Waits until the cache has lists of these kinds, or Consul has refused them.
    pub async fn until_listed(
        &self,
        kinds: &[&str],
        tenancy: &Tenancy,
        freshness: Freshness,
    ) -> Result<Coverage, Fault> {
        let queries = Vec::from_iter(kinds.iter().map(|kind| (self.query(kind, tenancy), *kind)));
        let (asked, mut coverage) = (Instant::now(), Coverage::default());
        // All lists are asked for before the first is awaited.
        queries.iter().for_each(|(query, _)| drop(query.outcome_for(freshness, asked)));
        for (query, kind) in queries {
            match query.until_ended(freshness, asked).await {
                Ok(()) => coverage.is_partial |= self.with_table(kind, tenancy, |table| table.is_filtered),
                Err(fault) if fault.severity == Severity::Passing => return Err(fault),
                Err(fault) => coverage = Coverage { is_partial: true, refusal: Some(fault) },
            }
        }
        Ok(coverage)
    }

    /// Runs the queries, for `kinds` at once and for any other from when it is first read.
    pub async fn follow(&self, kinds: &[&str], notify: impl Fn(CacheEvent)) -> Infallible {
        kinds.iter().for_each(|kind| drop(self.query(kind, self.consul.tenancy())));
        let (mut started, mut running) = (BTreeSet::new(), FuturesUnordered::new());
        loop {
            for (list, query) in self.queries.lock().iter().filter(|(list, _)| started.insert((*list).clone())) {
                running.push(self.follow_list(list.clone(), query.clone(), &notify));
            }
            tokio::select! {
                Some(never) = running.next() => return never,
                () = self.query_added.notified() => {}
            }
        }
    }

    async fn follow_list(
        &self,
        list: (String, Tenancy),
        query: Arc<Query>,
        notify: &impl Fn(CacheEvent),
    ) -> Infallible {
        let (kind, scope) = (list.0.as_str(), &list.1);
        let (mut index, mut failures) = (0, 0_u32);
        // This also keeps the slots that were read or written before a failure, whose changes no list would show.
        let mut changed = Vec::new();
        // A query blocks only right after an answer. If indexes began again in a pause, it would wait for one far ahead.
        let mut may_block = false;
        let nothing = |index| Listing::<PackedEntry> { entries: Vec::new(), index, is_filtered: false };
        loop {
            let (began, blocks) = (Instant::now(), std::mem::take(&mut may_block));
            let listed = tokio::select! {
                listed = self.list_packed(kind, scope, if blocks { index } else { 0 }) => listed,
                () = query.wanted.notified(), if blocks => continue,
            };
            let is_unsupported =
                listed.as_ref().is_err_and(|fault| is_unknown_kind(fault) || is_enterprise_only(fault));
            let mut least_pause = Duration::ZERO;
            let outcome = match if is_unsupported { Ok(nothing(index)) } else { listed } {
                Ok(listing) => {
                    // After a restore, or a dev agent's restart, indexes begin again.
                    let is_invalidated = listing.index < index || failures > 1;
                    if is_invalidated {
                        changed.extend(self.with_table(kind, scope, |table| table.distrust().collect::<Vec<_>>()));
                    }
                    least_pause = PAUSE_FOR_EACH_ENTRY * listing.entries.len() as u32;
                    may_block =
                        !is_unsupported && listing.index.max(1) == index && (!blocks || began.elapsed() >= PAUSE);
                    (index, failures) = (listing.index.max(1), 0);
                    changed.extend(self.with_table(kind, scope, |table| table.replace_list(scope, listing)));
                    if is_invalidated {
                        notify(CacheEvent::Invalidated);
                    }
                    Ok(())
                }
                Err(fault) => {
                    tracing::debug!(%fault, "the query for {kind} has failed");
                    failures = failures.saturating_add(1);
                    changed.extend(self.with_table(kind, scope, |table| {
                        // Entries that can no longer be listed must not be planned with for ever.
                        let is_lasting = fault.severity != Severity::Passing;
                        let mut slots = if is_lasting { table.replace_list(scope, nothing(0)) } else { Vec::new() };
                        slots.extend(table.distrust());
                        slots
                    }));
                    // One failure may be a dropped connection. The next query does not block, so it tells at once.
                    if failures == 2 {
                        notify(CacheEvent::Invalidated);
                    }
                    Err(fault)
                }
            };
            if outcome.as_ref().err().is_none_or(|fault| fault.severity != Severity::Passing) {
                for slot in std::mem::take(&mut changed) {
                    let mut address = Address::parse(kind, &slot);
                    address.tenancy.partition.clone_from(&scope.partition);
                    notify(CacheEvent::Changed(&address));
                }
            }
            query.outcome.send_replace(Some((began, outcome)));
            if !may_block {
                let pause = if is_unsupported { UNSUPPORTED_PAUSE } else { PAUSE * failures.clamp(1, 10) };
                tokio::time::sleep(least_pause.saturating_sub(began.elapsed())).await;
                let _ = tokio::time::timeout(pause.saturating_sub(began.elapsed()), query.wanted.notified()).await;
            }
        }
    }
}
