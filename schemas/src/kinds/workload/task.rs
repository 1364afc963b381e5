//! A group's tasks.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Label, Service, Span, WorkloadSpec, known, no_repeats};
use crate::Invalid;
use crate::kinds::image::Template;
use crate::kinds::is_default;
use crate::text::quote;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Task {
    pub name: Label,
    pub driver: Driver,
    pub config: Config,
    /// `UID` or `UID:GID`; with Docker, also a name. By default, the image's user, or 65534 for `exec`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub user: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub env: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub resources: Resources,
    #[serde(default, skip_serializing_if = "is_default")]
    pub volume_mounts: Vec<VolumeMount>,
    /// From SIGTERM to SIGKILL. By default, `5s`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub kill_timeout: Option<Span>,
    /// Registered once the task runs. Only these can have `address_mode: driver`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub services: Vec<Service>,
}

/// Changes to the task that runs a sidecar or a gateway.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SidecarTask {
    #[serde(default, skip_serializing_if = "is_default")]
    pub driver: Driver,
    /// `args` replaces Envoy's usual arguments whole.
    #[serde(default, skip_serializing_if = "is_default")]
    pub config: Config,
    #[serde(default, skip_serializing_if = "is_default")]
    pub user: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub env: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub resources: Resources,
    #[serde(default, skip_serializing_if = "is_default")]
    pub kill_timeout: Option<Span>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Driver {
    #[default]
    Docker,
    Exec,
}

impl fmt::Display for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Docker { "docker" } else { "exec" })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// For Docker.
    #[serde(default, skip_serializing_if = "is_default")]
    pub image: Option<Template>,
    /// For Docker, in place of the image's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub entrypoint: Option<Vec<String>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub command: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub args: Option<Vec<String>>,
    /// For Docker in a `host` group: the labels of the ports that are mapped into the container.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ports: Vec<Label>,
    /// For Docker in a `host` group: Docker's own bridge, which is the default, or the host's network.
    #[serde(default, skip_serializing_if = "is_default")]
    pub network_mode: Option<NetworkMode>,
    /// Only to say what has replaced it.
    #[serde(default, skip_serializing)]
    #[schemars(skip)]
    port_map: Option<Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum NetworkMode {
    Bridge,
    Host,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Resources {
    /// Its share of the processor, in MHz. By default 100, or 250 for a proxy.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cpu: Option<u32>,
    /// Its limit, in MiB. By default 300, or 128 for a proxy.
    #[serde(default, skip_serializing_if = "is_default")]
    pub memory: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct VolumeMount {
    /// A label in the group's `volumes`.
    pub volume: Label,
    pub destination: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub read_only: bool,
}

impl Task {
    /// Says whether Docker gives the task an address of its own.
    pub fn has_own_address(&self, group: &WorkloadSpec) -> bool {
        self.driver == Driver::Docker
            && !group.network.is_isolated()
            && self.config.network_mode != Some(NetworkMode::Host)
    }

    pub(super) fn check(&self, group: &WorkloadSpec) -> Result<(), Invalid> {
        let has_image = self.config.image.as_ref().is_some_and(|image| !image.has_variable());
        Invalid::unless(has_image || self.driver != Driver::Docker, || {
            "a Docker task needs `config.image`, with no variable in it".into()
        })?;
        let Self { driver, config, user, env, resources, kill_timeout, .. } = self.clone();
        SidecarTask { driver, config, user, env, resources, kill_timeout }.check(group)?;
        for (index, VolumeMount { volume, destination, .. }) in self.volume_mounts.iter().enumerate() {
            let mut parts = destination.trim_end_matches('/').split('/');
            let is_plain = parts.next() == Some("")
                && parts.clone().all(|part| !matches!(part, "" | "." | ".."))
                && !destination.contains('\0');
            let is_free =
                parts.next().is_some_and(|first| !["proc", "sys", "dev", "alloc", "local", "secrets"].contains(&first));
            known("volume", volume.as_str(), group.volumes.keys().map(ToString::to_string))
                .and(Invalid::unless(is_plain && is_free, || {
                    "`destination` must be an absolute path, outside /proc, /sys, /dev, /alloc, /local and /secrets"
                        .into()
                }))
                .map_err(|e| e.within(format_args!("volume_mounts[{index}]")))?;
        }
        no_repeats(
            "destination",
            self.volume_mounts.iter().map(|mount| mount.destination.trim_end_matches('/').into()),
        )?;
        self.services.iter().enumerate().try_for_each(|(index, service)| {
            service.check(group, Some(self)).map_err(|e| e.within(format_args!("services[{index}]")))
        })
    }
}

impl SidecarTask {
    /// Checks the rules that hold for any task.
    pub(super) fn check(&self, group: &WorkloadSpec) -> Result<(), Invalid> {
        self.config.check(self.driver, group).map_err(|e| e.within("config"))?;
        let Resources { cpu, memory } = self.resources;
        Invalid::unless(
            cpu.is_none_or(|cpu| (2..=262_144).contains(&cpu)) && memory.is_none_or(|memory| memory >= 10),
            || "`cpu` is from 2 to 262144 MHz, and `memory` at least 10 MiB".into(),
        )
        .map_err(|e| e.within("resources"))?;
        let is_id = |part: &str| match self.driver {
            Driver::Exec => part.parse::<u32>().is_ok_and(|id| id < u32::MAX),
            Driver::Docker => {
                !part.is_empty() && part.bytes().all(|b| b.is_ascii_alphanumeric() || b"_.-".contains(&b))
            }
        };
        Invalid::unless(self.user.iter().flat_map(|user| user.splitn(2, ':')).all(is_id), || {
            "expected `UID` or `UID:GID`; only Docker takes names".into()
        })
        .map_err(|e| e.within("user"))?;
        for (name, value) in &self.env {
            Invalid::unless(!name.is_empty() && !name.contains(['=', '\0']), || {
                format!("{} cannot be a variable's name", quote(name))
            })
            .and(Invalid::unless(name != "CONSUL_HTTP_TOKEN", || {
                "a token must not cross the bus; name a secret in the service's `token`".into()
            }))
            .and(check_text(value, group))
            .map_err(|e| e.within("env"))?;
        }
        Ok(())
    }
}

impl Config {
    fn check(&self, driver: Driver, group: &WorkloadSpec) -> Result<(), Invalid> {
        Invalid::unless(self.port_map.is_none(), || {
            "`port_map` cannot map a group's ports. Write `network: {ports: {http: {to: 8080}}}`, and here `ports: [http]`".into()
        })?;
        let has_dockers =
            self.image.is_some() || self.entrypoint.is_some() || !self.ports.is_empty() || self.network_mode.is_some();
        Invalid::unless(
            driver == Driver::Docker
                || (!has_dockers && self.command.as_ref().is_some_and(|command| !command.is_empty())),
            || "the `exec` driver takes a `command`, and any `args`, and nothing else".into(),
        )?;
        Invalid::unless(self.network_mode.is_none() || !group.network.is_isolated(), || {
            "`network_mode` would take the task out of the group's network".into()
        })?;
        self.ports.iter().try_for_each(|label| group.check_port(label.as_str())).map_err(|e| e.within("ports"))?;
        let lists = self.entrypoint.iter().chain(&self.args).flatten();
        self.command.iter().chain(lists).try_for_each(|text| check_text(text, group))
    }
}

/// Other variables are left for the task's own shell, but a port's that does not exist is a slip.
pub(super) fn check_text(text: &str, group: &WorkloadSpec) -> Result<(), Invalid> {
    Invalid::unless(!text.contains('\0'), || "text cannot hold a NUL".into())?;
    let mut labels =
        text.split("${NOMAD_PORT_").skip(1).filter_map(|rest| rest.split_once('}')).map(|(label, _)| label);
    let sidecars = group.services.iter().filter_map(Service::proxy_name);
    let all = group.network.ports.keys().map(ToString::to_string).chain(sidecars).map(|label| label.replace('-', "_"));
    // Most texts name no port, and a message can hold 80,000 of them.
    let all = LazyCell::new(|| Vec::from_iter(all));
    labels.try_for_each(|label| match label.contains(':') {
        // The shell's own `${NAME:-default}`.
        true => Ok(()),
        false => known("port label", &label.replace('-', "_"), all.iter().cloned()),
    })
}
