//! One node's services, on addresses and a bridge that no other test uses.

use std::path::PathBuf;
use std::process::Command;

use pillion_local::Port;
use pillion_local::provision::CNI_PLUGINS;
use pillion_tests::{Run, Service, World, eventually, program, run, skip_unless};
use serde_json::Value;

use super::images;

/// What a command prints, whether or not it fails.
pub(crate) fn output(line: &str) -> String {
    let mut words = line.split_whitespace();
    Command::new(words.next().unwrap())
        .args(words)
        .output()
        .map(|output| String::from_utf8_lossy(&output.stdout).into())
        .unwrap_or_default()
}

pub(crate) fn is_lacking() -> bool {
    let has_tools =
        ["docker ps", "runc --version", "iptables --version", "ip -V"].iter().all(|line| !output(line).is_empty());
    skip_unless(rustix::process::geteuid().is_root() && has_tools, "root, Docker, runc, iptables and ip")
}

/// Dropping it removes whatever its runner has left.
pub(crate) struct Site {
    pub(crate) node: String,
    /// Of its own /24: the host has `.1` and `.2`, and its bridge the upper half.
    prefix: String,
    pub(crate) bridge: String,
    pub(crate) state: PathBuf,
    _number: Port,
}

pub(crate) struct Services {
    pub(crate) runner: Service,
    _bootstrap: Service,
    pub(crate) agent: Service,
}

impl Site {
    pub(crate) async fn new(world: &World, node: &str) -> Self {
        images::build(images::TOOLS).await;
        let number = Port::reserve().unwrap();
        let [high, low] = number.number.to_be_bytes();
        let site = Self {
            node: node.into(),
            prefix: format!("10.{}.{low}", high + 120),
            bridge: format!("pt{}", number.number),
            state: world.path(&format!("state-{node}")),
            _number: number,
        };
        (1..=2).for_each(|last| drop(output(&format!("ip address add {}/32 dev lo", site.address(last)))));
        site
    }

    pub(crate) fn address(&self, last: u8) -> String {
        format!("{}.{last}", self.prefix)
    }

    fn service(&self, world: &World, name: &str) -> Service {
        let service = world.service(&format!("{name}-{}", self.node), &[name]);
        service.with("PILLION_NODE", &self.node).with("PILLION_STATE_DIR", self.state.display())
    }

    /// Not yet started. Its resync is long, so that what a test waits for has to come by a wake-up.
    pub(crate) fn runner(&self, world: &World) -> Service {
        self.service(world, "workload")
            .with("PILLION_RESYNC", "10m")
            .with("PILLION_DRIVER", "docker,exec")
            .with("PILLION_DYNAMIC_PORTS", "19200-19999")
            .with("PILLION_BRIDGE", &self.bridge)
            .with("PILLION_BRIDGE_SUBNET", format!("{}/25", self.address(128)))
            .with("CNI_PATH", program(&CNI_PLUGINS).display())
            .with("PILLION_CNI_CONFIG_DIR", world.path("cni").display())
            .with("PILLION_RESOLV_CONF", world.path("resolv.conf").display())
            .with("PILLION_UPSTREAM_RESOLV_CONF", world.path("upstream.conf").display())
            .with("PILLION_VOLUME_ROOT", world.path(&format!("root-{}", self.node)).display())
            .with("PILLION_EXEC_PATH", format!("{},{}", images::busybox().display(), world.agent.program.display()))
    }

    /// `change` gets the runner, and then the bootstrap runner.
    pub(crate) async fn start_with(&self, world: &World, change: impl Fn(Service) -> Service) -> Services {
        let agent = self
            .service(world, "node")
            .with("PILLION_HOST_NETWORK", format!("default={},lan={}", self.address(1), self.address(2)));
        let (runner, _bootstrap, agent) =
            futures::join!(change(self.runner(world)).up(), change(self.service(world, "bootstrap")).up(), agent.up());
        Services { runner, _bootstrap, agent }
    }

    pub(crate) async fn start(&self, world: &World) -> Services {
        self.start_with(world, |service| service).await
    }

    /// A file that a task has in `/local`.
    pub(crate) fn local(&self, workload: &str, task: &str, file: &str) -> PathBuf {
        self.state.join(format!("workload/groups/{workload}/tasks/{task}/local/{file}"))
    }

    pub(crate) fn logs_command(&self, world: &World, workload: &str, task: &str) -> Command {
        let command = world.service("logs", &["workload", "logs", workload, task]).with("PILLION_NODE", &self.node);
        command.with("PILLION_STATE_DIR", self.state.display()).command()
    }

    pub(crate) async fn logs(&self, world: &World, workload: &str, task: &str) -> Run {
        run(self.logs_command(world, workload, task), b"").await
    }

    /// Waits until the task's last line of output holds `words`.
    pub(crate) async fn until_it_says(&self, world: &World, workload: &str, task: &str, words: &str) {
        eventually(words, async || {
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            let logs = self.logs(world, workload, task).await;
            if logs.out.lines().last().is_some_and(|line| line.contains(words)) { Ok(()) } else { Err(logs) }
        })
        .await;
    }

    /// In Docker and in runc.
    fn containers(&self, id: &str) -> String {
        output(&format!("docker ps --all --quiet --filter label=pillion.group={id}"))
            + &output(&format!("runc --root {}/workload/runc list --quiet", self.state.display()))
    }

    /// All that is left, on the machine and in Consul, of its one group.
    pub(crate) async fn leftovers(&self, world: &World, id: &str) -> Vec<String> {
        let state = self.state.display().to_string();
        let naming = |text: String, words: &[&str]| {
            Vec::from_iter(text.lines().filter(|line| words.iter().any(|word| line.contains(word))).map(String::from))
        };
        let own_address = format!(" {}.", self.prefix);
        let mut all = Vec::from_iter(self.containers(id).lines().map(String::from));
        all.extend(naming(output("iptables-save"), &[id, &own_address]));
        all.extend(naming(output(&format!("ip -oneline link show master {}", self.bridge)), &[""]));
        all.extend(naming(
            std::fs::read_to_string("/proc/self/mountinfo").unwrap(),
            &[&state, &world.path(&format!("root-{}", self.node)).display().to_string()],
        ));
        all.extend(naming(
            output(&format!(
                "find {state}/workload/groups {state}/workload/addresses {state}/workload/records -mindepth 1"
            )),
            &["/groups/", &self.prefix, "/group."],
        ));
        all.extend(naming(output("find /sys/fs/cgroup -maxdepth 2 -name pillion-*"), &[id]));
        all.extend(naming(world.consul.service_ids().await.join("\n"), &[id]));
        let statuses = world.cli(&["get", "-o", "json"], "").await.exits(0).json();
        let parts = statuses
            .as_array()
            .unwrap()
            .iter()
            .filter(|status| status["labels"]["pillion-workload"].is_string() && status["state"] != "deleted");
        all.extend(parts.filter(|status| status["scope"] == self.node).map(Value::to_string));
        all
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        let (state, listed) = (
            self.state.display().to_string(),
            output(r#"docker ps --all --no-trunc --format {{.Labels}},{{.Mounts}}"#),
        );
        for line in listed.lines().filter(|line| line.contains(&state)) {
            let id = line.split(',').find_map(|label| label.strip_prefix("pillion.group=")).unwrap_or("none");
            output(&format!(
                "docker rm --force {}",
                output(&format!("docker ps --all --quiet --filter label=pillion.group={id}"))
            ));
        }
        for name in output(&format!("runc --root {state}/workload/runc list --quiet")).lines() {
            output(&format!("runc --root {state}/workload/runc delete --force {name}"));
        }
        output(&format!("iptables --wait --delete CNI-ADMIN -o {} -m conntrack --ctstate DNAT -j ACCEPT", self.bridge));
        output(&format!("ip link delete {}", self.bridge));
        (1..=2).for_each(|last| drop(output(&format!("ip address delete {}/32 dev lo", self.address(last)))));
    }
}
