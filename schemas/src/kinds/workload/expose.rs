//! The paths of a service that its sidecar serves with no mTLS, such as a health check's.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::service::Scheme;
use super::{CheckType, Label, PortRef, Service, WorkloadSpec};
use crate::Invalid;
use crate::kinds::is_default;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Expose {
    #[serde(default, alias = "path", skip_serializing_if = "is_default")]
    pub paths: Vec<ExposedPath>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExposedPath {
    pub path: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub protocol: ExposedProtocol,
    /// Where the task serves the path.
    pub local_path_port: u16,
    /// The label of the port at which the sidecar serves it.
    pub listener_port: Label,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ExposedProtocol {
    #[default]
    Http,
    Http2,
}

impl ExposedProtocol {
    pub fn as_str(self) -> &'static str {
        if self == Self::Http { "http" } else { "http2" }
    }
}

impl Service {
    /// Returns the label of the port at which the sidecar serves the check at `index`, if that is exposed.
    pub fn exposed_port(&self, index: usize) -> Option<String> {
        match &self.checks.get(index).filter(|check| check.expose)?.port {
            Some(PortRef::Label(label)) => Some(label.to_string()),
            _ => Some(format!("connect-expose-{}-{index}", self.name)),
        }
    }

    /// Lists the labels of the ports that the service gets without declaring them.
    pub fn own_ports(&self) -> impl Iterator<Item = String> {
        let unnamed = self.checks.iter().enumerate().filter(|(_, check)| check.port.is_none());
        let sidecar = self.proxy_name().filter(|_| self.connect.sidecar_service.is_some());
        sidecar.into_iter().chain(unnamed.filter_map(|(index, _)| self.exposed_port(index)))
    }

    pub(super) fn check_exposed(&self, group: &WorkloadSpec) -> Result<(), Invalid> {
        let sidecar = self.connect.sidecar_service.as_ref();
        for (index, check) in self.checks.iter().enumerate().filter(|(_, check)| check.expose) {
            let is_plain =
                matches!(check.r#type, CheckType::Http | CheckType::Grpc) && check.protocol != Some(Scheme::Https);
            let problem = match sidecar {
                None => "`expose` needs a `sidecar_service`",
                _ if !is_plain => "`expose` is for an http or a grpc check with no TLS",
                Some(sidecar) if self.port.is_none() && sidecar.proxy.local_service_port.is_none() => {
                    "`expose` leads to the service's `port`, and it has none"
                }
                _ if matches!(check.port, Some(PortRef::Number(_)))
                    || (check.port.is_some() && check.port == self.port) =>
                {
                    "the sidecar listens on an exposed check's `port`, so give a label of its own, or none"
                }
                _ => continue,
            };
            return Err(Invalid::new(problem).within(format_args!("checks[{index}]")));
        }
        for (index, exposed) in sidecar.iter().flat_map(|sidecar| &sidecar.proxy.expose.paths).enumerate() {
            let is_whole = exposed.path.starts_with('/') && exposed.local_path_port > 0;
            Invalid::unless(is_whole, || "it needs a `path` that starts with `/`, and a `local_path_port`".into())
                .and_then(|()| group.check_port(exposed.listener_port.as_str()))
                .map_err(|e| e.within(format_args!("connect.sidecar_service.proxy.expose.paths[{index}]")))?;
        }
        Ok(())
    }
}
