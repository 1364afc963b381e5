//! One round's observation. It changes nothing in Consul or in the store: it only reads, keeps the caches in memory
//! current, and says what the resource is to be woken by.

use pillion_consul_config::Address;
use pillion_consul_config::defaults::{GLOBAL, PROXY_DEFAULTS, SERVICE_DEFAULTS};
use pillion_runtime::{Goal, Waker};
use pillion_schemas::Fault;
use pillion_schemas::kinds::fold_name;
use pillion_schemas::kinds::ingress::{ENTRY_KIND, IngressSpec};
use tokio::time::Instant;

use super::read::Source;
use super::{Writer, topic};
use crate::gateway;
use crate::history::Refusals;
use crate::identity::Identity;
use crate::plan::{Pacing, Seen, is_converged, protocols};

impl Writer {
    pub(super) async fn observe(&self, goal: &Goal<IngressSpec>, waker: &Waker) -> Result<Seen, Fault> {
        let (key, spec, began) = (&goal.key, goal.wanted(), Instant::now());
        let generation = self.resources.newest(key)?.map_or(0, |(generation, _)| generation);
        let refusals = self.with_history(key, |history| {
            history.expire(generation, self.cache.index(ENTRY_KIND), began);
            history.refusals.clone()
        });
        self.tell_peers(key, spec, None);
        let mut source = Source::Consul;
        if let Some(spec) = spec {
            self.watch(goal, spec, waker);
            let address = gateway::address(key, spec, &self.cache.implied_tenancy());
            if self.cache.get(ENTRY_KIND, &address).flatten().is_some() {
                source = Source::Cache;
            }
        }

        // The cache may show that nothing is to be done, but every step and every fault rests on a fresh read.
        let mut seen = self.read(goal, source, &refusals).await?;
        let mut is_done = is_converged(goal, &seen);
        if !is_done && source == Source::Cache {
            seen = self.read(goal, Source::Consul, &refusals).await?;
            is_done = is_converged(goal, &seen);
        }
        let scan = self.scan.get().await?;

        // Nothing is awaited from here on, so no other pass can use up the rate limit before the first step.
        let now = Instant::now();
        seen.pacing = self.with_history(key, |history| Pacing {
            is_flapping: history.flaps.is_flapping(now),
            delays_repair: history.flaps.delays_repair(now),
            is_at_limit: !self.limit.delay(now).is_zero(),
            is_reserved: history.reserved_until.is_some_and(|until| began < until),
        });
        let pending = spec.map(|spec| protocols::pending(spec, &seen)).unwrap_or_default();
        let is_prepared = spec.is_some_and(|spec| protocols::is_prepared(spec, &seen, &pending));
        let prepared_for = pending.iter().filter(|_| is_prepared).map(|change| change.id.clone());
        self.tell_peers(key, spec, Some(prepared_for.collect()));
        for gateway in seen.nearby.gateways.iter().filter(|gateway| protocols::blocks(gateway, &pending)) {
            self.waiters.add(&topic(ENTRY_KIND, &gateway.name), waker);
        }
        if is_done {
            scan.unrecorded.lock().remove(&key.name);
            self.evict(goal, waker);
        }
        Ok(seen)
    }

    /// Has the resource woken by a change to any entry that its plan rests on. This comes before they are read.
    fn watch(&self, goal: &Goal<IngressSpec>, spec: &IngressSpec, waker: &Waker) {
        self.waiters.add(&topic(ENTRY_KIND, spec.entry_name(&goal.key)), waker);
        self.waiters.add(&topic(PROXY_DEFAULTS, GLOBAL), waker);
        for (_, route) in spec.entry.routes() {
            self.waiters.add(&topic(SERVICE_DEFAULTS, route.name.as_str()), waker);
        }
    }

    /// Frees the memory that a converged resource has no more use for.
    fn evict(&self, goal: &Goal<IngressSpec>, waker: &Waker) {
        let (key, spec) = (&goal.key, goal.wanted());
        let evict = |kind, address: &Address, is_name_in_use: bool| {
            self.cache.evict(kind, address);
            // After a move to another namespace, the resource still has to be woken under the same name.
            if !is_name_in_use {
                self.waiters.remove(&topic(kind, &address.name), waker);
            }
        };
        for identity in &goal.stale {
            match Identity::parse(identity) {
                Identity::Gateway(old) => {
                    evict(ENTRY_KIND, &old, spec.is_some_and(|spec| fold_name(spec.entry_name(key)) == old.name));
                }
                Identity::Defaults(old) => {
                    let mut routes = spec.into_iter().flat_map(|spec| spec.entry.routes());
                    evict(SERVICE_DEFAULTS, &old, routes.any(|(_, route)| fold_name(route.name.as_str()) == old.name));
                }
            }
        }
        // Consul itself refuses defaults that would break a gateway, so they matter only to one that writes them.
        if !spec.is_some_and(|spec| spec.manage_protocols) {
            for service in gateway::services(goal.last_spec(), &self.cache.implied_tenancy()).values() {
                evict(SERVICE_DEFAULTS, &service.address, false);
            }
            self.waiters.remove(&topic(PROXY_DEFAULTS, GLOBAL), waker);
        }
        let is_empty = self.with_history(key, |history| {
            let needed_defaults = std::mem::take(&mut history.refusals.needed_defaults);
            history.refusals = Refusals { needed_defaults, ..Refusals::default() };
            history.is_empty()
        });
        if is_empty || spec.is_none() {
            self.histories.lock().remove(&key.name);
        }
    }
}
