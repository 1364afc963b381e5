//! A real Nomad with ACLs, on loopback. Its clients need root and Docker.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use pillion_local::provision::{CNI_PLUGINS, Dependency, NOMAD, NOMAD_NEWEST};
use pillion_local::{Port, Process, Signal, command};
use reqwest::Method;
use serde_json::{Value, json};

use crate::{FaultProxy, World, eventually, eventually_within, program, skip_unless};

const MANAGEMENT: &str = "1f1e1d1c-1b1a-4918-8716-151413121110";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NomadVersion {
    /// 1.6, which makes its sidecars' Consul tokens itself.
    Old,
    /// 1.11, whose services log in to Consul with their workload identities.
    New,
}

impl NomadVersion {
    pub fn program(self) -> &'static Dependency {
        if self == Self::Old { &NOMAD } else { &NOMAD_NEWEST }
    }
}

/// Declares each function, which takes a [`NomadVersion`], as a test on both.
#[macro_export]
macro_rules! on_both_nomads {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[tokio::test]
            async fn on_1_6() {
                if !$crate::NomadAgent::is_lacking() {
                    super::$name($crate::NomadVersion::Old).await;
                }
            }

            #[tokio::test]
            async fn on_1_11() {
                if !$crate::NomadAgent::is_lacking() {
                    super::$name($crate::NomadVersion::New).await;
                }
            }
        }
    )*};
}

pub struct NomadAgent {
    pub version: NomadVersion,
    /// For the next start.
    pub config: Value,
    /// The address that it advertises, so that every request of pillion's passes here.
    pub proxy: FaultProxy,
    /// Its node's id, once started.
    pub id: String,
    /// Where the `consul` command is.
    consul: PathBuf,
    directory: PathBuf,
    process: Option<Process>,
    /// HTTP, RPC and gossip.
    ports: [Port; 3],
}

impl NomadAgent {
    /// Whether to skip a test that needs a client.
    pub fn is_lacking() -> bool {
        let has_docker = Command::new("docker").arg("info").output().is_ok_and(|output| output.status.success());
        skip_unless(
            rustix::process::geteuid().is_root() && has_docker && NOMAD.find().is_ok() && NOMAD_NEWEST.find().is_ok(),
            "root, Docker, and Nomad or micromamba",
        )
    }

    /// A server that is also a client, not yet started.
    pub async fn new(version: NomadVersion, world: &World, name: &str) -> Self {
        let ports = [(); 3].map(|()| Port::reserve().unwrap());
        let (proxy, [http, rpc, serf]) =
            (FaultProxy::tcp(ports[0].address()).await, ports.each_ref().map(|port| port.number));
        // Collecting would remove the containers and images of other tests.
        let docker = json!({"gc": [{"image": false, "dangling_containers": [{"enabled": false}]}], "infra_image": "127.0.0.1:1/none"});
        let mut config = json!({
            "name": name, "data_dir": world.path(name), "bind_addr": "127.0.0.1", "log_level": "info", "disable_update_check": true,
            "advertise": {"http": proxy.address, "rpc": "127.0.0.1", "serf": "127.0.0.1"},
            "ports": {"http": http, "rpc": rpc, "serf": serf},
            "acl": {"enabled": true},
            "server": {"enabled": true, "bootstrap_expect": 1},
            "client": {
                "enabled": true, "network_interface": "lo", "cpu_total_compute": 8000, "gc_disk_usage_threshold": 100,
                // Below the ports that tests reserve.
                "min_dynamic_port": 21300, "max_dynamic_port": 21999,
                // These would call the clouds' metadata addresses.
                "options": {"fingerprint.denylist": "env_aws,env_gce,env_azure,env_digitalocean", "driver.allowlist": "docker,raw_exec"},
            },
            "plugin": {"docker": {"config": docker}, "raw_exec": {"config": {"enabled": true}}},
            "consul": {
                "address": world.agent.address(), "grpc_address": world.agent.grpc_address(), "token": world.consul.token,
                "auto_advertise": false, "server_auto_join": false, "client_auto_join": false,
            },
        });
        if version == NomadVersion::New && !world.consul.token.is_empty() {
            let identity = json!({"aud": ["consul.io"], "ttl": "1h"});
            (config["consul"]["service_identity"], config["consul"]["task_identity"]) = (identity.clone(), identity);
        }
        let (consul, directory) = (world.agent.program.clone(), world.directory().into());
        Self { version, config, proxy, id: String::new(), consul, directory, process: None, ports }
    }

    /// Another client of this server, not yet started. It keeps its state, and must be given no task.
    pub async fn client(&self, world: &World, name: &str) -> Self {
        let mut client = Self::new(self.version, world, name).await;
        client.config["server"] = json!({"enabled": false});
        client.config["client"]["servers"] = json!([self.ports[1].address()]);
        client
    }

    /// Gives its node this id, before its first start. It then keeps its state, and must be given no task.
    pub fn set_id(&self, id: &str) {
        std::fs::create_dir_all(self.id_file().parent().unwrap()).unwrap();
        std::fs::write(self.id_file(), id).unwrap();
    }

    /// A dev agent has none.
    fn id_file(&self) -> PathBuf {
        Path::new(self.config["data_dir"].as_str().unwrap()).join("client/client-id")
    }

    pub fn set_pause_image(&mut self, image: &str) {
        self.config["plugin"]["docker"]["config"]["infra_image"] = image.into();
    }

    /// Lets it run groups in a bridge network of its own.
    pub fn allow_bridges(&mut self) {
        let (number, client) = (self.ports[0].number, &mut self.config["client"]);
        let [high, low] = number.to_be_bytes();
        client["cni_path"] = program(&CNI_PLUGINS).to_str().into();
        client["bridge_network_name"] = format!("pn{number}").into();
        client["bridge_network_subnet"] = format!("10.{}.{low}.0/24", high + 120).into();
    }

    /// Has Consul give each service a token for its workload identity, if this Nomad uses those. Returns the binding rule's id.
    pub async fn be_trusted_by(&self, world: &World) -> Option<String> {
        self.config["consul"].get("service_identity")?;
        let keys = format!("http://{}/.well-known/jwks.json", self.address());
        let config = json!({"JWKSURL": keys, "JWTSupportedAlgs": ["RS256"], "BoundAudiences": ["consul.io"], "ClaimMappings": {"nomad_service": "nomad_service"}});
        world.consul.put("acl/auth-method", &json!({"Name": "nomad-workloads", "Type": "jwt", "Config": config})).await;
        let rule =
            json!({"AuthMethod": "nomad-workloads", "BindType": "service", "BindName": "${value.nomad_service}"});
        world.consul.put("acl/binding-rule", &rule).await["ID"].as_str().map(Into::into)
    }

    pub fn address(&self) -> SocketAddr {
        self.ports[0].address()
    }

    /// Starts it, after stopping it if it runs. It is not waited for.
    pub fn launch(&mut self) -> &mut Process {
        self.stop();
        let name = format!("nomad-{}", self.config["name"].as_str().unwrap());
        let (file, bin) = (self.directory.join(format!("{name}.json")), self.directory.join(format!("{name}-bin")));
        std::fs::write(&file, self.config.to_string()).unwrap();
        if std::fs::create_dir(&bin).is_ok() {
            std::os::unix::fs::symlink(&self.consul, bin.join("consul")).unwrap();
        }
        let mut agent = command(program(self.version.program()));
        // Only a dev agent ends its tasks when it stops.
        let is_dev = self.config["server"]["enabled"] == true
            && self.config["client"]["enabled"] == true
            && !self.id_file().exists();
        agent.arg("agent").args(is_dev.then_some("-dev")).arg("-config").arg(file).env("CHECKPOINT_DISABLE", "1");
        agent.env("PATH", format!("{}:{}", bin.display(), std::env::var("PATH").unwrap()));
        self.process.insert(Process::start(&name, agent, &self.directory).unwrap())
    }

    /// Starts it, and waits until its node can run proxies.
    pub async fn start(&mut self) {
        self.launch();
        if self.config["server"]["enabled"] == true {
            let secret = json!({"BootstrapSecret": MANAGEMENT});
            eventually("Nomad's ACLs", async || self.call(Method::POST, "acl/bootstrap", &secret).await).await;
        }
        let agent =
            eventually("Nomad's agent", async || self.call(Method::GET, "agent/self", &Value::Null).await).await;
        self.id = agent["stats"]["client"]["node_id"].as_str().unwrap().into();
        self.until(&format!("node/{}", self.id), |node| {
            let has = |name: &str| node["Attributes"][name].is_string();
            node["Status"] == "ready" && has("driver.docker") && has("consul.grpc")
        })
        .await;
        self.until(&format!("client/metadata?node_id={}", self.id), |_| true).await;
    }

    pub fn stop(&mut self) {
        let (Some(mut process), began) = (self.process.take(), Instant::now()) else { return };
        process.signal(Signal::TERM);
        while process.exit_status().is_none() && began.elapsed() < crate::PATIENCE {
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// With the management token, and past the proxy.
    pub async fn call(&self, method: Method, path: &str, body: &Value) -> Result<Value, String> {
        pillion_tls::install_provider();
        let client = reqwest::Client::builder().tls_certs_only([]).no_proxy().build().unwrap();
        let request =
            client.request(method, format!("http://{}/v1/{path}", self.address())).header("X-Nomad-Token", MANAGEMENT);
        let request = if body.is_null() { request } else { request.body(body.to_string()) };
        let response = request.send().await.map_err(|error| error.to_string())?;
        let (status, text) = (response.status(), response.text().await.map_err(|error| error.to_string())?);
        if status.is_success() {
            Ok(serde_json::from_str(&text).unwrap_or_default())
        } else {
            Err(format!("{path}: {status} {text}"))
        }
    }

    pub async fn get(&self, path: &str) -> Value {
        self.call(Method::GET, path, &Value::Null).await.unwrap()
    }

    pub async fn post(&self, path: &str, body: &Value) -> Value {
        self.call(Method::POST, path, body).await.unwrap()
    }

    pub async fn delete(&self, path: &str) {
        self.call(Method::DELETE, path, &Value::Null).await.unwrap();
    }

    /// It is patient enough for the minute that Nomad spends on a failing bootstrap.
    pub async fn until(&self, path: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually_within(crate::PATIENCE * 3, path, async || {
            tokio::time::sleep(Duration::from_millis(100)).await;
            let seen = self.call(Method::GET, path, &Value::Null).await?;
            if holds(&seen) { Ok(seen) } else { Err(seen.to_string()) }
        })
        .await
    }

    /// A job of one group, called `main`, that is never restarted.
    pub fn job(id: &str, mut group: Value) -> Value {
        group["Name"] = "main".into();
        (group["RestartPolicy"], group["ReschedulePolicy"]) =
            (json!({"Attempts": 0, "Mode": "fail"}), json!({"Attempts": 0, "Unlimited": false}));
        json!({"ID": id, "TaskGroups": [group]})
    }

    pub async fn submit(&self, job: &Value) {
        self.post("jobs", &json!({"Job": job})).await;
    }

    /// Waits for the job's one allocation to have this status.
    pub async fn allocation(&self, job: &str, status: &str) -> Value {
        let has_arrived = |all: &Value| all[0]["ClientStatus"] == status || all[0]["ClientStatus"] == "failed";
        let allocation = self.until(&format!("job/{job}/allocations"), has_arrived).await[0].take();
        assert_eq!(allocation["ClientStatus"], status, "{}", allocation["TaskStates"]);
        allocation
    }

    /// The Secret ID of a new token with these rules.
    pub async fn token(&self, rules: &str) -> String {
        let name = pillion_sys::sha256(rules.as_bytes());
        self.post(&format!("acl/policy/{name}"), &json!({"Name": name, "Rules": rules})).await;
        self.post("acl/token", &json!({"Type": "client", "Policies": [name]})).await["SecretID"]
            .as_str()
            .unwrap()
            .into()
    }

    /// A token with just what `pillion permissions ROLE` prints.
    pub async fn token_for(&self, world: &World, role: &str) -> String {
        let arguments = format!("permissions {role} -o nomad");
        self.token(&world.cli(&Vec::from_iter(arguments.split(' ')), "").await.exits(0).out).await
    }

    /// Its node's `Meta`, `Dynamic` and `Static`.
    pub async fn meta(&self) -> Value {
        self.get("client/metadata").await
    }

    pub async fn set_meta(&self, meta: Value) {
        self.post("client/metadata", &json!({"Meta": meta})).await;
    }

    pub async fn set_eligibility(&self, word: &str) {
        self.post(&format!("node/{}/eligibility", self.id), &json!({"Eligibility": word})).await;
    }

    /// How many of pillion's requests were not a GET.
    pub fn writes(&self) -> usize {
        self.proxy.count(" /v1/") - self.proxy.count("GET /v1/")
    }
}

impl Drop for NomadAgent {
    fn drop(&mut self) {
        self.stop();
        if let Some(bridge) = self.config["client"]["bridge_network_name"].as_str() {
            let _ = Command::new("ip").args(["link", "delete", bridge]).output();
        }
    }
}
