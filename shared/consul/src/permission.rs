//! The ACL permissions that requests need, in words and as rules to paste into a policy.

use std::fmt;

use pillion_schemas::kinds::Tenancy;
use pillion_schemas::text::{LINE_LIMIT, quote};
use pillion_schemas::{Fault, Reason};
use serde_json::json;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Permission {
    WriteService(String),
    WriteServices,
    ReadService(String),
    /// A listing shows only the services that the token may read.
    ReadServices,
    ReadNodes,
    ReadAgent,
    ReadMesh,
    WriteMesh,
    /// This covers the intentions of every service, and writing every service too.
    WriteIntentions,
    /// Every version takes it for writing a gateway's entry. From 1.11, the narrower `mesh:write` will do.
    WriteOperator,
    /// This holds any other permission, such as one that Consul names in a denial.
    Other {
        resource: String,
        access: String,
        name: Option<String>,
    },
}

/// A rule covers one, all or none of the names of its kind of resource.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Coverage<'a> {
    /// The resource has no names, as `mesh` has none.
    None,
    Named(&'a str),
    All,
}

impl Permission {
    /// It shows tokens, but not their secrets.
    pub fn read_acls() -> Self {
        Self::Other { resource: "acl".into(), access: "read".into(), name: None }
    }

    /// Returns the kind of resource, the names that are covered, and the level of access.
    pub(crate) fn parts(&self) -> (&str, Coverage<'_>, &str) {
        match self {
            Self::WriteService(name) => ("service", Coverage::Named(name), "write"),
            Self::WriteServices => ("service", Coverage::All, "write"),
            Self::ReadService(name) => ("service", Coverage::Named(name), "read"),
            Self::ReadServices => ("service", Coverage::All, "read"),
            Self::ReadNodes => ("node", Coverage::All, "read"),
            Self::ReadAgent => ("agent", Coverage::All, "read"),
            Self::ReadMesh => ("mesh", Coverage::None, "read"),
            Self::WriteMesh => ("mesh", Coverage::None, "write"),
            Self::WriteIntentions => ("intention", Coverage::All, "write"),
            Self::WriteOperator => ("operator", Coverage::None, "write"),
            Self::Other { resource, access, name } => {
                (resource, name.as_deref().map_or(Coverage::None, Coverage::Named), access)
            }
        }
    }

    /// Parses the permission that a 403 names, in the words of Consul 1.12 and later, or those of 1.8 for a registration.
    pub(crate) fn named_in(words: &str) -> Option<Self> {
        if let Some((_, name)) = words.split_once("Missing service:write on ") {
            return Some(Self::WriteService(name.trim_end().into()));
        }
        let (permission, rest) = words.split_once("lacks permission '")?.1.split_once('\'')?;
        let (resource, access) = permission.split_once(':')?;
        // Consul does not escape the name. Enterprise follows it with the partition and the namespace.
        let quoted = rest.strip_prefix(" on \"").and_then(|rest| rest.split_once("\" in ").or(rest.rsplit_once('"')));
        let name = quoted.map(|(name, _)| name.to_owned());
        let is_word = |text: &str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_lowercase() || b == b'_');
        Some(match (resource, access, name) {
            ("service", "write", Some(name)) => Self::WriteService(name),
            ("service", "read", Some(name)) => Self::ReadService(name),
            ("service", "write", None) => Self::WriteServices,
            ("service", "read", None) => Self::ReadServices,
            ("node", "read", None) => Self::ReadNodes,
            ("agent", "read", _) => Self::ReadAgent,
            (_, _, name) if is_word(resource) && is_word(access) => {
                Self::Other { resource: resource.into(), access: access.into(), name }
            }
            _ => return None,
        })
    }

    pub fn rule(&self) -> String {
        // JSON's escapes are HCL's too.
        match self.parts() {
            (resource, Coverage::None, access) => format!(r#"{resource} = "{access}""#),
            ("intention", Coverage::All, access) => {
                format!(r#"service_prefix "" {{ policy = "{access}" intentions = "{access}" }}"#)
            }
            (resource, Coverage::All, access) => format!(r#"{resource}_prefix "" {{ policy = "{access}" }}"#),
            ("intention", Coverage::Named(name), access) => {
                format!(r#"service {} {{ policy = "read" intentions = "{access}" }}"#, json!(name))
            }
            (resource, Coverage::Named(name), access) => {
                format!(r#"{resource} {} {{ policy = "{access}" }}"#, json!(name))
            }
        }
    }

    pub fn within(self, tenancy: &Tenancy) -> ScopedPermission {
        let mut tenancy = tenancy.clone();
        match self.parts().0 {
            "service" | "intention" => {}
            "operator" => tenancy = Tenancy::default(),
            _ => tenancy.namespace = None,
        }
        ScopedPermission { permission: self, tenancy }
    }
}

impl fmt::Display for Permission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self, self.parts()) {
            (Self::ReadAgent, _) => f.write_str("agent:read on this node"),
            (Self::WriteOperator, _) => f.write_str("operator:write (mesh:write on newer versions)"),
            (_, (resource, Coverage::Named(name), access)) => write!(f, "{resource}:{access} on {}", quote(name)),
            (_, (resource, _, access)) => write!(f, "{resource}:{access}"),
        }
    }
}

/// This is a permission together with the namespace and partition where it is needed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ScopedPermission {
    pub permission: Permission,
    pub tenancy: Tenancy,
}

impl ScopedPermission {
    pub fn rule(&self) -> String {
        let blocks = [("namespace", &self.tenancy.namespace), ("partition", &self.tenancy.partition)];
        let blocks = blocks.into_iter().filter_map(|(block, name)| Some((block, name.as_ref()?)));
        blocks.fold(self.permission.rule(), |inner, (block, name)| format!("{block} {} {{ {inner} }}", json!(name)))
    }

    /// Replaces read on one service with read on every service, as a service identity has it.
    fn widened(&self) -> Self {
        match self.permission {
            Permission::ReadService(_) => Permission::ReadServices.within(&self.tenancy),
            _ => self.clone(),
        }
    }
}

impl fmt::Display for ScopedPermission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.permission, self.tenancy)
    }
}

fn joined(items: impl Iterator<Item = String>, separator: &str) -> String {
    let mut seen = std::collections::BTreeSet::new();
    Vec::from_iter(items.filter(|item| seen.insert(item.clone()))).join(separator)
}

/// Makes the fault for a token that lacks `lacking`, or for having no token. Its hint and policy have the rules for
/// `wanted`.
pub fn denied(lacking: &[ScopedPermission], wanted: &[ScopedPermission], has_token: bool) -> Fault {
    let words = joined(lacking.iter().map(ToString::to_string), ", ");
    let (fault, advice) = if has_token {
        (Fault::stalled(Reason::TokenDenied, format!("the token lacks {words}")), "Add to the token's policy")
    } else {
        (
            Fault::stalled(Reason::TokenMissing, format!("Consul wants a token with {words}, and none was given")),
            "Give a token (`CONSUL_HTTP_TOKEN_FILE`, or a proxy's `token`) whose policy has",
        )
    };
    // A hint that was cut short could not be pasted.
    let hints = [
        format!("{advice}: `{}`", joined(wanted.iter().map(ScopedPermission::rule), " ")),
        format!(
            "{advice}: `{}`, or the narrower rules in `policy`",
            joined(wanted.iter().map(|need| need.widened().rule()), " ")
        ),
    ];
    let hint = hints.into_iter().find(|hint| hint.len() <= LINE_LIMIT);
    fault
        .with_hint(hint.unwrap_or_else(|| format!("{advice} the rules in `policy`")))
        .with_policy(Some(&joined(wanted.iter().map(ScopedPermission::rule), "\n")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_permission_that_consul_names_becomes_a_rule() {
        for (words, rule) in [
            ("token with AccessorID 'c7' lacks permission 'mesh:write'", r#"mesh = "write""#),
            (
                r#"anonymous token lacks permission 'service:read' on "a"b". The anonymous token is used implicitly"#,
                r#"service "a\"b" { policy = "read" }"#,
            ),
            (
                r#"lacks permission 'node:write' on "n1" in partition "eu" in namespace "shop""#,
                r#"node "n1" { policy = "write" }"#,
            ),
            ("Permission denied: Missing service:write on web\n", r#"service "web" { policy = "write" }"#),
        ] {
            assert_eq!(Permission::named_in(words).unwrap().rule(), rule);
        }
        assert_eq!(Permission::named_in("Permission denied"), None);
    }

    #[test]
    fn a_rule_is_nested_only_in_the_blocks_that_its_resource_has() {
        let tenancy = Tenancy::new(Some("eu"), Some("shop"));
        assert_eq!(
            Permission::ReadService("api".into()).within(&tenancy).rule(),
            r#"partition "eu" { namespace "shop" { service "api" { policy = "read" } } }"#
        );
        assert_eq!(
            Permission::ReadNodes.within(&tenancy).rule(),
            r#"partition "eu" { node_prefix "" { policy = "read" } }"#
        );
    }

    #[test]
    fn a_hint_is_never_cut_short_and_the_policy_is_always_whole() {
        let many = |permission: fn(String) -> Permission| {
            let needs = Vec::from_iter((0..40).map(|n| permission(format!("s{n}")).within(&Tenancy::default())));
            denied(&needs, &needs, true)
        };
        let (reads, writes) = (many(Permission::ReadService), many(Permission::WriteService));
        assert!(reads.hint().contains(r#"`service_prefix "" { policy = "read" }`"#), "{}", reads.hint());
        assert!(!writes.hint().contains("policy ="), "{}", writes.hint());
        assert_eq!([reads, writes].map(|fault| fault.policy().unwrap().lines().count()), [40, 40]);
    }
}
