//! Consul's own files for ingress-gateway entries, taken as resources.

use pillion_consul_config::fields::respell;
use pillion_schemas::kinds::ingress::{ENTRY_KIND, Ingress};
use pillion_schemas::kinds::{Tenancy, field, is_reserved_meta_key};
use pillion_schemas::text::quote;
use pillion_schemas::{Invalid, Kind, Segment};
use serde_json::{Value, json};

#[derive(Default, clap::Args)]
#[command(next_help_heading = "For Consul's own entry files")]
pub struct EntryArgs {
    /// Their scope: the primary datacenter [default: dc1]
    #[arg(long, env = "PILLION_DATACENTER", value_name = "NAME")]
    datacenter: Option<Segment>,
    /// Take over entries that exist
    #[arg(long, env = "PILLION_ADOPT", value_parser = pillion_sys::boolean)]
    adopt: bool,
    /// Write the service-defaults that their listeners need
    #[arg(long, env = "PILLION_MANAGE_PROTOCOLS", value_parser = pillion_sys::boolean)]
    manage_protocols: bool,
}

impl EntryArgs {
    /// Returns `None` if the item is not one of Consul's entries.
    pub fn wrap(&self, item: &Value, labels: &[(String, String)]) -> Option<Result<Value, Invalid>> {
        let fields = item
            .as_object()
            .filter(|fields| !["spec", "scope", "deleted"].iter().any(|name| fields.contains_key(*name)))?;
        // Every kind of Consul's but `mesh` has a hyphen, and none of ours has.
        let kind = field(fields, "kind")?.as_str().filter(|kind| kind.contains('-') || *kind == "mesh")?;
        if kind != ENTRY_KIND {
            let problem = format!(
                "of Consul's entries, pillion takes only `{ENTRY_KIND}`; write {} with `consul config write`",
                quote(kind)
            );
            return Some(Err(Invalid::new(problem).within("Kind")));
        }
        let Some(name) = field(fields, "name").and_then(Value::as_str).filter(|name| !name.is_empty()) else {
            return Some(Err(Invalid::new("the entry needs a `Name`, as text")));
        };
        let mut entry = item.clone();
        respell(&mut entry, &["Kind", "Name", "Meta", "Port", "Protocol"], &["Listeners", "Services", "Hosts"]);
        // A file that was saved from `consul config read` still has pillion's marks.
        if let Some(meta) = entry.get_mut("Meta").and_then(Value::as_object_mut) {
            meta.retain(|key, _| !is_reserved_meta_key(key));
        }
        let mut resource = json!({
            "kind": Ingress::NAME,
            "scope": self.datacenter.as_ref().map_or("dc1", Segment::as_str),
            "name": crate::export::resource_name(name, &Tenancy::of(fields)),
            "spec": {"entry": entry, "adopt": self.adopt, "manage_protocols": self.manage_protocols},
        });
        labels.iter().for_each(|(key, value)| resource["labels"][key] = json!(value));
        Some(Ok(resource))
    }
}
