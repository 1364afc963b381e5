//! The `docker` driver.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use bollard::auth::DockerCredentials;
use bollard::errors::Error;
use bollard::exec::StartExecResults;
use bollard::models::{
    ContainerCreateBody, ContainerInspectResponse, ContainerStateStatusEnum, ContainerSummary, ExecConfig, HostConfig,
    HostConfigLogConfig, Mount, MountType, PortBinding,
};
use bollard::query_parameters::{
    CreateContainerOptions, CreateImageOptions, ListContainersOptions, RemoveContainerOptions, StopContainerOptions,
};
use bollard::{API_DEFAULT_VERSION, Docker};
use futures::{FutureExt, StreamExt, TryStreamExt};
use pillion_oci::Credentials;
use pillion_schemas::kinds::Reference;
use pillion_schemas::kinds::workload::Driver;
use pillion_schemas::{Fault, Reason};
use secrecy::ExposeSecret;
use tokio::sync::{Mutex, OnceCell};

use super::{Exit, Instance, LOG_BYTES, PAUSE, PREFLIGHT, Script, ScriptOutput, State, kill_inside};
use crate::faults::driver_error;
use crate::group::{Group, RunnerDir};
use crate::settings::DockerArgs;
use crate::task::{Launch, Net};

const GROUP: &str = "pillion.group";
const WORKLOAD: &str = "pillion.workload";
const TASK: &str = "pillion.task";
const SIGNATURE: &str = "pillion.signature";
const TIMEOUT: Duration = Duration::from_secs(60);
const PULL_TIMEOUT: Duration = Duration::from_secs(15 * 60);

pub(crate) struct DockerDriver {
    settings: DockerArgs,
    client: OnceCell<Docker>,
    /// A second import would take the tag from an image that is in use.
    pub(super) import_lock: Mutex<()>,
    /// This is held while a preflight's container is in use, so that the garbage collector leaves it alone.
    pub(super) preflight_lock: Mutex<()>,
}

fn is_absent(error: &Error) -> bool {
    matches!(error, Error::DockerResponseServerError { status_code: 404, .. })
}

pub(super) fn unless_absent<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    result.map(Some).or_else(|error| if is_absent(&error) { Ok(None) } else { Err(error) })
}

impl DockerDriver {
    pub(crate) fn new(settings: DockerArgs) -> Self {
        Self { settings, client: OnceCell::new(), import_lock: Mutex::new(()), preflight_lock: Mutex::new(()) }
    }

    pub(super) fn fault(&self, error: Error) -> Fault {
        match error {
            Error::DockerResponseServerError { message, .. } | Error::DockerStreamError { error: message } => {
                driver_error(format!("Docker answered: {message}"))
            }
            other => {
                let message = format!("no answer from Docker at {}: {other}", self.settings.docker_host);
                Fault::awaited(Reason::DriverError, message)
                    .with_hint("Start Docker and let the runner use its socket, or correct `DOCKER_HOST`")
            }
        }
    }

    pub(super) async fn client(&self) -> Result<&Docker, Fault> {
        let connect = async || {
            let docker = Docker::connect_with_unix(&self.settings.docker_host, TIMEOUT.as_secs(), API_DEFAULT_VERSION)?;
            docker.negotiate_version().await
        };
        self.client.get_or_try_init(connect).await.map_err(|error| self.fault(error))
    }

    pub(super) async fn call<'a, T, F>(&'a self, request: impl FnOnce(&'a Docker) -> F) -> Result<T, Fault>
    where
        F: Future<Output = Result<T, Error>>,
    {
        request(self.client().await?).await.map_err(|error| self.fault(error))
    }

    async fn containers(&self, filters: &[(&str, &str)]) -> Result<Vec<ContainerSummary>, Fault> {
        let filters = Some(filters.iter().map(|&(name, value)| (name.into(), vec![value.into()])).collect());
        let options = ListContainersOptions { all: true, filters, ..Default::default() };
        self.call(|docker| docker.list_containers(Some(options))).await
    }

    pub(super) async fn list(&self, group: &Group) -> Result<BTreeMap<String, Instance>, Fault> {
        let containers = self.containers(&[("label", &format!("{GROUP}={}", group.id))]).await?;
        let mut all = BTreeMap::new();
        for id in containers.into_iter().filter_map(|container| container.id) {
            let container = self.call(|docker| docker.inspect_container(&id, None).map(unless_absent)).await?;
            all.extend(container.and_then(instance));
        }
        Ok(all)
    }

    /// Removes the containers of this runner's that never ran: a preflight's, and those of a group that `is_gone`.
    pub(crate) async fn remove_unstarted(
        &self,
        dir: &RunnerDir,
        is_gone: impl Fn(&Group) -> bool,
    ) -> Result<(), Fault> {
        let _guard = self.preflight_lock.lock().await;
        for container in self.containers(&[("label", GROUP), ("status", "created")]).await? {
            let (Some(id), Some(labels)) = (container.id, container.labels) else { continue };
            let Some(Ok(name)) = labels.get(WORKLOAD).map(|name| name.parse()) else { continue };
            let group = dir.group(&name);
            let is_preflight = labels.get(TASK).is_some_and(|task| task == PREFLIGHT);
            if labels.get(GROUP) == Some(&group.id) && (is_preflight || is_gone(&group)) {
                self.remove(&id, Duration::ZERO).await?;
            }
        }
        Ok(())
    }

    /// The same container is started again, so that its logs stay.
    pub(super) async fn start(&self, group: &Group, launch: &Launch, exists: bool) -> Result<(), Fault> {
        let name = group.container(&launch.task);
        if !exists {
            self.pull(launch.image.as_deref().unwrap_or_default()).await?;
            self.create(&name, definition(group, launch)).await?;
        }
        self.call(|docker| docker.start_container(&name, None)).await
    }

    pub(super) async fn create(&self, name: &str, definition: ContainerCreateBody) -> Result<(), Fault> {
        self.remove(name, Duration::ZERO).await?;
        let options = CreateContainerOptions { name: Some(name.into()), ..Default::default() };
        self.call(|docker| docker.create_container(Some(options), definition)).await.map(drop)
    }

    pub(crate) async fn has(&self, image: &str) -> Result<bool, Fault> {
        Ok(self.call(|docker| docker.inspect_image(image).map(unless_absent)).await?.is_some())
    }

    /// Pulls an image that the node does not have.
    pub(crate) async fn pull(&self, image: &str) -> Result<(), Fault> {
        if self.has(image).await? {
            return Ok(());
        }
        let failed = |reason, why: &str| Fault::stalled(reason, format!("cannot pull {image}: {why}"));
        let reference: Reference =
            image.parse().map_err(|invalid| failed(Reason::ImageNotFound, &format!("{invalid}")))?;
        let credentials = match pillion_oci::credentials(self.settings.docker_config.as_deref(), &reference).await {
            Err(pillion_oci::Error::Unknown(unknown)) => {
                return Err(failed(Reason::RegistryUnreachable, &unknown.cause));
            }
            found => found.ok().flatten().map(login),
        };
        // With no tag, the engine would pull every tag.
        let options = CreateImageOptions {
            from_image: Some(format!("{}/{}", reference.host, reference.path)),
            tag: Some(reference.version().into()),
            ..Default::default()
        };
        let pull = self.client().await?.create_image(Some(options), None, credentials).try_for_each(async |_| Ok(()));
        match tokio::time::timeout(PULL_TIMEOUT, pull).await {
            Ok(Ok(())) => Ok(()),
            Ok(Err(error)) if is_absent(&error) => Err(failed(Reason::ImageNotFound, self.fault(error).message())),
            Ok(Err(error)) => Err(failed(Reason::RegistryUnreachable, self.fault(error).message())),
            Err(_) => Err(failed(Reason::RegistryUnreachable, "it takes over 15 minutes")),
        }
    }

    pub(super) async fn remove(&self, name: &str, grace: Duration) -> Result<(), Fault> {
        let docker = self.client().await?.clone().with_timeout(TIMEOUT + grace);
        let stop = StopContainerOptions { t: Some(grace.as_millis().div_ceil(1000) as i32), signal: None };
        let remove = async {
            docker.stop_container(name, Some(stop)).await?;
            let with_its_volumes = RemoveContainerOptions { force: true, v: true, link: false };
            docker.remove_container(name, Some(with_its_volumes)).await
        };
        unless_absent(remove.await).map(drop).map_err(|error| self.fault(error))
    }

    pub(super) async fn wait(&self, name: &str) {
        if let Ok(docker) = self.client().await {
            docker.wait_container(name, None).next().await;
        }
    }

    pub(super) async fn run_script(&self, group: &Group, script: &Script) -> Result<ScriptOutput, Fault> {
        let (docker, mut output) = (self.client().await?, ScriptOutput::default());
        let name = group.container(&script.task);
        let config = ExecConfig {
            cmd: Some(script.words.clone()),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            ..Default::default()
        };
        let exec = docker.create_exec(&name, config).await.map_err(|error| self.fault(error))?.id;
        let run = async {
            if let StartExecResults::Attached { output: mut chunks, .. } = docker.start_exec(&exec, None).await? {
                while let Some(chunk) = chunks.try_next().await? {
                    output.push(chunk.as_ref());
                }
            }
            loop {
                match docker.inspect_exec(&exec).await?.exit_code {
                    Some(code) => return Ok(code),
                    None => tokio::time::sleep(Duration::from_millis(20)).await,
                }
            }
        };
        let in_time = tokio::time::timeout(script.timeout, run).await.ok();
        let code = in_time.transpose().map_err(|error| self.fault(error))?;
        // Docker has no call that kills an exec.
        if code.is_none()
            && let Ok(facts) = docker.inspect_exec(&exec).await
            && let Some((pid, container)) = facts.pid.zip(facts.container_id)
        {
            kill_inside(pid, &container);
        }
        Ok(ScriptOutput { code, ..output })
    }
}

fn login(credentials: Credentials) -> DockerCredentials {
    match credentials {
        Credentials::Identity(token) => {
            DockerCredentials { identitytoken: Some(token.expose_secret().into()), ..Default::default() }
        }
        Credentials::Basic(header) => {
            let pair = BASE64_STANDARD.decode(header.expose_secret().trim_start_matches("Basic ")).unwrap_or_default();
            let pair = String::from_utf8_lossy(&pair);
            let (username, password) = pair.split_once(':').map(|(user, secret)| (user.into(), secret.into())).unzip();
            DockerCredentials { username, password, ..Default::default() }
        }
    }
}

pub(super) fn labels(group: &Group, task: &str, signature: &str) -> HashMap<String, String> {
    let all = [(GROUP, group.id.as_str()), (WORKLOAD, group.name.as_str()), (TASK, task), (SIGNATURE, signature)];
    all.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

fn instance(container: ContainerInspectResponse) -> Option<(String, Instance)> {
    let (mut labels, facts) = (container.config?.labels?, container.state?);
    let networks = container.network_settings.and_then(|settings| settings.networks).unwrap_or_default();
    let state = match facts.status {
        _ if facts.running == Some(true) => {
            State::Running(networks.get("bridge").and_then(|bridge| bridge.ip_address.as_ref()?.parse().ok()))
        }
        Some(ContainerStateStatusEnum::CREATED) => State::Created,
        _ => State::Ended(Exit { code: facts.exit_code, is_out_of_memory: facts.oom_killed == Some(true) }),
    };
    Some((labels.remove(TASK)?, Instance { driver: Driver::Docker, signature: labels.remove(SIGNATURE)?, state }))
}

fn definition(group: &Group, launch: &Launch) -> ContainerCreateBody {
    let mut bindings = HashMap::<_, Option<Vec<_>>>::new();
    let network = match &launch.network {
        Net::Host => "host".into(),
        Net::Group => format!("container:{}", group.container(PAUSE)),
        Net::DockerBridge(ports) => {
            for (port, protocol) in ports.iter().flat_map(|port| [(port, "tcp"), (port, "udp")]) {
                let binding =
                    PortBinding { host_ip: Some(port.ip.to_string()), host_port: Some(port.port.to_string()) };
                bindings.entry(format!("{}/{protocol}", port.to)).or_default().get_or_insert_default().push(binding);
            }
            "bridge".into()
        }
    };
    // Unlike `Binds`, `Mounts` fail if the source is missing, and take any character in a path.
    let mounts = launch.mounts.iter().map(|mount| Mount {
        typ: Some(MountType::BIND),
        source: Some(mount.source.clone()),
        target: Some(mount.target.clone()),
        read_only: Some(mount.read_only),
        ..Default::default()
    });
    let memory = i64::from(launch.memory) << 20;
    let log_files = [("max-size".into(), LOG_BYTES.to_string()), ("max-file".into(), "2".into())];
    ContainerCreateBody {
        image: launch.image.clone(),
        entrypoint: launch.entrypoint.clone(),
        cmd: Some(launch.command.clone()).filter(|command| !command.is_empty()),
        env: Some(launch.env.iter().map(|(name, value)| format!("{name}={value}")).collect()),
        user: launch.user.clone(),
        labels: Some(labels(group, &launch.task, &launch.signature())),
        exposed_ports: Some(bindings.keys().cloned().collect()),
        host_config: Some(HostConfig {
            network_mode: Some(network),
            port_bindings: Some(bindings),
            mounts: Some(mounts.collect()),
            memory: Some(memory),
            memory_swap: Some(memory),
            cpu_shares: Some(launch.cpu.into()),
            cap_drop: Some(vec!["NET_RAW".into()]),
            log_config: Some(HostConfigLogConfig { typ: Some("json-file".into()), config: Some(log_files.into()) }),
            ..Default::default()
        }),
        ..Default::default()
    }
}
