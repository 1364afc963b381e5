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
    // The other format may take more room, and so be over the limit.
    let (packed, printed) = (rmp_serde::to_vec(&tree).unwrap(), tree.to_string());
    if packed.len().max(printed.len()) > decode::MAX_BYTES {
        return;
    }
    assert_eq!(decode::tree(&packed).unwrap(), tree);
    // JSON may lose a fraction's last digit, so the trees can differ where the verdicts must not.
    let from_json = decode::tree(printed.as_bytes()).unwrap();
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
    renders(body);
}

/// Whatever a node's meta holds, a rollout's template stays JSON when it is filled in.
fn renders(body: &[u8]) {
    let decoded = Desired::decode::<rollout::Rollout>(&key(rollout::Rollout::NAME), body);
    let Ok(Desired { change: Change::Apply(spec), .. }) = decoded else { return };
    let mut meta = spec.nodes.clone();
    meta.insert("platform".into(), r#""}\"#.into());
    if let Ok(json) = spec.template.renderer().render("n", &meta) {
        serde_json::from_str::<Value>(&json).unwrap();
    }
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
    if exported.len() <= decode::MAX_BYTES {
        assert_eq!(Desired::decode::<K>(&key, &exported).unwrap().change, Change::Apply(spec));
    }
}

/// With no extension in `name`, the contents tell the format.
pub(crate) fn file(name: &str, bytes: &[u8]) {
    let file = match File::new(Path::new(name), bytes) {
        Ok(file) => file,
        Err(problem) => return assert_one_line(problem),
    };
    // Locating a problem parses the file again.
    for item in file.items().take(2) {
        item.is_foreign();
        let invalid = validate(item.value).err().unwrap_or_else(|| at_last_field(item.value));
        assert_one_line(item.locate(&invalid));
    }
}

/// Checks a resource as `pillion validate` does.
pub(crate) fn validate(item: &Value) -> Result<(), Invalid> {
    let field = |name| item[name].as_str().unwrap_or_default();
    let Ok(key) = Key::new(field("kind"), field("scope"), field("name")) else { return Ok(()) };
    decode::check_limits(item.to_string().as_bytes(), item)?;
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

/// The input is a line of flags for `once`, with semicolons between them, and then a service definition.
pub(crate) fn definition(bytes: &[u8]) {
    let Some((flags, definition)) = str::from_utf8(bytes).ok().and_then(|text| text.split_once('\n')) else { return };
    // The system passes no argument of over 128 KiB.
    let flags = flags.split_terminator(';').take(16).filter(|flag| flag.len() < 128 << 10);
    let mut arguments = vec!["once".into(), format!("--definition={definition}")];
    arguments.extend(flags.map(|flag| format!("--{flag}")));
    if let Some(Err(error)) = pillion_bootstrap::Args::check_once(&arguments) {
        assert_one_line(error);
    }
}
