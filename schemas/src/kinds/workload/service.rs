//! A group's services, their checks, and their place in the mesh.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::task::check_text;
use super::{Expose, Label, SidecarTask, Span, Task, WorkloadSpec};
use crate::kinds::consul_shape::check_meta;
use crate::kinds::{ConsulName, is_default};
use crate::{Invalid, SecretName};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Service {
    pub name: Label,
    #[serde(default, skip_serializing_if = "is_default")]
    pub port: Option<PortRef>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub address_mode: AddressMode,
    /// Where its script checks run, and which task is native.
    #[serde(default, skip_serializing_if = "is_default")]
    pub task: Option<Label>,
    /// The name of the secret that holds its Consul token.
    #[serde(default, skip_serializing_if = "is_default")]
    pub token: Option<SecretName>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub tags: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub meta: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub checks: Vec<Check>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub connect: Connect,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, try_from = "Value")]
pub enum PortRef {
    Label(Label),
    Number(u16),
}

impl TryFrom<Value> for PortRef {
    type Error = Invalid;

    fn try_from(value: Value) -> Result<Self, Invalid> {
        let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
        let number = text.parse().ok().filter(|port| *port > 0).map(Self::Number);
        let label = || value.as_str()?.parse().ok().map(Self::Label);
        number.or_else(label).ok_or_else(|| Invalid::new("expected a port's label, or a number from 1 to 65535"))
    }
}

impl JsonSchema for PortRef {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "PortRef".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"description": "A label in the group's `ports`, or a number.", "type": ["string", "integer"]})
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum AddressMode {
    /// The same as `host`.
    #[default]
    Auto,
    Host,
    Driver,
    Alloc,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Check {
    pub r#type: CheckType,
    pub interval: Span,
    pub timeout: Span,
    #[serde(default, skip_serializing_if = "is_default")]
    pub name: Option<String>,
    /// By default, the service's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub port: Option<PortRef>,
    /// By default `host`, whatever the service's is.
    #[serde(default, skip_serializing_if = "is_default")]
    pub address_mode: Option<AddressMode>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub path: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub protocol: Option<Scheme>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub method: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub header: BTreeMap<String, Vec<String>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub command: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub args: Vec<String>,
    /// By default, the service's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub task: Option<Label>,
    /// Whether the check goes through the sidecar, for a task that listens only on loopback. `port` is then the sidecar's, and by default a dynamic one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub expose: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum CheckType {
    Http,
    Tcp,
    Grpc,
    Script,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Scheme {
    Http,
    Https,
}

/// At most one of `native`, `sidecar_service` and `gateway`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Connect {
    #[serde(default, skip_serializing_if = "is_default")]
    pub native: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub sidecar_service: Option<SidecarService>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub gateway: Option<Gateway>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub sidecar_task: SidecarTask,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SidecarService {
    #[serde(default, skip_serializing_if = "is_default")]
    pub disable_default_tcp_check: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub proxy: Proxy,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Proxy {
    #[serde(default, skip_serializing_if = "is_default")]
    pub local_service_address: Option<IpAddr>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub local_service_port: Option<u16>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub upstreams: Vec<Upstream>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub expose: Expose,
    #[serde(default, skip_serializing_if = "is_default")]
    pub config: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Upstream {
    pub destination_name: ConsulName,
    pub local_bind_port: u16,
    #[serde(default, skip_serializing_if = "is_default")]
    pub local_bind_address: Option<IpAddr>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub datacenter: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub config: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Gateway {
    /// Empty: the listeners are an `ingress` resource of the service's name.
    pub ingress: Map<String, Value>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub proxy: GatewayProxy,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GatewayProxy {
    #[serde(default, skip_serializing_if = "is_default")]
    pub config: Map<String, Value>,
}

impl Upstream {
    pub fn address(&self) -> SocketAddr {
        (self.local_bind_address.unwrap_or(Ipv4Addr::LOCALHOST.into()), self.local_bind_port).into()
    }
}

impl Service {
    /// Names both the task that is injected for this service and its sidecar's port.
    pub fn proxy_name(&self) -> Option<String> {
        let word =
            self.connect.sidecar_service.as_ref().map(|_| "proxy").or(self.connect.gateway.as_ref().map(|_| "ingress"));
        word.map(|word| format!("connect-{word}-{}", self.name))
    }

    pub fn upstreams(&self) -> impl Iterator<Item = &Upstream> {
        self.connect.sidecar_service.iter().flat_map(|sidecar| &sidecar.proxy.upstreams)
    }

    /// Names the task that speaks to Consul itself.
    pub fn native_task<'a>(&'a self, group: &'a WorkloadSpec) -> Option<&'a Label> {
        let only = if let [only] = &group.tasks[..] { Some(&only.name) } else { None };
        self.task.as_ref().or(only).filter(|_| self.connect.native)
    }

    /// `owner` is the task that it is declared in.
    pub(super) fn check(&self, group: &WorkloadSpec, owner: Option<&Task>) -> Result<(), Invalid> {
        check_meta(self.meta.keys())?;
        self.check_variables(group, owner.is_some())?;
        check_address(self.address_mode, self.port.as_ref(), group, owner)?;
        Invalid::unless(owner.is_none() || (self.connect == Connect::default() && self.task.is_none()), || {
            "only a group's service can have `connect` or `task`".into()
        })?;
        self.task.iter().try_for_each(|task| group.check_task(task)).map_err(|e| e.within("task"))?;
        self.check_connect(group).map_err(|e| e.within("connect"))?;
        self.check_exposed(group)?;
        Invalid::unless(self.checks.len() <= 16, || "it may have 16 checks".into())?;
        self.checks.iter().enumerate().try_for_each(|(index, check)| {
            check.check(self, group, owner).map_err(|e| e.within(format_args!("checks[{index}]")))
        })
    }

    fn check_connect(&self, group: &WorkloadSpec) -> Result<(), Invalid> {
        let Connect { native, sidecar_service, gateway, sidecar_task } = &self.connect;
        let chosen = [*native, sidecar_service.is_some(), gateway.is_some()].into_iter().filter(|is| *is).count();
        Invalid::unless(chosen <= 1, || "choose one of `native`, `sidecar_service` and `gateway`".into())?;
        Invalid::unless(self.proxy_name().is_some() || *sidecar_task == SidecarTask::default(), || {
            "`sidecar_task` goes with `sidecar_service` or `gateway`".into()
        })?;
        Invalid::unless(
            !native || self.native_task(group).is_some_and(|name| group.tasks.iter().any(|task| task.name == *name)),
            || "set the service's `task` to the one that is native".into(),
        )?;
        Invalid::unless(sidecar_service.is_none() || group.network.is_isolated(), || {
            "a sidecar needs `network.mode` to be `bridge` or `cni/NAME`".into()
        })?;
        Invalid::unless(self.upstreams().all(|upstream| upstream.local_bind_port > 0), || {
            "an upstream's `local_bind_port` is from 1 to 65535".into()
        })?;
        if let Some(Gateway { ingress, .. }) = gateway {
            Invalid::unless(ingress.is_empty(), || {
                format!("write `ingress: {{}}`, and put the listeners in an `ingress` resource named `{}`", self.name)
            })?;
            Invalid::unless(self.port.is_some(), || {
                "a gateway's service needs a `port`. In the host's network, Envoy's admin listener takes it".into()
            })?;
        }
        sidecar_task.check(group).map_err(|e| e.within("sidecar_task"))
    }
}

fn check_address(
    mode: AddressMode,
    port: Option<&PortRef>,
    group: &WorkloadSpec,
    owner: Option<&Task>,
) -> Result<(), Invalid> {
    let problem = match (mode, owner) {
        (AddressMode::Driver, None) => {
            Some("`driver` is for a task's own `services`; a group's take `host` or `alloc`")
        }
        (AddressMode::Driver, Some(task)) if !task.has_own_address(group) => {
            Some("`driver` needs a Docker task on Docker's own bridge, in a `host` group")
        }
        (AddressMode::Alloc, Some(_)) => Some("`alloc` is for the group's `services`"),
        (AddressMode::Alloc, None) if !group.network.is_isolated() => {
            Some("`alloc` needs `network.mode` to be `bridge` or `cni/NAME`")
        }
        _ => None,
    };
    problem.map_or(Ok(()), |problem| Err(Invalid::new(problem).within("address_mode")))?;
    match port {
        Some(PortRef::Label(label)) => group.check_port(label.as_str()),
        Some(PortRef::Number(_)) => Invalid::unless(owner.is_none() || mode == AddressMode::Driver, || {
            "in a task, a number needs `address_mode: driver`; use a label".into()
        }),
        None => Ok(()),
    }
    .map_err(|e| e.within("port"))
}

impl Check {
    /// Names the task in which a script check runs.
    pub fn task<'a>(&'a self, service: &'a Service, owner: Option<&'a Task>) -> Option<&'a Label> {
        owner.map(|task| &task.name).or(self.task.as_ref()).or(service.task.as_ref())
    }

    pub fn scheme(&self) -> &'static str {
        if self.protocol == Some(Scheme::Https) { "https" } else { "http" }
    }

    fn check(&self, service: &Service, group: &WorkloadSpec, owner: Option<&Task>) -> Result<(), Invalid> {
        Invalid::unless(self.interval.0.min(self.timeout.0) >= Duration::from_secs(1), || {
            "`interval` and `timeout` are at least `1s`".into()
        })?;
        let has_http =
            self.path.is_some() || self.protocol.is_some() || self.method.is_some() || !self.header.is_empty();
        Invalid::unless(!has_http || self.r#type == CheckType::Http, || {
            "`path`, `protocol`, `method` and `header` are for an http check".into()
        })?;
        if self.r#type == CheckType::Script {
            Invalid::unless(self.command.as_ref().is_some_and(|command| !command.is_empty()), || {
                "a script check needs a `command`".into()
            })?;
            Invalid::unless(owner.is_none() || self.task.is_none(), || {
                "a task's own check runs in that task, and names none".into()
            })?;
            let task = self
                .task(service, owner)
                .ok_or_else(|| Invalid::new("a group's script check needs a `task`, on the check or on its service"))?;
            self.command.iter().chain(&self.args).try_for_each(|text| check_text(text, group))?;
            return group.check_task(task).map_err(|e| e.within("task"));
        }
        Invalid::unless(self.command.is_none() && self.args.is_empty() && self.task.is_none(), || {
            "`command`, `args` and `task` are for a script check".into()
        })?;
        let is_path = |path: &String| path.starts_with('/') && path.bytes().all(|b| b.is_ascii_graphic());
        Invalid::unless(self.r#type != CheckType::Http || self.path.as_ref().is_some_and(is_path), || {
            "an http check needs a `path` that starts with `/`".into()
        })?;
        Invalid::unless(self.r#type != CheckType::Tcp || service.connect.sidecar_service.is_none(), || {
            "a service with a sidecar cannot have a tcp check; the sidecar has one".into()
        })?;
        Invalid::unless(self.address_mode != Some(AddressMode::Auto), || {
            "a check's `address_mode` is `host`, `driver` or `alloc`".into()
        })?;
        let port = self
            .port
            .as_ref()
            .or(service.port.as_ref())
            .ok_or_else(|| Invalid::new("it needs a `port`, on the check or on its service"))?;
        check_address(self.address_mode.unwrap_or(AddressMode::Host), Some(port), group, owner)
    }
}
