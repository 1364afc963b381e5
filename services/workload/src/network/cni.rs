//! Calling CNI plugins, as the specification has a runtime do.

use std::fs::{self, File};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use ipnet::IpNet;
use pillion_schemas::kinds::workload::Dns;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};
use pillion_sys::{files, mounts};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::SYSTEM_PATH;
use crate::group::Group;
use crate::memory::Attachment;
use crate::settings::NetworkArgs;

const TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Cni<'a> {
    pub(super) settings: &'a NetworkArgs,
    pub(super) group: &'a Group,
}

fn failed(message: impl AsRef<str>) -> Fault {
    Fault::stalled(Reason::NetworkError, message)
}

/// A `.conf` file is a list of one.
pub(super) fn plugins(configuration: &Value) -> &[Value] {
    configuration["plugins"].as_array().map_or(std::slice::from_ref(configuration), Vec::as_slice)
}

impl Cni<'_> {
    pub(super) fn bridge(&self, addresses: &Path) -> Value {
        let NetworkArgs { bridge, bridge_subnet, .. } = self.settings;
        let ipam = json!({"type": "host-local", "dataDir": addresses.to_string_lossy(), "ranges": [[{"subnet": bridge_subnet.trunc().to_string()}]], "routes": [{"dst": "0.0.0.0/0"}]});
        json!({"cniVersion": "0.4.0", "name": bridge, "plugins": [
            // With the hairpin, a group can reach its own mapped ports, as a sidecar does when it is its own upstream.
            {"type": "bridge", "bridge": bridge, "isGateway": true, "forceAddress": true, "ipMasq": true, "hairpinMode": true, "ipam": ipam},
            {"type": "firewall", "backend": "iptables"},
            {"type": "portmap", "snat": true, "capabilities": {"portMappings": true}},
        ]})
    }

    pub(super) async fn named(&self, name: &str) -> Result<Value, Fault> {
        let directory = &self.settings.cni_config_dir;
        let read = |directory: &Path| {
            let mut paths =
                Vec::from_iter(fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()));
            paths
                .retain(|path| path.extension().is_some_and(|end| end == "conflist" || end == "conf" || end == "json"));
            paths.sort();
            Ok(Vec::from_iter(paths.into_iter().map(|path| {
                fs::read(&path).ok().and_then(|text| serde_json::from_slice::<Value>(&text).ok()).ok_or(path)
            })))
        };
        let all = files::attempt("read", directory, read).await?;
        all.iter()
            .flatten()
            .find(|found| found["name"] == name && plugins(found).iter().all(Value::is_object))
            .cloned()
            .ok_or_else(|| {
                let unreadable = all
                    .iter()
                    .find_map(|read| read.as_ref().err())
                    .map_or(String::new(), |path| format!(", and {} is not JSON", path.display()));
                failed(format!("no configuration in {} has the name {}{unreadable}", directory.display(), quote(name)))
                    .with_hint("Put the network's `.conflist` there, or set the runner's `--cni-config-dir`")
            })
    }

    /// Before anything goes on record, since what is on record can only be undone by the same plugins.
    pub(super) fn find_plugins(&self, configuration: &Value) -> Result<(), Fault> {
        let of_addresses =
            plugins(configuration).iter().map(|plugin| &plugin["ipam"]).filter(|ipam| ipam["type"].is_string());
        plugins(configuration).iter().chain(of_addresses).try_for_each(|plugin| self.program(plugin).map(drop))
    }

    fn program(&self, plugin: &Value) -> Result<PathBuf, Fault> {
        let name = plugin["type"].as_str().unwrap_or_default();
        let found = self
            .settings
            .cni_path
            .iter()
            .map(|directory| directory.join(name))
            .find(|path| !name.contains('/') && path.is_file());
        found.ok_or_else(|| {
            failed(format!("the CNI plugin {} is not installed", quote(name)))
                .with_hint("Install `containernetworking-plugins`, or set the runner's `--cni-path`")
        })
    }

    pub(super) async fn call(&self, verb: &str, plugin: &Value, attachment: &Attachment) -> Result<Value, Fault> {
        let mut input = plugin.clone();
        (input["name"], input["cniVersion"]) =
            (attachment.configuration["name"].clone(), attachment.configuration["cniVersion"].clone());
        attachment.result.iter().for_each(|result| input["prevResult"] = result.clone());
        if plugin["capabilities"]["portMappings"] == true {
            let both = attachment.ports.iter().flat_map(|port| ["tcp", "udp"].map(|protocol| json!({"hostIP": port.ip, "hostPort": port.port, "containerPort": port.to, "protocol": protocol})));
            // Indexing anything else would panic, and again at each start, since the configuration is on record.
            if !input["runtimeConfig"].is_object() {
                input["runtimeConfig"] = json!({});
            }
            input["runtimeConfig"]["portMappings"] = both.collect();
        }
        let (mut command, namespace) = (Command::new(self.program(plugin)?), self.group.namespace());
        let run = async {
            // A plugin outlives a runner that is killed. As its standard error, the lock lasts as long as it does.
            let log = self.group.directory.join("cni.log");
            fs::create_dir_all(&self.group.directory)?;
            let lock = File::options().create(true).append(true).open(&log)?;
            while lock.try_lock().is_err() {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            lock.set_len(0)?;
            let is_there = mounts::under(&namespace)?.contains(&namespace);
            command
                .env_clear()
                .env("PATH", SYSTEM_PATH)
                .env("CNI_COMMAND", verb)
                // A name may start with these, and plugins refuse an id that does. Its hash keeps it unique.
                .env("CNI_CONTAINERID", self.group.id.trim_start_matches(['_', '-']))
                .env("CNI_IFNAME", "eth0");
            command.env("CNI_NETNS", if is_there { namespace.as_os_str() } else { "".as_ref() });
            command.env("CNI_PATH", std::env::join_paths(&self.settings.cni_path).unwrap_or_default());
            let mut child = command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(lock.try_clone()?)
                .kill_on_drop(true)
                .spawn()?;
            if let Some(mut stdin) = child.stdin.take() {
                stdin.write_all(input.to_string().as_bytes()).await?;
            }
            let output = child.wait_with_output().await;
            lock.unlock().and(output)
        };
        let said = |what: &dyn std::fmt::Display| {
            failed(format!("the CNI plugin {} failed its {verb}: {what}", plugin["type"].to_string().replace('"', "`")))
        };
        let output = tokio::time::timeout(TIMEOUT, run)
            .await
            .map_err(|_| said(&"it timed out"))?
            .map_err(|error| said(&error))?;
        let answer: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        match (output.status.success(), answer["msg"].as_str()) {
            (true, _) => Ok(answer),
            (false, Some(message)) => {
                Err(said(&format_args!("{message} {}", answer["details"].as_str().unwrap_or_default())))
            }
            (false, None) => Err(said(&output.status)),
        }
    }

    /// Docker has the kernel drop what is forwarded, and the firewall plugin lets in only replies. One rule serves the whole bridge.
    pub(super) async fn admit_mapped_ports(&self) -> Result<(), Fault> {
        let iptables = async |verb| {
            let mut command = Command::new("iptables");
            command.env("PATH", SYSTEM_PATH).args([
                "--wait",
                "10",
                verb,
                "CNI-ADMIN",
                "-o",
                &self.settings.bridge,
                "-m",
                "conntrack",
                "--ctstate",
                "DNAT",
                "-j",
                "ACCEPT",
            ]);
            let output = command.output().await.map_err(|error| error.to_string())?;
            if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into_owned()) }
        };
        match iptables("--check").await {
            Ok(()) => Ok(()),
            Err(_) => {
                iptables("--append").await.map_err(|why| failed(format!("iptables cannot let mapped ports in: {why}")))
            }
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Outcome {
    interfaces: Vec<Interface>,
    ips: Vec<Address>,
    dns: Resolver,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Interface {
    name: String,
    sandbox: String,
}

#[derive(Deserialize)]
struct Address {
    address: String,
    interface: Option<usize>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Resolver {
    nameservers: Vec<String>,
    search: Vec<String>,
    options: Vec<String>,
}

/// The first address of the first interface, by name, that is inside the namespace; or else any. No I/O.
pub(super) fn outcome(result: Option<&Value>) -> Result<(IpAddr, Dns), Fault> {
    let Outcome { interfaces, ips, dns } =
        result.and_then(|result| Outcome::deserialize(result).ok()).unwrap_or_default();
    let ranked = ips.iter().filter_map(|ip| {
        let inside =
            ip.interface.and_then(|index| interfaces.get(index)).filter(|interface| !interface.sandbox.is_empty());
        Some(((inside.is_none(), inside.map(|interface| &interface.name)), ip.address.parse::<IpNet>().ok()?.addr()))
    });
    let address = ranked
        .filter(|(_, ip)| !ip.is_loopback())
        .min_by_key(|(rank, _)| *rank)
        .ok_or_else(|| failed("the CNI plugins gave the group no address"))?
        .1;
    Ok((
        address,
        Dns {
            servers: dns.nameservers.iter().filter_map(|server| server.parse().ok()).collect(),
            searches: dns.search,
            options: dns.options,
        },
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_address_is_that_of_the_first_interface_inside() {
        let interfaces =
            json!([{"name": "br0"}, {"name": "net1", "sandbox": "/ns"}, {"name": "eth0", "sandbox": "/ns"}]);
        let address = |ips: &[(usize, &str)]| {
            let ips = Value::from_iter(
                ips.iter().map(|(interface, ip)| json!({"interface": interface, "address": format!("{ip}/24")})),
            );
            outcome(Some(&json!({"interfaces": interfaces, "ips": ips}))).map(|(address, _)| address.to_string()).ok()
        };
        assert_eq!(address(&[(0, "10.0.0.1"), (1, "10.8.0.7"), (2, "10.9.0.7"), (2, "10.9.0.2")]).unwrap(), "10.9.0.7");
        assert_eq!((address(&[(0, "10.0.0.1")]), address(&[])), (Some("10.0.0.1".into()), None));
    }
}
