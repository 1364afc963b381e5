//! Config entries as people keep them, taken as resources: Consul's own files, an agent's `config_entries`, and
//! consul-k8s's custom resources.

mod kubernetes;

use pillion_consul_config::fields::Fields;
use pillion_consul_config::respell;
use pillion_schemas::kinds::entry::{kind_of, name_of};
use pillion_schemas::kinds::ingress::Ingress;
use pillion_schemas::kinds::{Tenancy, field, is_reserved_meta_key};
use pillion_schemas::{Invalid, Kind, Segment};
use serde_json::{Value, json};

use crate::export::resource_for;

/// A service's registration has a `Kind` too.
const SERVICE_KINDS: [&str; 2] = ["connect-proxy", "mesh-gateway"];

#[derive(Default, clap::Args)]
#[command(next_help_heading = "For Consul's own entry files")]
pub struct EntryArgs {
    /// Their scope: the primary datacenter [default: dc1]
    #[arg(long, env = "PILLION_DATACENTER", value_name = "NAME")]
    datacenter: Option<Segment>,
    /// Take over entries that exist
    #[arg(long, env = "PILLION_ADOPT", value_parser = pillion_sys::boolean)]
    adopt: bool,
    /// Write the service-defaults that the listeners of ingress gateways need
    #[arg(long, env = "PILLION_MANAGE_PROTOCOLS", value_parser = pillion_sys::boolean)]
    manage_protocols: bool,
}

/// An entry, and the path at which its fields stand in its item.
type Placed<T> = (String, Result<T, Invalid>);

impl EntryArgs {
    /// Returns `None` if the item holds none of Consul's entries.
    pub fn wrap(&self, item: &Value, labels: &[(String, String)]) -> Option<Vec<Placed<Value>>> {
        let resource = |(path, entry): Placed<Fields>| (path, entry.and_then(|entry| self.resource(entry, labels)));
        Some(entries_in(item.as_object()?)?.into_iter().map(resource).collect())
    }

    fn resource(&self, fields: Fields, labels: &[(String, String)]) -> Result<Value, Invalid> {
        let kind = kind_of(&fields);
        Invalid::unless(!kind.is_empty(), || "the entry needs a `Kind`, as text".into())?;
        kind.parse::<Segment>().map_err(|e| e.within("Kind"))?;
        let name = name_of(&fields).ok_or_else(|| Invalid::new("the entry needs a `Name`, as text"))?;
        let mut entry = respell(&kind, fields);
        entry.insert("Kind".into(), kind.as_str().into());
        // A file that was saved from `consul config read` still has pillion's marks.
        if let Some(meta) = entry.get_mut("Meta").and_then(Value::as_object_mut) {
            meta.retain(|key, _| !is_reserved_meta_key(key));
        }
        let (kind, name) = resource_for(&kind, &name, &Tenancy::of(&entry));
        let scope = self.datacenter.as_ref().map_or("dc1", Segment::as_str);
        let mut resource =
            json!({"kind": kind, "scope": scope, "name": name, "spec": {"entry": entry, "adopt": self.adopt}});
        if kind == Ingress::NAME {
            resource["spec"]["manage_protocols"] = self.manage_protocols.into();
        }
        labels.iter().for_each(|(key, value)| resource["labels"][key] = json!(value));
        Ok(resource)
    }
}

fn entries_in(item: &Fields) -> Option<Vec<Placed<Fields>>> {
    if field(item, "apiversion").is_some() {
        return kubernetes::entries_in(item);
    }
    if let Some(block) = field(item, "configentries") {
        return Some(bootstrap_entries(block));
    }
    let is_resource = ["spec", "scope", "deleted"].iter().any(|name| item.contains_key(*name));
    // Every kind of Consul's but `mesh` has a hyphen, and none of ours has.
    let kind = kind_of(item);
    let is_entry = (kind.contains('-') || kind == "mesh") && !SERVICE_KINDS.contains(&kind.as_str());
    (is_entry && !is_resource).then(|| vec![(String::new(), Ok(item.clone()))])
}

/// In an agent's configuration, each of the two levels may be one block, several, or a list.
fn bootstrap_entries(block: &Value) -> Vec<Placed<Fields>> {
    fn flattened(value: &Value) -> Vec<&Value> {
        value.as_array().map_or_else(|| vec![value], |items| items.iter().flat_map(flattened).collect())
    }
    let mut entries = Vec::new();
    for block in flattened(block).into_iter().filter(|block| !block.is_null()) {
        let is_only_bootstrap = |fields: &&Fields| fields.keys().all(|key| key.eq_ignore_ascii_case("bootstrap"));
        let Some(fields) = block.as_object().filter(is_only_bootstrap) else {
            return vec![("config_entries".into(), Err(Invalid::new("it can hold only `bootstrap`")))];
        };
        entries.extend(fields.values().flat_map(flattened).filter(|entry| !entry.is_null()));
    }
    let placed = |(at, entry): (usize, &Value)| {
        let fields = entry.as_object().cloned().ok_or_else(|| Invalid::new("expected an entry"));
        (format!("config_entries.bootstrap[{at}]"), fields)
    };
    entries.into_iter().enumerate().map(placed).collect()
}
