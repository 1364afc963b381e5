//! A launch is all that a driver needs to start a task. It follows from the spec and the children's results, with no I/O.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use pillion_schemas::kinds::workload::{Driver, Mapping, SidecarTask, VolumeMount};
use serde::Serialize;

use super::{BOOTSTRAP, TaskSpec, interpolate};
use crate::group::{SOCKETS, short_hash};
use crate::record::{GroupRecord, NodeFacts, TaskRecord};
use crate::registration::Placement;

pub(crate) const KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// The hash of a launch tells whether a running task is still the one that is wanted. So no serialized name may change,
/// and a new field must be skipped while it has its default, or an upgrade would restart every task.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Launch {
    pub(crate) task: String,
    pub(crate) driver: Driver,
    pub(crate) image: Option<String>,
    pub(crate) entrypoint: Option<Vec<String>>,
    /// An empty command leaves the image's own in force.
    pub(crate) command: Vec<String>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) user: Option<String>,
    pub(crate) cpu: u32,
    pub(crate) memory: u32,
    pub(crate) mounts: Vec<Mount>,
    pub(crate) network: Net,
    /// The bootstrap's hash is here because Envoy reads the file only at start.
    bootstrap: Option<String>,
    #[serde(skip)]
    pub(crate) kill_timeout: Duration,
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
    #[serde(rename = "Engine")]
    DockerBridge(Vec<Mapping>),
}

impl Launch {
    pub(crate) fn signature(&self) -> String {
        short_hash(self)
    }

    /// Returns the record of a task that has yet to be started.
    pub(crate) fn record(&self, is_proxy: bool) -> TaskRecord {
        let Self { driver, kill_timeout, volumes, .. } = self.clone();
        TaskRecord {
            driver,
            signature: self.signature(),
            is_proxy,
            is_relayed: is_proxy,
            kill_timeout,
            volumes,
            ..TaskRecord::default()
        }
    }
}

impl TaskSpec<'_> {
    /// Returns `None` until the children that the task needs have answered.
    pub(crate) fn launch(&self, place: &Placement<'_>, record: &GroupRecord) -> Option<Launch> {
        let SidecarTask { driver, config, user, kill_timeout, .. } = &self.settings;
        let (group, directory) = (place.group, place.group.task_directory(&self.name));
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
            let path = PathBuf::from(record.result(&group.claim(volume), "path")?);
            mounts.push(mount(path.clone(), destination, *read_only || volume.read_only));
            volumes.insert(group.claim(volume), path);
        }
        let image = match self.image_key(group) {
            Some(key) => Some(record.result(&key, "image")?.into()),
            None => config.image.as_ref().map(ToString::to_string),
        };
        let bootstrap = match self.proxy_of {
            Some(service) => Some(record.result(&group.proxy(&service.name), "sha256")?.into()),
            None => None,
        };
        let env = self.environment(place);
        let fill = |word: &String| interpolate(word, &env);
        Some(Launch {
            task: self.name.clone(),
            driver: *driver,
            image,
            entrypoint: config.entrypoint.as_ref().map(|words| words.iter().map(fill).collect()),
            command: self.command(place.node).iter().map(fill).collect(),
            env,
            user: user.clone(),
            cpu: self.cpu_mhz(),
            memory: self.memory_mib(),
            mounts,
            network: self.network(place),
            bootstrap,
            kill_timeout: kill_timeout.map_or(KILL_TIMEOUT, |span| span.0),
            volumes,
        })
    }

    /// Returns the command and its arguments, before their variables are filled in.
    pub(crate) fn command(&self, node: &NodeFacts) -> Vec<String> {
        let config = &self.settings.config;
        let mut words = Vec::from_iter(config.command.iter().chain(config.args.iter().flatten()).cloned());
        if self.proxy_of.is_some() && config.args.is_none() {
            let meta = |key: &str, default| node.meta.get(key).map_or(default, String::as_str);
            // Left alone, Envoy starts a thread for each core, however many Envoys there are.
            let (level, threads) = (meta("connect.log_level", "info"), meta("connect.proxy_concurrency", "1"));
            let path = format!("/secrets/{BOOTSTRAP}");
            let args = ["-c", &path, "-l", level, "--concurrency", threads, "--disable-hot-restart"];
            words.extend(args.map(String::from));
        }
        words
    }

    fn network(&self, place: &Placement<'_>) -> Net {
        let mapped = self.settings.config.ports.iter().filter_map(|label| place.ports.get(label.as_str()).copied());
        match (place.spec.network.is_isolated(), self.is_isolated) {
            (true, _) => Net::Group,
            (false, true) => Net::DockerBridge(mapped.collect()),
            (false, false) => Net::Host,
        }
    }
}
