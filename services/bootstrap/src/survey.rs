//! What only the agent's lists show: each check's kind and times, and who else is on a proxy's port.
//!
//! The agent goes through all that it holds for each such list, so a proxy that is at rest has them read in its turn.

use std::collections::BTreeSet;

use futures::future::OptionFuture;
use pillion_consul::Consul;
use pillion_runtime::Waker;
use pillion_schemas::kinds::proxy::Registration;
use pillion_schemas::{Fault, Key};
use secrecy::ExposeSecret;

use crate::bound::Bound;
use crate::plan::{Seen, is_ours, is_registered, port_of};
use crate::ports::{Place, sees_every_service};
use crate::runner::Runner;
use crate::wanted::Wanted;

impl Runner {
    /// `consul` has the proxy's token. `bootstrapped` is the identity of the proxy that gets the bootstrap,
    /// and `bound` its listeners.
    pub(crate) async fn survey(
        &self,
        key: &Key,
        waker: &Waker,
        consul: &Consul,
        (bootstrapped, bound): (Option<&str>, &Bound),
        seen: &mut Seen,
    ) -> Result<(), Fault> {
        let is_current = is_registered(key, seen);
        let is_due = !is_current || self.patrol.is_due_a_survey(key);
        if is_current && is_due {
            read_checks(consul, seen).await?;
        }
        let proxies = seen.wanted.iter().flat_map(Wanted::parts).filter_map(|(identity, expected)| {
            Some((Place::of_proxy(expected, port_of(&identity, expected, seen))?, (identity, expected)))
        });
        let (places, proxies): (Vec<_>, Vec<_>) = proxies.unzip();
        let own = self.other_token(consul).await;
        // A proxy that another program registers makes no claim here, but it must be alone just the same.
        let proxy = bootstrapped.and_then(|identity| seen.registered.get_key_value(identity));
        let foreign = proxy.filter(|(identity, _)| proxies.iter().all(|(known, _)| known != *identity));
        let foreign =
            foreign.and_then(|(identity, proxy)| Some((identity, proxy, Place::of_proxy(proxy, proxy.port)?)));
        let ports = places.iter().chain(foreign.iter().map(|(.., place)| place)).map(|place| place.port);
        let ports = BTreeSet::from_iter(ports.chain(bound.ports()));
        let listed = if is_due && !ports.is_empty() { list(consul, own.as_ref(), ports).await? } else { Vec::new() };

        let ours = seen.registered.values().filter(|found| is_ours(key, found));
        let claimed =
            self.claims.claim(key, waker, &places, ours.filter_map(|one| Place::of_proxy(one, one.port)).collect());
        for ((place, (identity, expected)), mut neighbours) in places.into_iter().zip(proxies).zip(claimed) {
            neighbours
                .extend(place.neighbours(expected, &listed).into_iter().filter(|other| !self.claims.knows(other)));
            if expected.port == 0 && !seen.registered.contains_key(&identity) {
                let by_own = async { OptionFuture::from(own.as_ref().map(sees_every_service)).await == Some(true) };
                seen.may_miss_neighbours = !(sees_every_service(consul).await || by_own.await);
            }
            seen.places.insert(identity, (place, neighbours));
        }
        if let Some((identity, proxy, place)) = foreign {
            let neighbours = place.neighbours(proxy, &listed);
            seen.places.insert(identity.clone(), (place, neighbours));
        }
        if let Some((_, proxy)) = proxy.filter(|_| is_current) {
            let occupied = self.claims.occupy(key, proxy.service(), &bound.unregistered);
            seen.listeners = Some(occupied.and_then(|()| bound.check(proxy, &listed)));
        }
        Ok(())
    }

    /// A client with the service's own token, if that is not the one that `consul` has.
    async fn other_token(&self, consul: &Consul) -> Option<Consul> {
        let (own, theirs) = (self.consul.token().await.ok()??, consul.token().await.ok()?);
        theirs.is_none_or(|theirs| theirs.expose_secret() != own.expose_secret()).then(|| consul.with_token(Some(own)))
    }
}

async fn read_checks(consul: &Consul, seen: &mut Seen) -> Result<(), Fault> {
    for wanted in seen.wanted.iter().filter(|wanted| wanted.parts().any(|(_, expected)| !expected.checks.is_empty())) {
        let ids = Vec::from_iter(wanted.parts().map(|(_, expected)| expected.id.as_str()));
        let all = consul.within(&wanted.tenancy).checks_of(ids).await?;
        for (identity, _) in wanted.parts() {
            if let Some(found) = seen.registered.get_mut(&identity) {
                found.checks = all.iter().filter(|check| check.service_id == found.id).cloned().collect();
            }
        }
    }
    Ok(())
}

async fn list(consul: &Consul, own: Option<&Consul>, ports: BTreeSet<i64>) -> Result<Vec<Registration>, Fault> {
    let mut listed = consul.services_on(ports.clone()).await?;
    // The service's own token only adds to what the proxy's shows, so its failure is no fault of the proxy's.
    if let Some(own) = own {
        let more = own.services_on(ports).await.unwrap_or_default();
        listed.retain(|known| !more.iter().any(|other| other.is_same_as(known)));
        listed.extend(more);
    }
    Ok(listed)
}
