//! Fuzzes desired messages, and the files that hold them.

use std::path::Path;

use pillion_files::File;
use pillion_schemas::kinds::{self, claim, entry, image, ingress, node, proxy, rollout, volume, workload};
use pillion_schemas::{Change, Desired, Invalid, Key, Kind, decode};
use serde_json::{Value, json};

use crate::assertions::assert_one_line;

/// Reads JSON or MessagePack as a message for every kind.
pub(crate) fn message(body: &[u8]) {
    let tree = match decode::tree(body) {
        Ok(tree) => tree,
        Err(invalid) => return assert_one_line(invalid),
    };
    assert_eq!(decode::tree(&rmp_serde::to_vec(&tree).unwrap()).unwrap(), tree);
    // JSON may lose a fraction's last digit, so the trees can differ where the verdicts must not.
    let from_json = decode::tree(tree.to_string().as_bytes()).unwrap();
    for kind in kinds::ALL {
        let verdict = |tree| (kind.validate)(&key(kind.name), tree).map(|checked| checked.warnings);
        assert_eq!(verdict(&tree).inspect_err(|invalid| assert_one_line(invalid)), verdict(&from_json));
    }
    round_trips::<claim::Claim>(body);
    round_trips::<entry::Entry>(body);
    round_trips::<image::Image>(body);
    round_trips::<ingress::Ingress>(body);
    round_trips::<node::Node>(body);
    round_trips::<proxy::Proxy>(body);
    round_trips::<rollout::Rollout>(body);
    round_trips::<volume::Volume>(body);
    round_trips::<workload::Workload>(body);
}

fn key(kind: &str) -> Key {
    Key::new(kind, "n", if kind == node::Node::NAME { node::AGENT } else { "p.a" }).unwrap()
}

/// A spec that is accepted is the same after it is stored, and after it is exported and applied.
fn round_trips<K: Kind>(body: &[u8]) {
    let key = key(K::NAME);
    let Ok(Desired { change: Change::Apply(spec), .. }) = Desired::decode::<K>(&key, body) else { return };
    assert_eq!(rmp_serde::from_slice::<K::Spec>(&rmp_serde::to_vec_named(&spec).unwrap()).unwrap(), spec);
    let exported = rmp_serde::to_vec(&json!({"spec": spec})).unwrap();
    assert_eq!(Desired::decode::<K>(&key, &exported).unwrap().change, Change::Apply(spec));
}

/// With no extension in `name`, the contents tell the format.
pub(crate) fn file(name: &str, bytes: &[u8]) {
    let file = match File::new(Path::new(name), bytes) {
        Ok(file) => file,
        Err(problem) => return assert_one_line(problem),
    };
    // Locating a problem parses the file again.
    for item in file.items().take(2) {
        let invalid = validate(item.value).err().unwrap_or_else(|| at_last_field(item.value));
        assert_one_line(item.locate(&invalid));
    }
}

fn validate(item: &Value) -> Result<(), Invalid> {
    let field = |name| item[name].as_str().unwrap_or_default();
    let Ok(key) = Key::new(field("kind"), field("scope"), field("name")) else { return Ok(()) };
    (kinds::find(field("kind"))?.validate)(&key, item).map(drop)
}

fn at_last_field(value: &Value) -> Invalid {
    let last = match value {
        Value::Object(map) => map.iter().next_back().map(|(key, inner)| (key.clone(), inner)),
        Value::Array(items) => items.last().map(|inner| (format!("[{}]", items.len() - 1), inner)),
        _ => None,
    };
    last.map_or_else(|| Invalid::new("here"), |(step, inner)| at_last_field(inner).within(step))
}
