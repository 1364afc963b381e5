//! The `docker` driver.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use bollard::auth::DockerCredentials;
use bollard::errors::Error;
use bollard::exec::StartExecResults;
use bollard::models::{
    ContainerCreateBody, ContainerInspectResponse, ContainerStateStatusEnum, ExecConfig, HostConfig,
    HostConfigLogConfig, Mount, MountType, PortBinding,
};
use bollard::query_parameters::{
    CreateContainerOptions, CreateImageOptions, ListContainersOptions, LogsOptions, RemoveContainerOptions,
    StopContainerOptions,
};
use bollard::{API_DEFAULT_VERSION, Docker};
use futures::{StreamExt, TryStreamExt};
use pillion_oci::Credentials;
use pillion_schemas::kinds::Reference;
use pillion_schemas::kinds::workload::Driver;
use pillion_schemas::{Fault, Reason};
use secrecy::ExposeSecret;
use tokio::sync::{Mutex, OnceCell};

use super::{Exit, HOLDER, Instance, LOG_BYTES, Ran, State, TRIAL, Tail, holder, kill_inside};
use crate::group::{Group, Home};
use crate::launch::{Launch, Net};
use crate::settings::DockerArgs;

const GROUP: &str = "pillion.group";
const WORKLOAD: &str = "pillion.workload";
const TASK: &str = "pillion.task";
const SIGNATURE: &str = "pillion.signature";
const TIMEOUT: Duration = Duration::from_secs(60);
const PULL_TIMEOUT: Duration = Duration::from_secs(15 * 60);

pub(crate) struct Engine {
    settings: DockerArgs,
    client: OnceCell<Docker>,
    /// A second import would take the tag from an image that is in use.
    importing: Mutex<()>,
    /// Held for as long as a trial's container is in use.
    pub(super) trying: Mutex<()>,
}

fn is_absent(error: &Error) -> bool {
    matches!(error, Error::DockerResponseServerError { status_code: 404, .. })
}

pub(super) fn unless_absent<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    result.map(Some).or_else(|error| if is_absent(&error) { Ok(None) } else { Err(error) })
}

impl Engine {
    pub(crate) fn new(settings: DockerArgs) -> Self {
        Self { settings, client: OnceCell::new(), importing: Mutex::new(()), trying: Mutex::new(()) }
    }

    pub(super) fn fault(&self, error: Error) -> Fault {
        match error {
            Error::DockerResponseServerError { message, .. } | Error::DockerStreamError { error: message } => {
                Fault::stalled(Reason::DriverError, format!("Docker answered: {message}"))
            }
            other => Fault::awaited(
                Reason::DriverError,
                format!("no answer from Docker at {}: {other}", self.settings.docker_host),
            )
            .with_hint("Start Docker and let the runner use its socket, or correct `DOCKER_HOST`"),
        }
    }

    pub(super) async fn client(&self) -> Result<&Docker, Fault> {
        let connect = async || {
            Docker::connect_with_unix(&self.settings.docker_host, TIMEOUT.as_secs(), API_DEFAULT_VERSION)?
                .negotiate_version()
                .await
        };
        self.client.get_or_try_init(connect).await.map_err(|error| self.fault(error))
    }

    pub(super) async fn list(&self, group: &Group) -> Result<BTreeMap<String, Instance>, Fault> {
        let (docker, mut all) = (self.client().await?, BTreeMap::new());
        let filters = Some([("label".into(), vec![format!("{GROUP}={}", group.id)])].into());
        let listed =
            docker.list_containers(Some(ListContainersOptions { all: true, filters, ..Default::default() })).await;
        for id in listed.map_err(|error| self.fault(error))?.into_iter().filter_map(|container| container.id) {
            all.extend(
                unless_absent(docker.inspect_container(&id, None).await)
                    .map_err(|error| self.fault(error))?
                    .and_then(instance),
            );
        }
        Ok(all)
    }

    /// Removes the containers of this runner's that never ran: a trial's, and those of a group that `is_gone`.
    pub(crate) async fn remove_unstarted(&self, home: &Home, is_gone: impl Fn(&Group) -> bool) -> Result<(), Fault> {
        let (docker, _alone) = (self.client().await?, self.trying.lock().await);
        let filters = Some([("label".into(), vec![GROUP.into()]), ("status".into(), vec!["created".into()])].into());
        let listed =
            docker.list_containers(Some(ListContainersOptions { all: true, filters, ..Default::default() })).await;
        for container in listed.map_err(|error| self.fault(error))? {
            let labels = container.labels.unwrap_or_default();
            let group = labels.get(WORKLOAD).and_then(|name| name.parse().ok()).map(|name| home.group(&name));
            let is_stray = group.is_some_and(|group| {
                labels.get(GROUP) == Some(&group.id)
                    && (is_gone(&group) || labels.get(TASK).is_some_and(|task| task == TRIAL))
            });
            if let Some(id) = container.id.filter(|_| is_stray) {
                self.remove(&id, Duration::ZERO).await?;
            }
        }
        Ok(())
    }

    /// The same container is started again, so that its logs stay.
    pub(super) async fn start(&self, group: &Group, launch: &Launch, exists: bool) -> Result<(), Fault> {
        let name = group.container(&launch.task);
        if !exists {
            self.fetch(launch.image.as_deref().unwrap_or_default()).await?;
            self.create(&name, definition(group, launch)).await?;
        }
        self.client().await?.start_container(&name, None).await.map_err(|error| self.fault(error))
    }

    pub(super) async fn create(&self, name: &str, definition: ContainerCreateBody) -> Result<(), Fault> {
        self.remove(name, Duration::ZERO).await?;
        let options = CreateContainerOptions { name: Some(name.into()), ..Default::default() };
        self.client()
            .await?
            .create_container(Some(options), definition)
            .await
            .map(drop)
            .map_err(|error| self.fault(error))
    }

    pub(crate) async fn has(&self, image: &str) -> Result<bool, Fault> {
        Ok(unless_absent(self.client().await?.inspect_image(image).await).map_err(|error| self.fault(error))?.is_some())
    }

    /// Pulls an image that the node does not have.
    pub(crate) async fn fetch(&self, image: &str) -> Result<(), Fault> {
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
            Ok(Err(error)) => Err(failed(
                if is_absent(&error) { Reason::ImageNotFound } else { Reason::RegistryUnreachable },
                self.fault(error).message(),
            )),
            Err(_) => Err(failed(Reason::RegistryUnreachable, "it takes over 15 minutes")),
        }
    }

    /// Starts the container that holds the group's network, and returns its process id.
    pub(crate) async fn hold_network(&self, group: &Group) -> Result<i64, Fault> {
        let (docker, name) = (self.client().await?, group.container(HOLDER));
        let alone = self.importing.lock().await;
        if !self.has(holder::IMAGE).await? {
            let layer = holder::layer().map_err(|error| Fault::stalled(Reason::Unsupported, error.to_string()))?;
            let options = CreateImageOptions {
                from_src: Some("-".into()),
                repo: Some(holder::IMAGE.into()),
                ..Default::default()
            };
            let import = docker.create_image(Some(options), Some(bollard::body_full(layer.into())), None);
            import.try_for_each(async |_| Ok(())).await.map_err(|error| self.fault(error))?;
        }
        drop(alone);
        let host = HostConfig {
            network_mode: Some("none".into()),
            cap_drop: Some(vec!["ALL".into()]),
            readonly_rootfs: Some(true),
            ..Default::default()
        };
        let definition = ContainerCreateBody {
            image: Some(holder::IMAGE.into()),
            cmd: Some(vec![holder::PROGRAM.into()]),
            user: Some("65534:65534".into()),
            stop_signal: Some("SIGKILL".into()),
            labels: Some(labels(group, HOLDER, String::new())),
            host_config: Some(host),
            ..Default::default()
        };
        self.create(&name, definition).await?;
        let started =
            async { docker.start_container(&name, None).await.and(docker.inspect_container(&name, None).await) };
        let pid =
            started.await.map_err(|error| self.fault(error))?.state.and_then(|state| state.pid).filter(|pid| *pid > 0);
        pid.ok_or_else(|| Fault::stalled(Reason::DriverError, format!("the container {name} ended at once")))
    }

    pub(super) async fn remove(&self, name: &str, patience: Duration) -> Result<(), Fault> {
        let docker = self.client().await?.clone().with_timeout(TIMEOUT + patience);
        let stop = StopContainerOptions { t: Some(patience.as_millis().div_ceil(1000) as i32), signal: None };
        if unless_absent(docker.stop_container(name, Some(stop)).await).map_err(|error| self.fault(error))?.is_some() {
            let with_its_volumes = RemoveContainerOptions { force: true, v: true, link: false };
            unless_absent(docker.remove_container(name, Some(with_its_volumes)).await)
                .map_err(|error| self.fault(error))?;
        }
        Ok(())
    }

    pub(super) async fn wait(&self, name: &str) {
        if let Ok(docker) = self.client().await {
            docker.wait_container(name, None).next().await;
        }
    }

    pub(super) async fn run_inside(&self, name: &str, command: &[String], timeout: Duration) -> Result<Ran, Fault> {
        let (docker, mut tail) = (self.client().await?, Tail::default());
        let config = ExecConfig {
            cmd: Some(command.into()),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            ..Default::default()
        };
        let exec = docker.create_exec(name, config).await.map_err(|error| self.fault(error))?.id;
        let run = async {
            if let StartExecResults::Attached { mut output, .. } = docker.start_exec(&exec, None).await? {
                while let Some(chunk) = output.try_next().await? {
                    tail.push(chunk.as_ref());
                }
            }
            loop {
                match docker.inspect_exec(&exec).await?.exit_code {
                    Some(code) => return Ok(code),
                    None => tokio::time::sleep(Duration::from_millis(20)).await,
                }
            }
        };
        let code = tokio::time::timeout(timeout, run).await.ok().transpose().map_err(|error| self.fault(error))?;
        // The engine has no call for this.
        if code.is_none()
            && let Ok(facts) = docker.inspect_exec(&exec).await
            && let Some((pid, container)) = facts.pid.zip(facts.container_id)
        {
            kill_inside(pid, &container);
        }
        Ok(Ran { code, output: tail })
    }

    pub(crate) async fn logs(&self, name: &str) -> Result<Vec<u8>, Fault> {
        let lines =
            self.client().await?.logs(name, Some(LogsOptions { stdout: true, stderr: true, ..Default::default() }));
        lines.map_ok(|line| line.as_ref().to_vec()).try_concat().await.map_err(|error| self.fault(error))
    }
}

fn login(credentials: Credentials) -> DockerCredentials {
    match credentials {
        Credentials::Identity(token) => {
            DockerCredentials { identitytoken: Some(token.expose_secret().into()), ..Default::default() }
        }
        Credentials::Basic(header) => {
            let pair = BASE64_STANDARD.decode(header.expose_secret().trim_start_matches("Basic ")).unwrap_or_default();
            let (username, password) = String::from_utf8_lossy(&pair)
                .split_once(':')
                .map(|(user, password)| (user.into(), password.into()))
                .unzip();
            DockerCredentials { username, password, ..Default::default() }
        }
    }
}

pub(super) fn labels(group: &Group, task: &str, signature: String) -> HashMap<String, String> {
    let all =
        [(GROUP, group.id.clone()), (WORKLOAD, group.name.to_string()), (TASK, task.into()), (SIGNATURE, signature)];
    all.into_iter().map(|(name, value)| (name.into(), value)).collect()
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
        Net::Group => format!("container:{}", group.container(HOLDER)),
        Net::Engine(ports) => {
            for (port, protocol) in ports.iter().flat_map(|port| [(port, "tcp"), (port, "udp")]) {
                let binding =
                    PortBinding { host_ip: Some(port.ip.to_string()), host_port: Some(port.port.to_string()) };
                bindings.entry(format!("{}/{protocol}", port.to)).or_default().get_or_insert_default().push(binding);
            }
            "bridge".into()
        }
    };
    // Unlike `Binds`, these fail if the source is missing, and take any character in a path.
    let mounts = launch.mounts.iter().map(|mount| Mount {
        typ: Some(MountType::BIND),
        source: Some(mount.source.clone()),
        target: Some(mount.target.clone()),
        read_only: Some(mount.read_only),
        ..Default::default()
    });
    let (memory, log_files) =
        (i64::from(launch.memory) << 20, [("max-size".into(), LOG_BYTES.to_string()), ("max-file".into(), "2".into())]);
    ContainerCreateBody {
        image: launch.image.clone(),
        entrypoint: launch.entrypoint.clone(),
        cmd: Some(launch.command.clone()).filter(|command| !command.is_empty()),
        env: Some(launch.env.iter().map(|(name, value)| format!("{name}={value}")).collect()),
        user: launch.user.clone(),
        labels: Some(labels(group, &launch.task, launch.signature())),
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
