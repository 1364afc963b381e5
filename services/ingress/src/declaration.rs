//! What a resource of either kind asks of Consul. From here on, an `ingress` and an `entry` are the same thing.

use pillion_consul::ConfigEntry;
use pillion_consul_config::defaults::SERVICE_DEFAULTS;
use pillion_consul_config::fields::{Fields, set_tenancy};
use pillion_consul_config::marks::mark_secrets;
use pillion_consul_config::{Address, EntryId, ImpliedTenancy, respell};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::entry::{Entry, EntryKind, EntryResult, EntrySpec, kind_of, name_of};
use pillion_schemas::kinds::ingress::{ENTRY_KIND, Ingress, IngressResult, IngressSpec, Protocol};
use pillion_schemas::{Change, Desired, Invalid, Key, Kind};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::order::{Facts, Wish};
use crate::plan::conditions;
use crate::preview::Sent;

#[derive(Clone, Debug)]
pub(crate) struct Declaration {
    /// The entry is in Consul's spelling, and has no marks but that of its secrets.
    pub(crate) entry: ConfigEntry,
    pub(crate) adopt: bool,
    /// The resource sets the protocols of these services.
    pub(crate) managed: Vec<ManagedService>,
}

#[derive(Clone, Debug)]
pub(crate) struct ManagedService {
    /// The address of its service-defaults.
    pub(crate) address: Address,
    pub(crate) protocol: Protocol,
}

impl Declaration {
    pub(crate) fn address(&self) -> Address {
        Address::of(&self.entry)
    }

    pub(crate) fn wishes(&self, implied: &ImpliedTenancy) -> Vec<(EntryId, Wish)> {
        let id = implied.id(&self.address());
        let facts = Facts::of(&id, &self.entry);
        let protocols =
            self.managed.iter().map(|service| (implied.id(&service.address), Wish::Protocol(service.protocol)));
        protocols.chain([(id, Wish::Entry(facts.into()))]).collect()
    }
}

/// A kind of resource that declares an entry.
pub(crate) trait Declaring: Kind<Result: DeserializeOwned> {
    /// Other entries may rest on one of this kind, and so block its deletion.
    const MAY_BE_NEEDED: bool;

    fn declaration(key: &Key, spec: &Self::Spec, implied: &ImpliedTenancy) -> Declaration;
    fn result(stored: &ConfigEntry) -> Self::Result;
    fn modify_index(result: Self::Result) -> u64;
}

impl Declaring for Ingress {
    const MAY_BE_NEEDED: bool = false;

    fn declaration(key: &Key, spec: &IngressSpec, implied: &ImpliedTenancy) -> Declaration {
        let own = Tenancy::of(&spec.entry.rest);
        let routes = spec.entry.routes().filter(|_| spec.manage_protocols);
        let mut managed = Vec::from_iter(routes.map(|(listener, route)| {
            // A service is in its gateway's namespace unless it names another.
            let address = implied.address(SERVICE_DEFAULTS, Tenancy::of(&route.rest).or(&own), route.name.as_str());
            ManagedService { address, protocol: listener.protocol }
        }));
        managed.sort_by_cached_key(|service| implied.id(&service.address));
        managed.dedup_by_key(|service| implied.id(&service.address));
        let fields = json!(spec.entry).as_object().cloned().unwrap_or_default();
        let entry = config_entry(implied.address(ENTRY_KIND, own, spec.entry_name(key)), fields);
        Declaration { entry, adopt: spec.adopt, managed }
    }

    fn result(stored: &ConfigEntry) -> IngressResult {
        IngressResult { modify_index: stored.modify_index }
    }

    fn modify_index(result: IngressResult) -> u64 {
        result.modify_index
    }
}

impl Declaring for Entry {
    const MAY_BE_NEEDED: bool = true;

    fn declaration(_: &Key, spec: &EntrySpec, implied: &ImpliedTenancy) -> Declaration {
        let fields = Fields::from(spec.entry.clone());
        let address = implied.address(&kind_of(&fields), Tenancy::of(&fields), &name_of(&fields).unwrap_or_default());
        let mut entry = config_entry(address, fields);
        mark_secrets(&mut entry, &spec.secrets);
        Declaration { entry, adopt: spec.adopt, managed: Vec::new() }
    }

    fn result(stored: &ConfigEntry) -> EntryResult {
        EntryResult { modify_index: stored.modify_index, conditions: conditions::of(stored) }
    }

    fn modify_index(result: EntryResult) -> u64 {
        result.modify_index
    }
}

/// Reads a message for either kind.
pub(crate) fn decode(sent: &Sent, implied: &ImpliedTenancy) -> Result<(Key, Change<Declaration>), Invalid> {
    fn of_kind<K: Declaring>(
        key: Key,
        body: &str,
        implied: &ImpliedTenancy,
    ) -> Result<(Key, Change<Declaration>), Invalid> {
        let change = match Desired::decode::<K>(&key, body.as_bytes())?.change {
            Change::Apply(spec) => Change::Apply(K::declaration(&key, &spec, implied)),
            Change::Delete => Change::Delete,
            Change::Orphan => Change::Orphan,
        };
        Ok((key, change))
    }
    let key: Key = sent.key.parse()?;
    let decode = if key.kind.as_str() == Ingress::NAME { of_kind::<Ingress> } else { of_kind::<Entry> };
    decode(key, &sent.body, implied)
}

fn config_entry(Address { kind, tenancy, name }: Address, fields: Fields) -> ConfigEntry {
    let mut fields = respell(&kind, fields);
    fields.retain(|key, _| key != "Kind" && key != "Name");
    let text = |(key, value): (&String, &Value)| (key.clone(), value.as_str().unwrap_or_default().to_owned());
    let meta = fields.remove("Meta").and_then(|meta| Some(meta.as_object()?.iter().map(text).collect()));
    // Before 1.11, Consul ignores a partition in the query. In the entry, it is refused.
    set_tenancy(&mut fields, &tenancy);
    ConfigEntry { kind, name, meta, tenancy, fields, ..ConfigEntry::default() }
}

/// Lists the kinds that a resource can declare.
pub(crate) fn writable_kinds() -> impl Iterator<Item = &'static str> {
    EntryKind::KNOWN.iter().filter(|kind| **kind != EntryKind::BoundApiGateway).map(|kind| kind.name())
}
