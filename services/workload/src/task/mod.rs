//! A group's tasks, and what each is given: its launch, its variables and its files.

mod environment;
mod files;
mod launch;

use pillion_consul::Endpoint;
use pillion_schemas::kinds::workload::{Driver, NetworkMode, Service, SidecarTask, Task, VolumeMount, WorkloadSpec};
use pillion_schemas::{Fault, Reason};

pub(crate) use environment::interpolate;
pub(crate) use files::{FileChanges, FileSources, TaskFile};
pub(crate) use launch::{KILL_TIMEOUT, Launch, Net};

use crate::group::Group;

const BOOTSTRAP: &str = "envoy_bootstrap.json";
const TOKEN: &str = "consul_token";

/// A task is either one of the spec's own, or a proxy that is injected for a service.
pub(crate) struct TaskSpec<'a> {
    pub(crate) name: String,
    pub(crate) settings: SidecarTask,
    pub(crate) mounts: &'a [VolumeMount],
    pub(crate) proxy_of: Option<&'a Service>,
    native_of: Option<&'a Service>,
    /// An isolated task is not in the host's network namespace.
    is_isolated: bool,
}

impl<'a> TaskSpec<'a> {
    /// Lists the tasks in the order in which they start, so the proxies come first.
    pub(crate) fn all(spec: &'a WorkloadSpec) -> Vec<Self> {
        let is_isolated = spec.network.is_isolated();
        let mut all = Vec::new();
        for service in &spec.services {
            let Some(name) = service.proxy_name() else { continue };
            let mut settings = service.connect.sidecar_task.clone();
            // A proxy's admin listener and its ports are the host's.
            settings.config.network_mode = Some(NetworkMode::Host);
            all.push(Self { name, settings, mounts: &[], proxy_of: Some(service), native_of: None, is_isolated });
        }
        for task in &spec.tasks {
            let Task { name, driver, config, user, env, resources, kill_timeout, .. } = task.clone();
            all.push(Self {
                name: name.to_string(),
                settings: SidecarTask { driver, config, user, env, resources, kill_timeout },
                mounts: &task.volume_mounts,
                proxy_of: None,
                native_of: spec.services.iter().find(|service| service.native_task(spec) == Some(&name)),
                is_isolated: is_isolated || task.has_own_address(spec),
            });
        }
        all
    }

    pub(crate) fn cpu_mhz(&self) -> u32 {
        self.settings.resources.cpu.unwrap_or(if self.proxy_of.is_some() { 250 } else { 100 })
    }

    pub(crate) fn memory_mib(&self) -> u32 {
        self.settings.resources.memory.unwrap_or(if self.proxy_of.is_some() { 128 } else { 300 })
    }

    pub(crate) fn has_http_socket(&self, consul: &Endpoint) -> bool {
        self.native_of.is_some() && (self.is_isolated || consul.socket.is_some())
    }

    /// A proxy whose own arguments do not name the bootstrap may be no Envoy at all.
    pub(crate) fn reads_bootstrap(&self) -> bool {
        let names_it = |args: &Vec<String>| args.iter().any(|word| word.contains(BOOTSTRAP));
        self.proxy_of.is_some() && self.settings.config.args.as_ref().is_none_or(names_it)
    }

    /// Only a proxy in Docker gets its image from an `image` child.
    pub(crate) fn image_key(&self, group: &Group) -> Option<String> {
        let service = self.proxy_of?;
        (self.settings.driver == Driver::Docker).then(|| group.image(&service.name))
    }
}

pub(crate) fn check_drivers(spec: &WorkloadSpec, enabled: &[Driver]) -> Result<(), Fault> {
    let mut used = TaskSpec::all(spec).into_iter().map(|task| task.settings.driver);
    let Some(off) = used.find(|one| !enabled.contains(one)) else { return Ok(()) };
    Err(Fault::stalled(Reason::DriverDisabled, format!("the driver `{off}` is not switched on"))
        .with_hint(format!("Start the runner with `--driver {off}`")))
}
