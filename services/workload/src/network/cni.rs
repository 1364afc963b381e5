//! Calls CNI plugins, as the specification has a runtime do.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::time::Duration;

use pillion_schemas::Fault;
use pillion_schemas::kinds::workload::Mode;
use pillion_schemas::text::quote;
use pillion_sys::{files, mounts, text};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::SYSTEM_PATH;
use crate::faults::network_error;
use crate::group::{Group, names_in};
use crate::record::NetworkRecord;
use crate::settings::NetworkArgs;

const TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Cni<'a> {
    pub(crate) settings: &'a NetworkArgs,
    pub(crate) runner_dir: &'a Path,
    pub(crate) group: &'a Group,
}

/// A `.conf` file is a list of one.
pub(crate) fn plugins(configuration: &Value) -> &[Value] {
    configuration["plugins"].as_array().map_or(std::slice::from_ref(configuration), Vec::as_slice)
}

impl Cni<'_> {
    /// Fails unless every plugin is installed, since what goes on record can only be undone by the same plugins.
    pub(crate) async fn configuration(&self, mode: &Mode) -> Result<Value, Fault> {
        let configuration = if let Mode::Cni(name) = mode { self.named(name).await? } else { self.bridge() };
        let ipams = plugins(&configuration).iter().map(|plugin| &plugin["ipam"]);
        for plugin in plugins(&configuration).iter().chain(ipams.filter(|ipam| ipam["type"].is_string())) {
            self.program(plugin)?;
        }
        Ok(configuration)
    }

    fn bridge(&self) -> Value {
        let addresses = self.runner_dir.join("addresses");
        let NetworkArgs { bridge, bridge_subnet, .. } = self.settings;
        let ipam = json!({"type": "host-local", "dataDir": addresses.to_string_lossy(), "ranges": [[{"subnet": bridge_subnet.trunc().to_string()}]], "routes": [{"dst": "0.0.0.0/0"}]});
        json!({"cniVersion": "0.4.0", "name": bridge, "plugins": [
            // With the hairpin, a group can reach its own mapped ports, as a sidecar does when it is its own upstream.
            {"type": "bridge", "bridge": bridge, "isGateway": true, "forceAddress": true, "ipMasq": true, "hairpinMode": true, "ipam": ipam},
            {"type": "firewall", "backend": "iptables"},
            {"type": "portmap", "snat": true, "capabilities": {"portMappings": true}},
        ]})
    }

    async fn named(&self, name: &str) -> Result<Value, Fault> {
        let directory = &self.settings.cni_config_dir;
        let mut names = files::attempt("read", directory, names_in).await.unwrap_or_default();
        names.sort();
        let mut unreadable = None;
        for path in names.iter().map(|name| directory.join(name)) {
            if !path.extension().is_some_and(|end| end == "conflist" || end == "conf" || end == "json") {
                continue;
            }
            match files::attempt("read", &path, read_configuration).await {
                Ok(found) if found["name"] == name && plugins(&found).iter().all(Value::is_object) => return Ok(found),
                Ok(_) => {}
                Err(fault) => _ = unreadable.get_or_insert(format!("; {}", fault.message())),
            }
        }
        let message = format!("no configuration in {} has the name {}", directory.display(), quote(name));
        Err(network_error(message + &unreadable.unwrap_or_default())
            .with_hint("Put the network's `.conflist` there, or set the runner's `--cni-config-dir`"))
    }

    fn program(&self, plugin: &Value) -> Result<PathBuf, Fault> {
        let name = plugin["type"].as_str().unwrap_or_default();
        let mut candidates = self.settings.cni_path.iter().map(|directory| directory.join(name));
        candidates.find(|path| !name.contains('/') && path.is_file()).ok_or_else(|| {
            network_error(format!("the CNI plugin {} is not installed", quote(name)))
                .with_hint("Install `containernetworking-plugins`, or set the runner's `--cni-path`")
        })
    }

    pub(crate) async fn call(&self, verb: &str, plugin: &Value, network: &NetworkRecord) -> Result<Value, Fault> {
        let run = self.run(self.program(plugin)?, verb, input(plugin, network));
        let cause = match tokio::time::timeout(TIMEOUT, run).await {
            Err(_) => "it timed out".into(),
            Ok(Err(error)) => error.to_string(),
            Ok(Ok(output)) => {
                let answer: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
                match answer["msg"].as_str() {
                    _ if output.status.success() => return Ok(answer),
                    Some(message) => format!("{message} {}", answer["details"].as_str().unwrap_or_default()),
                    None => output.status.to_string(),
                }
            }
        };
        let name = plugin["type"].to_string().replace('"', "`");
        Err(network_error(format!("the CNI plugin {name} failed its {verb}: {cause}")))
    }

    async fn run(&self, program: PathBuf, verb: &str, input: Value) -> io::Result<Output> {
        // A plugin outlives a runner that is killed. As its standard error, the lock lasts as long as it does.
        fs::create_dir_all(&self.group.directory)?;
        let lock = File::options().create(true).append(true).open(self.group.directory.join("cni.log"))?;
        while lock.try_lock().is_err() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        lock.set_len(0)?;
        let namespace = self.group.namespace();
        let is_mounted = mounts::under(&namespace)?.contains(&namespace);
        let mut command = Command::new(program);
        command.env_clear().env("PATH", SYSTEM_PATH).env("CNI_COMMAND", verb).env("CNI_IFNAME", "eth0");
        // A name may start with these, and plugins refuse an id that does. Its hash keeps it unique.
        command.env("CNI_CONTAINERID", self.group.id.trim_start_matches(['_', '-']));
        command.env("CNI_NETNS", if is_mounted { namespace } else { PathBuf::new() });
        command.env("CNI_PATH", std::env::join_paths(&self.settings.cni_path).unwrap_or_default());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(lock.try_clone()?).kill_on_drop(true);
        let mut process = command.spawn()?;
        if let Some(mut stdin) = process.stdin.take() {
            stdin.write_all(input.to_string().as_bytes()).await?;
        }
        let output = process.wait_with_output().await;
        lock.unlock().and(output)
    }

    /// Docker has the kernel drop what is forwarded, and the firewall plugin lets in only replies. One rule serves the whole bridge.
    pub(crate) async fn admit_mapped_ports(&self) -> Result<(), Fault> {
        let rule = ["CNI-ADMIN", "-o", &self.settings.bridge, "-m", "conntrack", "--ctstate", "DNAT", "-j", "ACCEPT"];
        let iptables = async |verb| {
            let mut command = Command::new("iptables");
            command.env("PATH", SYSTEM_PATH).args(["--wait", "10", verb]).args(rule);
            let output = command.output().await.map_err(|error| error.to_string())?;
            if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into_owned()) }
        };
        if iptables("--check").await.is_ok() {
            return Ok(());
        }
        iptables("--append").await.map_err(|why| network_error(format!("iptables cannot let mapped ports in: {why}")))
    }
}

fn read_configuration(path: &Path) -> io::Result<Value> {
    serde_json::from_str(&text::read(path)?).map_err(|error| io::Error::other(format!("it is not JSON: {error}")))
}

fn input(plugin: &Value, network: &NetworkRecord) -> Value {
    let mut input = plugin.clone();
    input["name"] = network.configuration["name"].clone();
    // The specification's first version had no such field, so a file without one is of that version.
    let version = network.configuration["cniVersion"].as_str().filter(|version| !version.is_empty());
    input["cniVersion"] = version.unwrap_or("0.1.0").into();
    if let Some(result) = &network.result {
        input["prevResult"] = result.clone();
    }
    if plugin["capabilities"]["portMappings"] == true {
        // Indexing anything but an object would panic, and again at each start, since the configuration is on record.
        if !input["runtimeConfig"].is_object() {
            input["runtimeConfig"] = json!({});
        }
        let mappings = network.ports.iter().flat_map(|port| {
            ["tcp", "udp"].map(|protocol| json!({"hostIP": port.ip, "hostPort": port.port, "containerPort": port.to, "protocol": protocol}))
        });
        input["runtimeConfig"]["portMappings"] = mappings.collect();
    }
    input
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_configuration_is_read_as_it_was_saved_or_refused_with_the_cause() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read = |bytes: &[u8]| {
            fs::write(&file, bytes).unwrap();
            read_configuration(file.path()).map_err(|error| error.to_string())
        };
        assert_eq!([read(b"\xef\xbb\xbf{}\r\n"), read(b"\xff\xfe{\0}\0")], [Ok(json!({})), Ok(json!({}))]);
        assert_eq!(read(b"{\"a\": 1,\n}").unwrap_err(), "it is not JSON: trailing comma at line 2 column 1");
    }
}
