//! One reading of the agent's lists, which all the proxies share when the service starts.
//!
//! The agent goes through all that it holds for each list, so a list for each proxy would make a restart cost the square
//! of their number. An inventory may be some seconds old, so it can only show that a proxy is as it was left. A proxy
//! for which it shows anything else reads the lists itself, with its own token.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use pillion_consul::Consul;
use pillion_schemas::Fault;
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::proxy::{Check, Registration};
use tokio::time::Instant;

use super::Tokens;
use crate::ports::sees_every_service;
use crate::registration::desired::RESOURCE_MARK;

const MAX_AGE: Duration = Duration::from_secs(10);

/// All the services and checks that the agent had in one namespace and partition.
#[derive(Default)]
pub(super) struct Inventory {
    ids_by_port: HashMap<i64, Vec<String>>,
    ids_by_resource: HashMap<String, Vec<String>>,
    checks_by_service: HashMap<String, Vec<Check>>,
}

impl Inventory {
    async fn read(consul: &Consul) -> Result<Self, Fault> {
        let (services, checks) = futures::try_join!(consul.visible_services(), consul.visible_checks())?;
        let mut all = Self::default();
        for service in services {
            if let Some(resource) = service.meta(RESOURCE_MARK) {
                all.ids_by_resource.entry(resource.into()).or_default().push(service.id.clone());
            }
            all.ids_by_port.entry(service.port).or_default().push(service.id);
        }
        for check in checks {
            all.checks_by_service.entry(check.service_id.clone()).or_default().push(check);
        }
        Ok(all)
    }

    /// Lists the ids of the services that have the resource's mark.
    pub(super) fn marked(&self, resource: &str) -> &[String] {
        self.ids_by_resource.get(resource).map_or(&[], Vec::as_slice)
    }

    /// Returns the services on `ports`, unless one of them is not among the `known`.
    pub(super) fn services_on(&self, ports: &BTreeSet<i64>, known: &[&Registration]) -> Option<Vec<Registration>> {
        let mut all = Vec::new();
        for port in ports {
            for id in self.ids_by_port.get(port).into_iter().flatten() {
                all.push((*known.iter().find(|one| one.id == *id && one.port == *port)?).clone());
            }
        }
        Some(all)
    }

    /// Returns the checks of these services with their kinds and times, unless they have other checks by now.
    pub(super) fn checks_of<'a>(&self, services: impl Iterator<Item = &'a Registration>) -> Option<Vec<Check>> {
        let mut all = Vec::new();
        for service in services {
            let listed = self.checks_by_service.get(&service.id).map_or(&[][..], Vec::as_slice);
            if !listed.iter().map(|check| &check.id).eq(service.checks.iter().map(|check| &check.id)) {
                return None;
            }
            all.extend_from_slice(listed);
        }
        Some(all)
    }
}

/// A reading that failed is kept too, so that the proxies do not each wait for it in turn.
struct Reading {
    ended: Instant,
    inventory: Option<Arc<Inventory>>,
}

#[derive(Default)]
pub(crate) struct Inventories {
    readings: tokio::sync::Mutex<BTreeMap<Tenancy, Reading>>,
    /// This process has looked at these resources, so it may have changed them since an inventory was read.
    looked_at: parking_lot::Mutex<HashSet<String>>,
}

impl Inventories {
    /// Returns an inventory for the first look at `resource`, if one can be had: it takes a token that sees every service.
    pub(super) async fn get(&self, resource: &str, consul: &Consul, tokens: &Tokens) -> Option<Arc<Inventory>> {
        if self.looked_at.lock().contains(resource) {
            return None;
        }
        let mut readings = self.readings.lock().await;
        readings.retain(|_, reading| reading.ended.elapsed() < MAX_AGE);
        if let Some(reading) = readings.get(consul.tenancy()) {
            return reading.inventory.clone();
        }
        for reader in tokens.own_if_other(consul).await.iter().chain([consul]) {
            if sees_every_service(reader).await {
                let inventory = Inventory::read(reader).await.ok().map(Arc::new);
                let reading = Reading { ended: Instant::now(), inventory: inventory.clone() };
                readings.insert(consul.tenancy().clone(), reading);
                return inventory;
            }
        }
        None
    }

    pub(super) fn note_looked_at(&self, resource: &str) {
        self.looked_at.lock().insert(resource.into());
    }

    pub(super) fn forget(&self, resource: &str) {
        self.looked_at.lock().remove(resource);
    }
}
