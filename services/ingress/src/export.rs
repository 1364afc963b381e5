//! From the entries that Consul has to the resources that would keep them so.

use std::collections::BTreeSet;

use pillion_consul::ConfigEntry;
use pillion_consul_config::fields::{pruned, without_implied_tenancy};
use pillion_consul_config::{DEFAULT_TENANCY, marks, qualified};
use pillion_schemas::kinds::ingress::Ingress;
use pillion_schemas::kinds::{Tenancy, is_reserved_meta_key};
use pillion_schemas::{Kind, Name, Segment};
use serde_json::{Value, json};

/// Gives the entry's own name if a resource can have it and the entry is in `default`, and otherwise the nearest one.
pub fn resource_name(entry_name: &str, tenancy: &Tenancy) -> String {
    let [partition, namespace] = [&tenancy.partition, &tenancy.namespace]
        .map(|name| name.as_deref().filter(|name| !name.eq_ignore_ascii_case(DEFAULT_TENANCY)));
    let place = qualified(&Tenancy::new(partition, namespace), "");
    if place.is_empty() && entry_name.parse::<Name>().is_ok() {
        return entry_name.into();
    }
    let words = Vec::from_iter([Some(entry_name), namespace, partition].into_iter().flatten()).join("-");
    let plain = |c: char| if c.is_ascii_alphanumeric() || c == '_' { c } else { '-' };
    // The hash keeps two entries from getting one name.
    let hash = pillion_sys::sha256(format!("{entry_name}{place}").as_bytes());
    format!("{}-{}", String::from_iter(words.chars().map(plain).take(50)), &hash[..8])
}

/// An entry that no pillion has written gets `adopt`. Another installation's does not: that takes a person's word.
pub fn resources(datacenter: &Segment, entries: Vec<ConfigEntry>) -> Vec<Value> {
    let mut taken = BTreeSet::new();
    let resource = |entry: ConfigEntry| {
        let marked = marks::resource(&entry).filter(|name| name.parse::<Name>().is_ok()).map(String::from);
        let tenancy = Tenancy::of(&entry.fields);
        let derived = [entry.name.clone(), format!("{}/", entry.name)].map(|name| resource_name(&name, &tenancy));
        let mut names = marked.into_iter().chain(derived);
        let name = names.find(|name| taken.insert(name.clone())).unwrap_or_default();
        let is_unowned = entry.meta(marks::OWNER).is_none();
        // The entry keeps even the namespace `default`, or a writer with `--namespace` would put it elsewhere.
        let mut fields = pruned(&without_implied_tenancy(&entry.fields, &Tenancy::default()));
        let mut meta = entry.meta.unwrap_or_default();
        meta.retain(|key, _| !is_reserved_meta_key(key));
        fields.extend((!meta.is_empty()).then(|| ("Meta".into(), json!(meta))));
        fields.extend((name != entry.name).then(|| ("Name".into(), entry.name.into())));
        let mut spec = json!({"entry": fields});
        if is_unowned {
            spec["adopt"] = true.into();
        }
        json!({"kind": Ingress::NAME, "scope": datacenter, "name": name, "spec": spec})
    };
    entries.into_iter().map(resource).collect()
}
