//! `deploy/compose.yaml` under a name, a directory and ports of its own.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use pillion_local::{Port, Scratch};
use pillion_stack::docker::docker;
use pillion_stack::{Stack, USERS};
use pillion_tests::{Client, ConsulApi, Run, pillion, run};
use rustix::mount::{MountFlags, mount};
use serde_json::{Value, json};

use crate::repository;

/// The services whose volume of the same name can be filled.
pub(super) const DISKS: [&str; 6] = ["nats-1", "nats-2", "nats-3", "node", "bootstrap", "csi-node"];

pub(super) struct Rig {
    pub(super) stack: Stack,
    /// It may do anything.
    pub(super) bus: Client,
    pub(super) consul: ConsulApi,
    /// By service.
    pub(super) containers: BTreeMap<String, String>,
    _remover: Remover,
}

/// Made before the stack starts, so that a start which fails is cleared up too.
struct Remover {
    stack: Stack,
    _scratch: Scratch,
    _ports: [Port; 4],
}

impl Rig {
    /// With `for_faults`, it has the workload runner, a second CSI node, `n2`, and small disks.
    pub(super) async fn start(for_faults: bool) -> Self {
        let (scratch, ports) = (Scratch::new("pillion-stack-").unwrap(), [(); 4].map(|()| Port::reserve().unwrap()));
        let mut stack = Stack {
            project: format!("pillion{}", ports[0].number),
            directory: scratch.path().join("stack"),
            files: vec![repository("deploy/compose.yaml"), scratch.path().join("more.json")],
            tag: super::tag(),
            runs_workloads: for_faults,
            nats_ports: [0, 1, 2].map(|index| ports[index].number),
            consul_port: ports[3].number,
            users: USERS.into_iter().chain([("test", "")]).collect(),
        };
        let more = additions(&mut stack, for_faults);
        std::fs::write(&stack.files[1], more.to_string()).unwrap();
        let _remover = Remover { stack: stack.clone(), _scratch: scratch, _ports: ports };
        stack.up(|_| ()).await.unwrap_or_else(|error| panic!("{error:#}"));

        let read = |user, file| std::fs::read_to_string(stack.credentials(user).join(file)).unwrap();
        let options = async_nats::ConnectOptions::with_nkey(read("test", "nats.nk"))
            .add_root_certificates(stack.credentials("test").join("ca.pem"))
            .ping_interval(Duration::from_secs(1))
            .reconnect_delay_callback(|_| Duration::from_millis(100));
        Self {
            bus: Client(
                options.connect(stack.nats_ports.map(|port| format!("tls://127.0.0.1:{port}")).to_vec()).await.unwrap(),
            ),
            consul: ConsulApi {
                address: ([127, 0, 0, 1], stack.consul_port).into(),
                token: read("consul", "consul-token"),
            },
            containers: stack.containers().await.unwrap().into_iter().collect(),
            stack,
            _remover,
        }
    }

    pub(super) fn disk(&self, service: &str) -> PathBuf {
        disk(&self.stack, service)
    }

    pub(super) async fn cli(&self, user: &str, arguments: &[&str]) -> Run {
        let mut command = pillion();
        command.args(arguments).envs(self.stack.variables(user));
        run(command, b"").await
    }

    pub(super) async fn inspect(&self, service: &str) -> Value {
        serde_json::from_str::<Value>(&docker(&["inspect", &self.containers[service]]).await.unwrap()).unwrap()[0]
            .take()
    }

    /// Of all its runs.
    pub(super) async fn log(&self, service: &str) -> String {
        let mut logs = std::process::Command::new("docker");
        logs.args(["logs", &self.containers[service]]);
        let logs = run(logs, b"").await.exits(0);
        logs.out + &logs.err
    }
}

fn disk(stack: &Stack, service: &str) -> PathBuf {
    stack.directory.with_file_name("disks").join(service)
}

fn additions(stack: &mut Stack, for_faults: bool) -> Value {
    let base = pillion_files::File::open(&stack.files[0]).unwrap();
    let base = base.items().next().unwrap().value["services"].as_object().unwrap();
    // Docker would ask the outside world for the name of a container that is down.
    let networked = base.iter().filter(|(_, service)| service["network_mode"].is_null());
    let services = Value::from_iter(networked.map(|(name, _)| (name.clone(), json!({"dns": "127.0.0.1"}))));
    let mut more = json!({"services": services, "volumes": {}});
    // The quickstart's proxy names no token.
    more["services"]["bootstrap"]["environment"] = json!({"PILLION_SHARE_TOKEN": "true"});
    if !for_faults {
        return more;
    }
    stack.users.push(("csi-node-2", "csi-node --node n2 --plugin dir"));
    let mut node = base["csi-node"].clone();
    node["command"] =
        json!(["node", "--plugin", "dir=unix:///run/csi/n2.sock", "--root", "${PILLION_STACK}/volumes/n2"]);
    node["environment"]["PILLION_NODE"] = "n2".into();
    node["dns"] = "127.0.0.1".into();
    let node = node.to_string().replace("csi-node:", "csi-node-2:");
    let plugin = base["csi-plugin"].to_string().replace("\"dev\"", "\"n2\"").replace("dev.sock", "n2.sock");
    more["services"]["csi-node-2"] = serde_json::from_str(&node).unwrap();
    more["services"]["csi-plugin-2"] = serde_json::from_str(&plugin).unwrap();
    more["volumes"]["csi-node-2"] = json!({});
    for service in DISKS {
        // Mounted here, since a tmpfs of Docker's would be emptied whenever its container stops.
        let path = disk(stack, service);
        std::fs::create_dir_all(&path).unwrap();
        mount("tmpfs", &path, "tmpfs", MountFlags::empty(), c"size=128m,uid=65532,gid=65532").unwrap();
        more["volumes"][service] = json!({"driver_opts": {"type": "none", "o": "bind", "device": path}});
    }
    more
}

impl Drop for Remover {
    fn drop(&mut self) {
        if std::thread::panicking()
            && let Ok(logs) = self.stack.compose().args(["logs", "--no-color", "--timestamps"]).output()
        {
            let file = std::env::temp_dir().join(format!("{}.log", self.stack.project));
            let _ = std::fs::write(&file, logs.stdout);
            eprintln!("the containers' logs are in {}", file.display());
        }
        let _ = self.stack.compose().arg("unpause").output();
        // A `docker start` that was under way can still bring a container back.
        if let Err(error) = self.stack.down().or_else(|_| self.stack.down()) {
            eprintln!("{error:#}");
        }
    }
}
