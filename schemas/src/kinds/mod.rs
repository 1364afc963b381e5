//! The kinds of resource. A new kind is a module here, and a line in [`ALL`].

pub mod claim;
mod consul_shape;
pub mod entry;
mod envoy_rules;
pub mod image;
pub mod ingress;
pub mod node;
mod platform;
pub mod proxy;
mod reference;
pub mod rollout;
mod size;
mod tenancy;
pub mod volume;
pub mod workload;

use schemars::{Schema, SchemaGenerator};
use serde_json::Value;

pub use consul_shape::{ConsulName, field, fold_key, fold_name, is_reserved_meta_key, is_zero, parse_bool};
pub use platform::Platform;
pub use reference::{Digest, Reference};
pub use size::Size;
pub use tenancy::{Tenancy, TenancyName};

use crate::desired::Envelope;
use crate::{Change, Desired, Invalid, Key, Kind, Warning, text};

/// A kind, for code that learns which one it has at run time.
pub struct AnyKind {
    pub name: &'static str,
    pub summary: &'static str,
    pub scope: &'static str,
    pub served_by: &'static str,
    /// Checks a message exactly as its service will.
    pub validate: fn(&Key, &Value) -> Result<Checked, Invalid>,
    pub(crate) desired_schema: fn(SchemaGenerator) -> Schema,
    pub(crate) spec_schema: fn(SchemaGenerator) -> Schema,
    pub(crate) result_schema: fn(SchemaGenerator) -> Schema,
}

/// A valid message, whatever its kind.
#[derive(Clone, Debug)]
pub struct Checked {
    /// The spec is as the service understands it, so that two spellings of one spec are equal.
    pub desired: Desired<Value>,
    pub warnings: Vec<Warning>,
}

fn check<K: Kind>(key: &Key, tree: &Value) -> Result<Checked, Invalid> {
    let Desired { change, labels } = Desired::from_tree::<K>(key, tree)?;
    let (change, warnings) = match change {
        Change::Apply(spec) => (Change::Apply(serde_json::json!(spec)), K::warnings(&spec)),
        Change::Delete => (Change::Delete, Vec::new()),
        Change::Orphan => (Change::Orphan, Vec::new()),
    };
    Ok(Checked { desired: Desired { change, labels }, warnings })
}

const fn any<K: Kind>() -> AnyKind {
    AnyKind {
        name: K::NAME,
        summary: K::SUMMARY,
        scope: K::SCOPE,
        served_by: K::SERVED_BY,
        validate: check::<K>,
        desired_schema: SchemaGenerator::into_root_schema_for::<Envelope<K::Spec>>,
        spec_schema: SchemaGenerator::into_root_schema_for::<K::Spec>,
        result_schema: SchemaGenerator::into_root_schema_for::<K::Result>,
    }
}

/// Each kind comes after those that it refers to.
pub const ALL: &[AnyKind] = &[
    any::<node::Node>(),
    any::<image::Image>(),
    any::<proxy::Proxy>(),
    any::<entry::Entry>(),
    any::<ingress::Ingress>(),
    any::<volume::Volume>(),
    any::<claim::Claim>(),
    any::<workload::Workload>(),
    any::<rollout::Rollout>(),
];

/// This is worked out when compiling, so that a program which needs only the names holds no other kind's code.
pub const NAMES: [&str; ALL.len()] = {
    let (mut names, mut index) = ([""; ALL.len()], 0);
    while index < ALL.len() {
        names[index] = ALL[index].name;
        index += 1;
    }
    names
};

/// Finds a kind's place in [`ALL`].
pub fn position(name: &str) -> Result<usize, Invalid> {
    NAMES.iter().position(|known| *known == name).ok_or_else(|| Invalid::new(text::unknown("kind", name, &NAMES)))
}

pub fn find(name: &str) -> Result<&'static AnyKind, Invalid> {
    position(name).map(|index| &ALL[index])
}

/// Unset fields stay out of stored specs, so that a replica of an older version can read them.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
