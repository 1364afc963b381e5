//! The names that address a resource. They are safe as subject tokens, bucket keys and file names.

use std::fmt;
use std::str::FromStr;

use crate::Invalid;
use crate::text::quote;

/// Declares a string that can only be made through `$check`.
macro_rules! checked_string {
    ($(#[$doc:meta])* $name:ident, $check:expr) => {
        $(#[$doc])*
        #[derive(
            Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash,
            serde::Serialize, serde::Deserialize, schemars::JsonSchema,
        )]
        #[serde(try_from = "String")]
        #[schemars(inline)]
        pub struct $name(String);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl TryFrom<String> for $name {
            type Error = $crate::Invalid;

            fn try_from(text: String) -> Result<Self, Self::Error> {
                let check: fn(&str) -> Result<(), $crate::Invalid> = $check;
                check(&text).map(|()| Self(text))
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Invalid;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                text.to_owned().try_into()
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}
pub(crate) use checked_string;

fn is_token(text: &str) -> bool {
    (1..=63).contains(&text.len()) && text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_' || b == b'-')
}

checked_string!(
    /// One to 63 of `a-z 0-9 _ -`.
    Segment,
    |text| {
        let valid = is_token(text) && !text.bytes().any(|b| b.is_ascii_uppercase());
        Invalid::unless(valid, || format!("{} must be 1 to 63 of a-z, 0-9, `_` and `-`", quote(text)))
    }
);

checked_string!(
    /// Parts of `A-Z a-z 0-9 _ -` joined by dots, 128 bytes at most.
    Name,
    |text| {
        Invalid::unless(text.len() <= 128 && text.split('.').all(is_token), || {
            format!(
                "{} must be at most 128 bytes: parts of 1 to 63 of A-Z, a-z, 0-9, `_` and `-`, joined by dots",
                quote(text)
            )
        })
    }
);

/// A resource's address: `<kind>.<scope>.<name>`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub kind: Segment,
    pub scope: Segment,
    pub name: Name,
}

impl Key {
    /// Splits an address without judging it, since a bad name still gets a status.
    pub fn split(text: &str) -> Option<(&str, &str, &str)> {
        let (kind, rest) = text.split_once('.')?;
        let (scope, name) = rest.split_once('.')?;
        Some((kind, scope, name))
    }

    pub fn new(kind: &str, scope: &str, name: &str) -> Result<Self, Invalid> {
        Ok(Self {
            kind: kind.parse().map_err(|e: Invalid| e.within("kind"))?,
            scope: scope.parse().map_err(|e: Invalid| e.within("scope"))?,
            name: name.parse().map_err(|e: Invalid| e.within("name"))?,
        })
    }
}

impl FromStr for Key {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (kind, scope, name) =
            Self::split(text).ok_or_else(|| Invalid::new(format!("{} is not <kind>.<scope>.<name>", quote(text))))?;
        Self::new(kind, scope, name)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.kind, self.scope, self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_keeps_its_dots_and_case() {
        let key: Key = "claim.pi4.disk.Shop-db".parse().unwrap();
        assert_eq!((key.scope.as_str(), key.name.as_str()), ("pi4", "disk.Shop-db"));
    }

    #[test]
    fn wildcards_paths_and_long_names_are_refused() {
        let long = format!("image.n.{}", ["a"; 65].join("."));
        for bad in
            ["image.n", "image.N.a", "image.n.*", "image.n.>", "image.n.a..b", "image.n.a/b", "image.n.a b", &long]
        {
            assert!(bad.parse::<Key>().is_err(), "{bad}");
        }
    }
}
