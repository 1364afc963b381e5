//! What a call needs of its token, in words and as rules to paste into a policy.

use std::fmt;

use pillion_schemas::text::quote;

#[derive(Clone, Debug, PartialEq)]
pub enum Permission {
    ReadAgent,
    /// On every service that is to be listed.
    ReadServices,
    ReadService(String),
    WriteService(String),
    WriteServices,
    ReadNodes,
    WriteMesh,
}

impl Permission {
    pub fn rule(&self) -> String {
        // JSON's escapes are HCL's too.
        let service = |name: &str, policy| format!(r#"service {} {{ policy = "{policy}" }}"#, serde_json::json!(name));
        match self {
            Self::ReadAgent => r#"agent_prefix "" { policy = "read" }"#.into(),
            Self::ReadServices => r#"service_prefix "" { policy = "read" }"#.into(),
            Self::ReadService(name) => service(name, "read"),
            Self::WriteService(name) => service(name, "write"),
            Self::WriteServices => r#"service_prefix "" { policy = "write" }"#.into(),
            Self::ReadNodes => r#"node_prefix "" { policy = "read" }"#.into(),
            // Newer versions ask for mesh:write, which this grants too.
            Self::WriteMesh => r#"operator = "write""#.into(),
        }
    }
}

impl fmt::Display for Permission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ReadAgent => f.write_str("agent:read on this node"),
            Self::ReadServices => f.write_str("service:read"),
            Self::ReadService(name) => write!(f, "service:read on {}", quote(name)),
            Self::WriteService(name) => write!(f, "service:write on {}", quote(name)),
            Self::WriteServices => f.write_str("service:write"),
            Self::ReadNodes => f.write_str("node:read"),
            Self::WriteMesh => f.write_str("operator:write (mesh:write on newer versions)"),
        }
    }
}
