//! Where an object is in Consul Enterprise: its admin partition and its namespace.

use std::fmt;

use serde_json::Value;

use super::consul_shape::{Rest, field};
use crate::Invalid;
use crate::key::checked_string;
use crate::text::quote;

checked_string!(
    /// The name of a namespace or of an admin partition.
    TenancyName,
    |text| {
        let plain = text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-' || b == b'_');
        Invalid::unless(plain && (1..=64).contains(&text.len()), || {
            format!("{} must be 1 to 64 letters, digits, `-` and `_`", quote(text))
        })
    }
);

/// Consul chooses what is not set: the token's, or else `default`. The open-source build refuses any that is set.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tenancy {
    pub partition: Option<String>,
    pub namespace: Option<String>,
}

/// No name that Consul's API can address holds `//`, so these cannot be part of one.
const NAMESPACE_MARK: &str = "//namespace=";
const PARTITION_MARK: &str = "//partition=";

impl Tenancy {
    /// An empty name is none, as it is for Consul.
    pub fn new(partition: Option<&str>, namespace: Option<&str>) -> Self {
        let set = |name: Option<&str>| name.filter(|name| !name.is_empty()).map(String::from);
        Self { partition: set(partition), namespace: set(namespace) }
    }

    /// Reads the `Partition` and `Namespace` of one of Consul's own shapes, in any spelling.
    pub fn of(fields: &Rest) -> Self {
        let name = |key| field(fields, key).and_then(Value::as_str);
        Self::new(name("partition"), name("namespace"))
    }

    /// Refuses a `Partition` or `Namespace` among `fields` that is not a name.
    pub fn check(fields: &Rest) -> Result<(), Invalid> {
        for (key, shown) in [("partition", "Partition"), ("namespace", "Namespace")] {
            if let Some(name) = field(fields, key).filter(|name| !name.is_null() && *name != "") {
                crate::decode::typed::<TenancyName>(name).map_err(|e| e.within(shown))?;
            }
        }
        Ok(())
    }

    /// Takes from `fallback` what is not set here.
    pub fn or(self, fallback: &Self) -> Self {
        Self {
            partition: self.partition.or_else(|| fallback.partition.clone()),
            namespace: self.namespace.or_else(|| fallback.namespace.clone()),
        }
    }

    pub fn is_unset(&self) -> bool {
        *self == Self::default()
    }

    /// Gives the identity under which a resource owns the object `name` here. With nothing set, it is the name itself.
    pub fn qualify(&self, name: &str) -> String {
        let marks = [(NAMESPACE_MARK, &self.namespace), (PARTITION_MARK, &self.partition)];
        let marks = marks.into_iter().filter_map(|(mark, value)| Some(format!("{mark}{}", value.as_ref()?)));
        std::iter::once(name.to_owned()).chain(marks).collect()
    }

    /// Undoes [`Self::qualify`].
    pub fn split(identity: &str) -> (Self, &str) {
        let (rest, partition) = identity.rsplit_once(PARTITION_MARK).unwrap_or((identity, ""));
        let (name, namespace) = rest.rsplit_once(NAMESPACE_MARK).unwrap_or((rest, ""));
        (Self::new(Some(partition), Some(namespace)), name)
    }
}

/// Words to follow an object's name in a message, with a space before them. They are empty if nothing is set.
impl fmt::Display for Tenancy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(name) = &self.namespace {
            write!(f, " in the namespace {}", quote(name))?;
        }
        if let Some(name) = &self.partition {
            write!(f, " in the partition {}", quote(name))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_identity_gives_back_its_name_and_tenancy_and_is_the_bare_name_with_none() {
        assert_eq!(Tenancy::default().qualify("a/b"), "a/b");
        for (partition, namespace) in [("", ""), ("eu", ""), ("", "shop"), ("eu", "shop")] {
            let tenancy = Tenancy::new(Some(partition), Some(namespace));
            assert_eq!(Tenancy::split(&tenancy.qualify("a/namespace=b")), (tenancy, "a/namespace=b"));
        }
    }
}
