//! All that a driver needs to start a task, from the spec and from what the parts have answered. No I/O.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use pillion_consul::Endpoint;
use pillion_schemas::kinds::workload::{
    Config, Driver, Mapping, NetworkMode, Resources, Service, SidecarTask, Task, VolumeMount, WorkloadSpec,
};
use pillion_schemas::{Fault, Reason};
use serde::Serialize;

use crate::environment::interpolate;
use crate::group::short_hash;
use crate::memory::{Memory, Standing};
use crate::registration::Place;

pub(crate) const SOCKETS: &str = "/alloc/tmp";
pub(crate) const GRPC_SOCKET: &str = "/alloc/tmp/consul_grpc.sock";
pub(crate) const HTTP_SOCKET: &str = "/alloc/tmp/consul_http.sock";
pub(crate) const BOOTSTRAP: &str = "envoy_bootstrap.json";
pub(crate) const TOKEN: &str = "consul_token";
pub(crate) const KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// A task of the spec's, or one that is injected for a service.
pub(crate) struct Member<'a> {
    pub(crate) name: String,
    pub(crate) settings: SidecarTask,
    pub(crate) mounts: &'a [VolumeMount],
    pub(crate) proxy_of: Option<&'a Service>,
    pub(crate) native_of: Option<&'a Service>,
    /// Whether its network namespace is another than the host's.
    pub(crate) is_isolated: bool,
}

/// Proxies first, as they start.
pub(crate) fn members(spec: &WorkloadSpec) -> Vec<Member<'_>> {
    let is_isolated = spec.network.is_isolated();
    let proxies = spec.services.iter().filter_map(|service| {
        let mut settings = service.connect.sidecar_task.clone();
        // Its admin listener and its ports are the host's.
        settings.config.network_mode = Some(NetworkMode::Host);
        Some(Member {
            name: service.proxy_name()?,
            settings,
            mounts: &[],
            proxy_of: Some(service),
            native_of: None,
            is_isolated,
        })
    });
    let own = spec.tasks.iter().map(|task| {
        let Task { name, driver, config, user, env, resources, kill_timeout, .. } = task.clone();
        Member {
            native_of: spec.services.iter().find(|service| service.native_task(spec) == Some(&name)),
            name: name.to_string(),
            settings: SidecarTask { driver, config, user, env, resources, kill_timeout },
            mounts: &task.volume_mounts,
            proxy_of: None,
            is_isolated: is_isolated || task.has_own_address(spec),
        }
    });
    proxies.chain(own).collect()
}

/// Of the [`members`], in their order.
pub(crate) fn drivers(spec: &WorkloadSpec) -> impl Iterator<Item = Driver> {
    let proxies = spec.services.iter().filter(|service| service.proxy_name().is_some());
    proxies.map(|service| service.connect.sidecar_task.driver).chain(spec.tasks.iter().map(|task| task.driver))
}

pub(crate) fn check_drivers(spec: &WorkloadSpec, switched_on: &[Driver]) -> Result<(), Fault> {
    let Some(off) = drivers(spec).find(|driver| !switched_on.contains(driver)) else { return Ok(()) };
    Err(Fault::stalled(Reason::DriverDisabled, format!("the driver `{off}` is not switched on"))
        .with_hint(format!("Start the runner with `--driver {off}`")))
}

/// Its hash tells whether a running task is still the one that is wanted. So a field that is added must be left out
/// of that while it has its default, or an upgrade would restart every task.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Launch {
    pub(crate) task: String,
    pub(crate) driver: Driver,
    pub(crate) image: Option<String>,
    pub(crate) entrypoint: Option<Vec<String>>,
    /// With none, the image's own.
    pub(crate) command: Vec<String>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) user: Option<String>,
    pub(crate) cpu: u32,
    pub(crate) memory: u32,
    pub(crate) mounts: Vec<Mount>,
    pub(crate) network: Net,
    /// Envoy reads its bootstrap only at start.
    bootstrap: Option<String>,
    #[serde(skip)]
    pub(crate) kill_timeout: Duration,
    /// By claim.
    #[serde(skip)]
    pub(crate) volumes: BTreeMap<String, PathBuf>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Mount {
    pub(crate) source: String,
    pub(crate) target: String,
    pub(crate) read_only: bool,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) enum Net {
    Host,
    Group,
    /// Docker's own bridge.
    Engine(Vec<Mapping>),
}

impl Launch {
    pub(crate) fn signature(&self) -> String {
        short_hash(self)
    }
}

impl Member<'_> {
    /// In MHz and MiB.
    pub(crate) fn resources(&self) -> (u32, u32) {
        let (Resources { cpu, memory }, is_proxy) = (self.settings.resources, self.proxy_of.is_some());
        (cpu.unwrap_or(if is_proxy { 250 } else { 100 }), memory.unwrap_or(if is_proxy { 128 } else { 300 }))
    }

    /// Whether it reaches Consul's HTTP API through the socket.
    pub(crate) fn has_http_socket(&self, consul: &Endpoint) -> bool {
        self.native_of.is_some() && (self.is_isolated || consul.socket.is_some())
    }

    /// `None` until its parts have answered.
    pub(crate) fn launch(
        &self,
        place: &Place<'_>,
        memory: &Memory,
        node: &Standing,
        consul: &Endpoint,
    ) -> Option<Launch> {
        let (group, SidecarTask { driver, config, user, kill_timeout, .. }) = (place.group, &self.settings);
        let (directory, env) = (group.task_directory(&self.name), self.environment(place, consul));
        let mount = |source: PathBuf, target: &str, read_only| Mount {
            source: source.display().to_string(),
            target: target.into(),
            read_only,
        };
        let mut mounts = vec![
            mount(group.directory.join("alloc"), "/alloc", false),
            mount(group.sockets(), SOCKETS, true),
            mount(directory.join("local"), "/local", false),
            mount(directory.join("secrets"), "/secrets", true),
            mount(directory.join("resolv.conf"), "/etc/resolv.conf", true),
        ];
        let mut volumes = BTreeMap::new();
        for VolumeMount { volume, destination, read_only } in self.mounts {
            let volume = place.spec.volumes.get(volume)?;
            let path = PathBuf::from(memory.result(&group.claim(volume), "path")?);
            mounts.push(mount(path.clone(), destination, *read_only || volume.read_only));
            volumes.insert(group.claim(volume), path);
        }
        let (mut image, mut bootstrap, mut args) =
            (config.image.as_ref().map(ToString::to_string), None, config.args.clone());
        if let Some(service) = self.proxy_of {
            bootstrap = Some(memory.result(&group.part("proxy", &service.name), "sha256")?.into());
            if *driver == Driver::Docker {
                image = Some(memory.result(&group.part("image", &service.name), "image")?.into());
            }
            let meta = |key: &str, usual| node.meta.get(key).map_or(usual, String::as_str);
            // Left alone, Envoy starts a thread for each core, however many Envoys there are.
            let (level, threads) = (meta("connect.log_level", "info"), meta("connect.proxy_concurrency", "1"));
            args.get_or_insert_with(|| {
                ["-c", &format!("/secrets/{BOOTSTRAP}"), "-l", level, "--concurrency", threads, "--disable-hot-restart"]
                    .map(Into::into)
                    .into()
            });
        }
        let filled = |texts: &mut dyn Iterator<Item = &String>| texts.map(|text| interpolate(text, &env)).collect();
        let (cpu, memory) = self.resources();
        Some(Launch {
            task: self.name.clone(),
            driver: *driver,
            entrypoint: config.entrypoint.as_ref().map(|words| filled(&mut words.iter())),
            command: filled(&mut config.command.iter().chain(args.iter().flatten())),
            user: user.clone(),
            network: self.network(place, config),
            kill_timeout: kill_timeout.map_or(KILL_TIMEOUT, |span| span.0),
            image,
            env,
            cpu,
            memory,
            mounts,
            bootstrap,
            volumes,
        })
    }

    fn network(&self, place: &Place<'_>, config: &Config) -> Net {
        match (place.spec.network.is_isolated(), self.is_isolated) {
            (true, _) => Net::Group,
            (false, true) => {
                Net::Engine(config.ports.iter().filter_map(|label| place.ports.get(label.as_str()).copied()).collect())
            }
            (false, false) => Net::Host,
        }
    }
}
