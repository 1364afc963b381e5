//! The blocking queries that keep the cache current: one for each kind and scope that has been asked about.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use pillion_consul::{Listing, PackedEntry, is_enterprise_only, is_unknown_kind};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::{Fault, Severity};
use pillion_sys::Watched;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::Cache;
use crate::address::{Address, list_scope};

/// The least time between two queries for one kind. A write to any entry may end every query, each with a whole list.
const PAUSE: Duration = Duration::from_millis(200);
/// A long list gets a longer pause, or the cost of writing many entries would grow with the square of their number.
const PAUSE_FOR_EACH_ENTRY: Duration = Duration::from_micros(300);
/// More changes than this in one list show that many entries are being written. The next list then comes later still.
const BULK_CHANGES: usize = 20;
const BULK_PAUSE_FACTOR: u32 = 2;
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
    outcome: Watched<Option<(Instant, Result<(), Fault>)>>,
}

impl Query {
    /// Asks for a new list if the last will not do. All who wait at one time share it.
    fn outcome_for(&self, freshness: Freshness, asked: Instant) -> Option<Result<(), Fault>> {
        match &*self.outcome.get() {
            Some((_, Ok(()))) if freshness == Freshness::Followed => Some(Ok(())),
            Some((began, listed)) if *began >= asked => Some(listed.clone()),
            _ => {
                self.wanted.notify_one();
                None
            }
        }
    }

    async fn until_ended(&self, freshness: Freshness, asked: Instant) -> Result<(), Fault> {
        loop {
            let changed = self.outcome.changed();
            if let Some(outcome) = self.outcome_for(freshness, asked) {
                return outcome;
            }
            changed.await;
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
                biased;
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
        let (kind, scope, query) = (list.0.as_str(), &list.1, &*query);
        let mut follower =
            Follower { cache: self, kind, scope, query, notify, index: 0, failures: 0, changed: Vec::new() };
        loop {
            // A query blocks only right after an answer. If indexes began again in a pause, it would wait for one far ahead.
            let mut answer = follower.list_now().await;
            while answer.may_block {
                answer = follower.wait_for_a_change().await;
            }
            sleep_until(answer.began + answer.least_pause).await;
            let _ = timeout_at(answer.began + answer.pause, query.wanted.notified()).await;
        }
    }
}

struct Follower<'a, N> {
    cache: &'a Cache,
    kind: &'a str,
    scope: &'a Tenancy,
    query: &'a Query,
    notify: &'a N,
    index: u64,
    failures: u32,
    /// This also keeps the slots that were read or written before a failure, whose changes no list would show.
    changed: Vec<Box<str>>,
}

/// How to go on after a query.
struct Answer {
    began: Instant,
    may_block: bool,
    /// The pause can be cut short for someone who waits, but not below `least_pause`.
    pause: Duration,
    least_pause: Duration,
}

fn nothing(index: u64) -> Listing<PackedEntry> {
    Listing { entries: Vec::new(), index, is_filtered: false }
}

impl<N: Fn(CacheEvent)> Follower<'_, N> {
    async fn list_now(&mut self) -> Answer {
        let began = Instant::now();
        self.take(self.cache.list_packed(self.kind, self.scope, 0).await, began)
    }

    /// Whoever wants a new list meanwhile gets one beside the blocking query. Dropping that would not end it in Consul,
    /// where it would go on counting against the limit on connections.
    async fn wait_for_a_change(&mut self) -> Answer {
        let (began, after) = (Instant::now(), self.index);
        let mut blocking = pin!(self.cache.list_packed(self.kind, self.scope, after));
        let listed = loop {
            tokio::select! {
                biased;
                listed = &mut blocking => break listed,
                () = self.query.wanted.notified() => {
                    let answer = self.list_now().await;
                    sleep_until(answer.began + answer.least_pause).await;
                }
            }
        };
        if listed.as_ref().is_ok_and(|listing| self.index != after && listing.index < self.index) {
            return Answer { began, may_block: false, pause: PAUSE, least_pause: Duration::ZERO };
        }
        let answer = self.take(listed, began);
        Answer { may_block: answer.may_block && began.elapsed() >= PAUSE, ..answer }
    }

    fn take(&mut self, listed: Result<Listing<PackedEntry>, Fault>, began: Instant) -> Answer {
        let mut answer = Answer { began, may_block: false, pause: PAUSE, least_pause: Duration::ZERO };
        let outcome = match listed {
            Ok(listing) => {
                answer.least_pause = PAUSE_FOR_EACH_ENTRY * listing.entries.len() as u32;
                let changes = self.take_list(listing);
                answer.may_block = changes == 0;
                if changes > BULK_CHANGES {
                    answer.pause = PAUSE.max(answer.least_pause * BULK_PAUSE_FACTOR);
                }
                Ok(())
            }
            Err(fault) if is_unknown_kind(&fault) || is_enterprise_only(&fault) => {
                answer.pause = UNSUPPORTED_PAUSE;
                self.take_list(nothing(self.index));
                Ok(())
            }
            Err(fault) => {
                self.take_failure(&fault);
                answer.pause = PAUSE * self.failures.min(10);
                Err(fault)
            }
        };
        self.query.outcome.set(Some((began, outcome)));
        answer
    }

    /// Returns how many entries have changed.
    fn take_list(&mut self, listing: Listing<PackedEntry>) -> usize {
        // After a restore, or a dev agent's restart, indexes begin again.
        let is_invalidated = listing.index < self.index || self.failures > 1;
        (self.index, self.failures) = (listing.index.max(1), 0);
        self.cache.with_table(self.kind, self.scope, |table| {
            if is_invalidated {
                self.changed.extend(table.distrust());
            }
            self.changed.extend(table.replace_list(self.scope, listing));
        });
        if is_invalidated {
            (self.notify)(CacheEvent::Invalidated);
        }
        let changes = self.changed.len();
        self.report_changes();
        changes
    }

    fn take_failure(&mut self, fault: &Fault) {
        tracing::debug!(%fault, "the query for {} has failed", self.kind);
        self.failures = self.failures.saturating_add(1);
        // Entries that can no longer be listed must not be planned with for ever.
        let is_lasting = fault.severity != Severity::Passing;
        self.cache.with_table(self.kind, self.scope, |table| {
            if is_lasting {
                self.changed.extend(table.replace_list(self.scope, nothing(0)));
            }
            self.changed.extend(table.distrust());
        });
        if is_lasting {
            self.report_changes();
        }
        // One failure may be a dropped connection. The next query does not block, so it tells at once.
        if self.failures == 2 {
            (self.notify)(CacheEvent::Invalidated);
        }
    }

    fn report_changes(&mut self) {
        // They come in a hash map's order, which the simulation could not repeat.
        self.changed.sort_unstable();
        for slot in std::mem::take(&mut self.changed) {
            let mut address = Address::parse(self.kind, &slot);
            address.tenancy.partition.clone_from(&self.scope.partition);
            (self.notify)(CacheEvent::Changed(&address));
        }
    }
}
