//! From the entries that Consul has to the resources that would keep them so.

use std::collections::BTreeSet;

use pillion_consul::{ConfigEntry, Consul, is_unknown_kind};
use pillion_consul_config::secrets;
use pillion_consul_config::{essentials, marks, qualified, without_default};
use pillion_schemas::kinds::entry::Entry;
use pillion_schemas::kinds::ingress::{ENTRY_KIND, Ingress};
use pillion_schemas::kinds::{Tenancy, is_reserved_meta_key};
use pillion_schemas::{Fault, Kind, Name, Segment};
use serde_json::{Map, Value, json};

use crate::declaration::writable_kinds;

/// Gives the kind and the name of the resource for an entry. The name is `NAME` for an ingress gateway and `KIND.NAME`
/// for any other, or the nearest one that a resource can have.
pub fn resource_for(kind: &str, entry_name: &str, tenancy: &Tenancy) -> (&'static str, String) {
    let (resource_kind, prefix) =
        if kind == ENTRY_KIND { (Ingress::NAME, String::new()) } else { (Entry::NAME, format!("{kind}.")) };
    let tenancy = without_default(tenancy);
    let (place, plain_name) = (qualified(&tenancy, ""), format!("{prefix}{entry_name}"));
    if place.is_empty() && plain_name.parse::<Name>().is_ok() {
        return (resource_kind, plain_name);
    }
    let readable = if entry_name == "*" { "all" } else { entry_name };
    let words = [Some(readable), tenancy.namespace.as_deref(), tenancy.partition.as_deref()];
    let words = Vec::from_iter(words.into_iter().flatten()).join("-");
    let plain = |c: char| if c.is_ascii_alphanumeric() || c == '_' { c } else { '-' };
    // The hash keeps two entries from getting one name.
    let hash = pillion_sys::sha256(format!("{entry_name}{place}").as_bytes());
    (resource_kind, format!("{prefix}{}-{}", String::from_iter(words.chars().map(plain).take(50)), &hash[..8]))
}

pub struct Found {
    pub entries: Vec<ConfigEntry>,
    /// Whether Consul has said that it left some out.
    pub is_filtered: bool,
}

/// Lists the entries of every kind that pillion knows and that a resource can declare.
pub async fn find_all(consul: &Consul, primary: &Segment) -> Result<Found, Fault> {
    let mut found = Found { entries: Vec::new(), is_filtered: false };
    for kind in writable_kinds() {
        match consul.config_entries(primary.as_str(), kind).await {
            Err(fault) if is_unknown_kind(&fault) => {}
            listed => {
                let listing = listed?;
                found.entries.extend(listing.entries);
                found.is_filtered |= listing.is_filtered;
            }
        }
    }
    Ok(found)
}

/// An entry that no pillion has written gets `adopt`. Another installation's does not: that takes a person's word.
pub fn resources(datacenter: &Segment, entries: Vec<ConfigEntry>) -> Vec<Value> {
    let mut taken = BTreeSet::new();
    let resource = |mut entry: ConfigEntry| {
        let marked = marks::resource(&entry).and_then(|mark| marks::marked_key(mark, datacenter));
        let marked = marked.map(|key| {
            (if key.kind.as_str() == Ingress::NAME { Ingress::NAME } else { Entry::NAME }, key.name.to_string())
        });
        let tenancy = Tenancy::of(&entry.fields);
        let derived =
            [entry.name.clone(), format!("{}/", entry.name)].map(|name| resource_for(&entry.kind, &name, &tenancy));
        let (kind, name) =
            marked.into_iter().chain(derived).find(|resource| taken.insert(resource.clone())).unwrap_or_default();

        let (is_unowned, named) = (entry.meta(marks::OWNER).is_none(), marks::secret_fields(&entry));
        let file = |path: &String| named.get(path).map_or_else(|| secret_name(&name, path), ToString::to_string);
        let taken_out = secrets::remove(&mut entry);
        let secrets = Map::from_iter(taken_out.iter().map(|path| (path.clone(), file(path).into())));
        let mut spec = json!({"entry": fields(entry, kind, &name)});
        if !secrets.is_empty() {
            spec["secrets"] = secrets.into();
        }
        if is_unowned {
            spec["adopt"] = true.into();
        }
        json!({"kind": kind, "scope": datacenter, "name": name, "spec": spec})
    };
    entries.into_iter().map(resource).collect()
}

fn secret_name(resource: &str, path: &str) -> String {
    let name = resource.split_once('.').map_or(resource, |(_, name)| name);
    let field = if path == "PrivateKey" { "key".into() } else { path.to_lowercase() };
    format!("{name}-{field}")
}

/// The entry keeps even the namespace `default`, or a writer with `--namespace` would put it elsewhere.
fn fields(entry: ConfigEntry, resource_kind: &str, resource_name: &str) -> Map<String, Value> {
    let (mut fields, is_entry) = (essentials(&entry), resource_kind == Entry::NAME);
    let mut meta = entry.meta.unwrap_or_default();
    meta.retain(|key, _| !is_reserved_meta_key(key));
    fields.extend((!meta.is_empty()).then(|| ("Meta".into(), json!(meta))));
    fields.extend((is_entry || resource_name != entry.name).then(|| ("Name".into(), entry.name.into())));
    fields.extend(is_entry.then(|| ("Kind".into(), entry.kind.into())));
    fields
}
