//! `pillion migrate ingress`: the API gateway and the routes that do what an ingress gateway does.

mod translate;

use std::collections::BTreeSet;

use pillion_bus::Bus;
use pillion_consul::{ConfigEntry, Consul};
use pillion_consul_config::defaults::SERVICE_DEFAULTS;
use pillion_consul_config::{EntryId, marks};
use pillion_schemas::kinds::entry::EntryKind;
use pillion_schemas::kinds::fold_name;
use pillion_schemas::kinds::ingress::ENTRY_KIND;
use pillion_schemas::{Fault, Segment};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::order::Facts;
use crate::preview::{Request, TIMEOUT, address};

/// This is public only for `fuzz/`.
pub use translate::translate;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Migration {
    pub resources: Vec<Value>,
    /// Each of these is something that the ingress gateway does and the resources do not.
    pub gaps: Vec<String>,
}

/// Asks the writer that serves `scope` to [`plan`].
pub async fn ask(bus: &Bus, scope: &str, name: &str) -> Result<Result<Option<Migration>, Fault>, pillion_bus::Error> {
    bus.call(&address(scope), &Request::Migration { ingress: name.into() }, TIMEOUT).await
}

/// Reads the gateway of the resource `name`, or else the one that is called so. Returns `None` if there is neither.
pub async fn plan(consul: &Consul, primary: &Segment, name: &str) -> Result<Option<Migration>, Fault> {
    let gateways = consul.config_entries(primary.as_str(), ENTRY_KIND).await?.entries;
    let by_mark = gateways.iter().find(|gateway| marks::resource(gateway) == Some(name));
    let Some(gateway) = by_mark.or_else(|| gateways.iter().find(|one| fold_name(&one.name) == fold_name(name))) else {
        return Ok(None);
    };
    let mut behind: Vec<ConfigEntry> = Vec::new();
    for service in links(gateway).into_iter().filter(|id| !id.is_wildcard()) {
        let address = service.address();
        for kind in [SERVICE_DEFAULTS, EntryKind::Router.name(), EntryKind::Resolver.name()] {
            behind.extend(consul.within(&address.tenancy).config_entry(primary.as_str(), kind, &address.name).await?.0);
        }
    }
    Ok(Some(translate(primary, gateway, behind)))
}

/// Lists the entries that `entry` refers to. This is public only for `fuzz/`.
pub fn links(entry: &ConfigEntry) -> BTreeSet<EntryId> {
    Facts::of(&EntryId::of(entry), entry).links().into_iter().cloned().collect()
}
