//! Runs `deploy/compose.yaml`, with the credentials, directories and images that it needs. Start at [`Stack::up`].
#![doc(hidden)]

mod consul;
mod credentials;
pub mod docker;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use pillion_local::provision::{CONSUL, NATS_NEWEST};
use pillion_sys::mounts;
use rustix::mount::{MountPropagationFlags, mount_bind, mount_change};
use tokio::process::Command;

use credentials::{Credentials, UserPermissions, make_directory};
use docker::{docker, output_of};

const DIRECTORIES: [&str; 5] = ["groups", "volumes", "proxies", "secrets", "credentials"];
const RETRY_TIMEOUT: Duration = Duration::from_secs(120);

/// Each pair is a user's name, and the arguments of `pillion permissions` for it.
pub const USERS: [(&str, &str); 12] = [
    ("resolver", "resolver"),
    ("ingress", "ingress --datacenter dc1 --entries --consul-version 1.8.7"),
    ("csi-controller", "csi-controller --plugin dir"),
    ("rollout", "rollout"),
    ("monitor", "monitor"),
    ("node", "node --node dev"),
    ("bootstrap", "bootstrap --node dev"),
    ("csi-node", "csi-node --node dev --plugin dir"),
    ("workload", "workload --node dev"),
    ("subscriber", "subscriber"),
    ("publisher", "publisher"),
    ("admin", "admin"),
];

#[derive(Clone)]
pub struct Stack {
    pub project: String,
    /// This path must be absolute, with no links in it.
    pub directory: PathBuf,
    /// The compose file comes first, and then any that add to it.
    pub files: Vec<PathBuf>,
    pub tag: String,
    /// If this is set, the workload runner runs, whatever `COMPOSE_PROFILES` says.
    pub runs_workloads: bool,
    pub nats_ports: [u16; 3],
    pub consul_port: u16,
    /// The users have the form of [`USERS`]. One with no arguments may do anything.
    pub users: Vec<(&'static str, &'static str)>,
}

impl Stack {
    pub fn compose(&self) -> std::process::Command {
        let mut command = docker::compose();
        command
            .args(["--project-name", &self.project])
            .env("PILLION_STACK", &self.directory)
            .env("PILLION_TAG", &self.tag);
        command.envs(self.runs_workloads.then_some(("COMPOSE_PROFILES", "workload")));
        for file in &self.files {
            command.arg("--file").arg(file);
        }
        let ports = self.nats_ports.into_iter().chain([self.consul_port]).map(|port| port.to_string());
        command.envs(["NATS_PORT_1", "NATS_PORT_2", "NATS_PORT_3", "CONSUL_PORT"].into_iter().zip(ports));
        command
    }

    async fn run(&self, arguments: &str) -> anyhow::Result<String> {
        output_of(Command::from(self.compose()).args(arguments.split(' ')), b"").await
    }

    /// Returns the variables with which the command line, on the host, is `user`.
    pub fn variables(&self, user: &str) -> [(&'static str, String); 3] {
        let file = |name| self.credentials(user).join(name).display().to_string();
        let urls = self.nats_ports.map(|port| format!("tls://127.0.0.1:{port}")).join(",");
        [("NATS_URL", urls), ("NATS_CA", file("ca.pem")), ("NATS_NKEY", file("nats.nk"))]
    }

    pub fn credentials(&self, user: &str) -> PathBuf {
        self.directory.join("credentials").join(user)
    }

    /// Returns once every service is ready. `report` is told of each stage.
    pub async fn up(&self, report: impl Fn(&str)) -> anyhow::Result<()> {
        report("making credentials");
        let cli = format!("pillion-cli:{}", self.tag);
        docker(&["image", "inspect", &cli]).await.with_context(|| format!("there is no {cli}; run `just images`"))?;
        self.make_directories()?;
        let permissions = async |&(name, role): &(&'static str, &str)| {
            let words = format!("run --rm --network none {cli} permissions {role} --output json");
            let printed =
                if role.is_empty() { "null".into() } else { docker(&Vec::from_iter(words.split(' '))).await? };
            anyhow::Ok((name, serde_json::from_str::<Option<UserPermissions>>(&printed)?))
        };
        let users = futures::future::try_join_all(self.users.iter().map(permissions)).await?;
        let credentials = Credentials(self.directory.join("credentials"));
        credentials.for_nats(&users)?;
        let consul = consul::Admin { port: self.consul_port, token: credentials.for_consul()? };

        report("starting NATS and Consul");
        docker::import("pillion-stack-nats", "nats-server", || NATS_NEWEST.find()).await?;
        docker::import("pillion-stack-consul", "consul", || CONSUL.find()).await?;
        let was_running = !self.run("ps -q nats-1").await?.is_empty();
        self.run("up -d nats-1 nats-2 nats-3 consul").await?;
        if was_running {
            // A reload makes the servers read the users again. Compose's own `kill` would also keep them from ever restarting.
            for (_, id) in self.containers().await?.iter().filter(|(service, _)| service.starts_with("nats-")) {
                docker(&["exec", id, "nats-server", "--signal", "reload=1"]).await?;
            }
        }
        for (user, permissions) in users.iter().filter_map(|(user, permissions)| Some((user, permissions.as_ref()?))) {
            if !permissions.consul.is_empty() {
                let secret = credentials.consul_token(user)?;
                retry("Consul", async || consul.grant(user, &secret, &permissions.consul).await).await?;
            }
        }
        retry("`pillion setup`", async || self.run("run --rm -T admin setup --replicas 3").await.map(drop)).await?;

        report("starting the services");
        self.run("up -d").await?;
        retry("the services", async || self.check_health().await).await
    }

    /// This file says that the directory is ours to close to others, and to remove.
    fn marker_file(&self) -> PathBuf {
        self.directory.join(".pillion-stack")
    }

    fn make_directories(&self) -> anyhow::Result<()> {
        let is_empty = std::fs::read_dir(&self.directory).map_or(true, |mut entries| entries.next().is_none());
        let shown = self.directory.display();
        ensure!(
            is_empty || self.marker_file().exists(),
            "{shown} holds other things; set PILLION_STACK to a new directory"
        );
        make_directory(&self.directory, 0o700)?;
        std::fs::write(self.marker_file(), "")?;
        for name in DIRECTORIES {
            make_directory(&self.directory.join(name), 0o755)?;
        }
        let needs_root = "the stack needs root, to share the CSI plugin's mounts with the host";
        std::os::unix::fs::chown(self.directory.join("proxies"), Some(65532), Some(65532)).context(needs_root)?;
        let volumes = self.directory.join("volumes");
        if !mounts::under(&volumes)?.contains(&volumes) {
            mount_bind(&volumes, &volumes).context(needs_root)?;
            // The mount first leaves its parent's peer group, or every mount in it would show twice.
            mount_change(&volumes, MountPropagationFlags::PRIVATE)?;
        }
        Ok(mount_change(&volumes, MountPropagationFlags::SHARED)?)
    }

    /// Lists each service's name, and its container's id.
    pub async fn containers(&self) -> anyhow::Result<Vec<(String, String)>> {
        let filter = format!("label=com.docker.compose.project={}", self.project);
        let format = r#"{{.Label "com.docker.compose.service"}} {{.ID}}"#;
        let lines = docker(&["ps", "--all", "--filter", &filter, "--format", format]).await?;
        Ok(lines.lines().filter_map(|line| line.split_once(' ')).map(|(name, id)| (name.into(), id.into())).collect())
    }

    async fn check_health(&self) -> anyhow::Result<()> {
        let format = r#"{{.Name}} {{.State.Status}}{{with index .State "Health"}} {{.Status}}{{end}}"#;
        let ids = self.containers().await?.into_iter().map(|(_, id)| id);
        let states =
            docker(&Vec::from_iter(["inspect", "--format", format].map(String::from).into_iter().chain(ids))).await?;
        let unhealthy: Vec<_> =
            states.lines().filter(|line| !line.ends_with(" running") && !line.ends_with(" running healthy")).collect();
        ensure!(unhealthy.is_empty(), "{}; see `just compose logs`", unhealthy.join(", "));
        Ok(())
    }

    /// Tasks' containers outlive the runner, and are known by the directories that they have mounted.
    fn remove_tasks(&self) -> anyhow::Result<()> {
        let docker = |arguments: &[&str]| std::process::Command::new("docker").args(arguments).output();
        let format = "{{.ID}} {{.Mounts}}";
        let listed = docker(&["ps", "--all", "--no-trunc", "--filter", "label=pillion.group", "--format", format])?;
        let ours = format!("{}/groups/", self.directory.display());
        for line in String::from_utf8_lossy(&listed.stdout).lines().filter(|line| line.contains(&ours)) {
            docker(&["rm", "--force", line.split(' ').next().unwrap_or_default()])?;
        }
        Ok(())
    }

    /// Removes the containers, and all that they stored.
    pub fn down(&self) -> anyhow::Result<()> {
        let ended = self
            .compose()
            .env("COMPOSE_PROFILES", "workload")
            .args(["down", "--volumes", "--remove-orphans", "--timeout", "3"])
            .output()?;
        ensure!(ended.status.success(), "compose failed: {}", String::from_utf8_lossy(&ended.stderr).trim());
        if !self.marker_file().exists() {
            return Ok(());
        }
        self.remove_tasks()?;
        // They are removed by name, since the directory may be a mount point, or have had other things put in it.
        for path in DIRECTORIES.map(|name| self.directory.join(name)) {
            mounts::detach_all(&path)
                .and_then(|()| pillion_sys::files::ignore_missing(std::fs::remove_dir_all(&path)))
                .with_context(|| format!("cannot remove {}", path.display()))?;
        }
        std::fs::remove_file(self.marker_file())?;
        let _ = std::fs::remove_dir(&self.directory);
        Ok(())
    }
}

async fn retry(what: &str, mut attempt: impl AsyncFnMut() -> anyhow::Result<()>) -> anyhow::Result<()> {
    let began = Instant::now();
    loop {
        match attempt().await {
            Err(_) if began.elapsed() < RETRY_TIMEOUT => tokio::time::sleep(Duration::from_millis(500)).await,
            ended => return ended.with_context(|| format!("gave up waiting for {what}")),
        }
    }
}
