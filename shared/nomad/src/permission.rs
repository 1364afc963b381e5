//! The ACL permissions that requests need, in words and as rules for a policy.

use std::fmt;

use pillion_schemas::text::quote;

#[derive(Clone, Debug, PartialEq)]
pub enum Permission {
    ReadAgent,
    ReadNodes,
    WriteNodes,
    /// This names a capability and then its namespace.
    In(&'static str, String),
    /// This allows submitting a CSI plugin's job in the namespace, and so any other job too.
    StartPlugins(String),
}

impl Permission {
    /// Returns the rule to paste into a policy.
    pub fn rule(&self) -> String {
        match self {
            Self::ReadAgent => r#"agent { policy = "read" }"#.into(),
            Self::ReadNodes => r#"node { policy = "read" }"#.into(),
            Self::WriteNodes => r#"node { policy = "write" }"#.into(),
            // JSON's escapes are HCL's too.
            Self::In(capability, namespace) => {
                format!(r#"namespace {} {{ capabilities = ["{capability}"] }}"#, serde_json::json!(namespace))
            }
            Self::StartPlugins(namespace) => {
                let capabilities = r#"["submit-job", "csi-register-plugin"]"#;
                format!("namespace {} {{ capabilities = {capabilities} }}", serde_json::json!(namespace))
            }
        }
    }
}

impl fmt::Display for Permission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ReadAgent => f.write_str("agent:read"),
            Self::ReadNodes => f.write_str("node:read"),
            Self::WriteNodes => f.write_str("node:write"),
            Self::In(capability, namespace) => write!(f, "{capability} in the namespace {}", quote(namespace)),
            Self::StartPlugins(namespace) => {
                write!(f, "submit-job or csi-register-plugin in the namespace {}", quote(namespace))
            }
        }
    }
}
