//! A healthy Nomad and Consul, both with ACLs, and tokens that have just the rights that `pillion permissions` prints.

use std::process::Stdio;

use pillion_tests::{PATIENCE, eventually_within};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use super::*;

pub(super) struct Cluster {
    pub(super) nomad: NomadAgent,
    pub(super) registry: Registry,
    /// The id of the rule that gives services their tokens, if they log in.
    pub(super) binding_rule: Option<String>,
    /// Nomad's tokens, to audit and to repair.
    tokens: [String; 2],
    pub(super) world: World,
}

impl Cluster {
    pub(super) async fn start(version: NomadVersion) -> Self {
        Self::on(World::with_acls().await, version, |_| {}).await
    }

    pub(super) async fn on(world: World, version: NomadVersion, configure: impl FnOnce(&mut NomadAgent)) -> Self {
        let registry = Registry::start(&world).await;
        for envoy in newest_envoys(&world).await {
            push_good(&registry, &format!("{ENVOY}:v{envoy}")).await;
        }
        let mut nomad = agent_with_images(version, &world, &registry, "pc").await;
        nomad.allow_bridges();
        configure(&mut nomad);
        nomad.start().await;
        let binding_rule = nomad.be_trusted_by(&world).await;
        let oldest = if world.consul_is_older([1, 11, 0]) { "1.8" } else { "1.11" };
        for (name, flags) in [("audit", &[][..]), ("fix", &["--fix", "--consul-version", oldest])] {
            let policy = world.cli(&[&["permissions", "audit", "-o", "consul"], flags].concat(), "").await.exits(0).out;
            world.write(&format!("secrets/{name}"), "");
            if !world.consul.token.is_empty() {
                world.token(name, &policy).await;
            }
        }
        let tokens = [nomad.token_for(&world, "audit").await, nomad.token_for(&world, "audit --fix").await];
        Self { nomad, registry, binding_rule, tokens, world }
    }

    /// `pillion audit -o json ARGUMENTS`. It may write only if it is to repair.
    pub(super) fn command(&self, arguments: &str) -> Command {
        let writes = arguments.contains("--fix") && !arguments.contains("--dry-run");
        let (token, file) = if writes { (&self.tokens[1], "secrets/fix") } else { (&self.tokens[0], "secrets/audit") };
        let mut command =
            audit_command(&self.world, &self.nomad, &self.registry, token, &format!("-o json {arguments}"));
        if !self.world.consul.token.is_empty() {
            command.env("CONSUL_HTTP_TOKEN_FILE", self.world.path(file));
        }
        command.current_dir(self.world.directory());
        command
    }

    pub(super) async fn audit(&self, arguments: &str) -> Run {
        run(self.command(arguments), b"").await
    }

    pub(super) async fn until_clean(&self) {
        until_clean(async || self.audit("").await).await;
    }

    /// Waits until one audit has each of these words in a finding on its subject, and returns its findings.
    pub(super) async fn until_found(&self, expected: &[(&str, &str)]) -> Value {
        eventually_within(PATIENCE * 2, "the findings", async || {
            let findings = self.audit("--grace 0s").await.json()["findings"].take();
            match expected.iter().find(|(subject, words)| !words_on(&findings, subject).contains(words)) {
                Some(missing) => Err(format!("{missing:?} in {findings}")),
                None => Ok(findings),
            }
        })
        .await
    }

    /// Runs `--fix` on a terminal, and confirms its plan once `meanwhile` is done. Returns the report.
    pub(super) async fn fix_after(&self, arguments: &str, meanwhile: impl AsyncFnOnce()) -> Value {
        let audit = self.command(&format!("--fix {arguments}"));
        let words = [audit.get_program()].into_iter().chain(audit.get_args()).map(|word| word.to_str().unwrap());
        let line = format!("{} > report.json", Vec::from_iter(words).join(" "));
        let mut script = tokio::process::Command::from(pillion_local::command("script"));
        script.args(["--quiet", "--command", &line, "/dev/null"]).current_dir(self.world.directory());
        script.envs(audit.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let mut child = script.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        let (mut keyboard, mut screen) =
            (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()).lines());
        let mut shown = String::new();
        while !shown.contains("Type `fix`") {
            shown += &screen.next_line().await.unwrap().unwrap_or_else(|| panic!("it asked nothing: {shown}"));
        }
        meanwhile().await;
        keyboard.write_all(b"fix\n").await.unwrap();
        while screen.next_line().await.unwrap().is_some() {}
        serde_json::from_slice(&std::fs::read(self.world.path("report.json")).unwrap()).unwrap()
    }

    /// How many of pillion's requests to Nomad and Consul were not a GET.
    pub(super) fn writes(&self) -> usize {
        self.nomad.writes() + self.world.to_consul.count(" /v1/") - self.world.to_consul.count("GET /v1/")
    }
}

/// A job whose one service has a sidecar. Its task `app` only sleeps, and its Envoy's image holds no real Envoy.
pub(super) fn mesh_job(id: &str) -> Value {
    let sidecar = json!({"ShutdownDelay": 0, "Resources": {"CPU": 20, "MemoryMB": 32}});
    let connect = json!({"SidecarService": {"DisableDefaultTCPCheck": true}, "SidecarTask": sidecar});
    let service = json!({"Name": id, "PortLabel": "80", "Connect": connect});
    NomadAgent::job(
        id,
        json!({"Networks": [{"Mode": "bridge"}], "Services": [service], "Tasks": [shell_task("app", "exec sleep 3600")]}),
    )
}

pub(super) fn shell_task(name: &str, script: &str) -> Value {
    let config = json!({"command": "/bin/sh", "args": ["-c", script]});
    json!({"Name": name, "Driver": "raw_exec", "Config": config, "Resources": {"CPU": 20, "MemoryMB": 32}})
}

/// `outcome subject: message` for each of a report's repairs.
pub(super) fn repairs(report: &Value) -> String {
    let line = |repair: &Value| {
        format!("{} {}: {}\n", repair["outcome"], repair["subject"], repair["message"]).replace('"', "")
    };
    report["repairs"].as_array().unwrap().iter().map(line).collect()
}
