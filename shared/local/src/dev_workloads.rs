//! What `pillion dev --driver` adds: the workload runner's settings, a network of its own, and a NATS that is closed.

use std::fs::{self, File, Permissions};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, ensure};
use pillion_sys::UsageError;

use crate::{NatsServer, provision};

/// The runner looks in these by itself.
const USUAL_CNI_PATH: [&str; 3] = ["/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni"];
/// The translator speaks only xDS v3, which the Envoys that an old Consul lists do not.
const CURRENT_ENVOY: &str = "docker.io/envoyproxy/envoy:v1.36.4";

/// Dropping it removes its bridge.
pub(crate) struct DevWorkloads {
    /// The services get these.
    pub(crate) variables: Vec<(&'static str, String)>,
    bridge: String,
}

/// Fails unless this user can run workloads.
pub fn require_root() -> Result<(), UsageError> {
    let problem = "--driver needs root, since the workload runner makes network namespaces and runs tasks";
    if rustix::process::geteuid().is_root() { Ok(()) } else { Err(UsageError(problem.into())) }
}

impl DevWorkloads {
    /// `nats` must not have been started yet.
    pub(crate) fn new(
        drivers: &[String],
        nats: &mut NatsServer,
        directory: &Path,
        has_translator: bool,
    ) -> anyhow::Result<Self> {
        close(nats, directory)?;
        // A real runner on this machine has the bridge `pillion` and 172.26.80.0/20. Another `dev` has another port.
        let port = nats.address().port();
        let (bridge, network) = (format!("pillion{port}"), format!("172.26.{}", 128 + port % 128));
        let mut variables = vec![
            ("PILLION_DRIVER", drivers.join(",")),
            ("PILLION_BRIDGE", bridge.clone()),
            ("PILLION_BRIDGE_SUBNET", format!("{network}.0/24")),
            // Ports are then mapped on an address that the groups can reach, and other machines cannot.
            ("PILLION_HOST_NETWORK", format!("default={network}.1")),
        ];
        for name in ["DOCKER_HOST", "DOCKER_CONFIG"] {
            variables.extend(std::env::var(name).ok().map(|value| (name, value)));
        }
        if std::env::var_os("CNI_PATH").is_none()
            && !USUAL_CNI_PATH.iter().any(|path| Path::new(path).join("bridge").exists())
        {
            variables.push(("CNI_PATH", provision::CNI_PLUGINS.find()?.display().to_string()));
        }
        if has_translator {
            let meta = format!("connect.sidecar_image={CURRENT_ENVOY},connect.gateway_image={CURRENT_ENVOY}");
            variables.push(("PILLION_META", meta));
        }

        // With no hardware address of its own, a bridge takes another whenever a group comes or goes.
        run(&format!("ip link add {bridge} address 02:70:69:6c:6c:01 up type bridge"))?;
        let made = Self { variables, bridge };
        run(&format!("ip address add {network}.1/24 dev {}", made.bridge))?;
        Ok(made)
    }
}

impl Drop for DevWorkloads {
    fn drop(&mut self) {
        let bridge = &self.bridge;
        // The runner adds this rule only with the first group on the bridge.
        let _ =
            run(&format!("iptables --wait 10 --delete CNI-ADMIN -o {bridge} -m conntrack --ctstate DNAT -j ACCEPT"));
        if let Err(error) = run(&format!("ip link delete {bridge}")) {
            eprintln!("{error:#}");
        }
    }
}

/// Whoever may publish a workload can run code as root, so other local users must not reach NATS or read its files.
fn close(nats: &mut NatsServer, directory: &Path) -> anyhow::Result<()> {
    fs::set_permissions(directory, Permissions::from_mode(0o700))?;
    let mut random = [0; 32];
    File::open("/dev/urandom")?.read_exact(&mut random)?;
    let password = &pillion_sys::sha256(&random)[..32];
    nats.config = format!(r#"authorization {{ user: dev, password: "{password}" }}"#);
    nats.login = format!("dev:{password}@");
    Ok(())
}

fn run(line: &str) -> anyhow::Result<()> {
    let mut words = line.split(' ');
    let output = Command::new(words.next().unwrap_or_default()).args(words).output();
    let output = output.with_context(|| format!("cannot run `{line}`; --driver needs iproute2 and iptables"))?;
    ensure!(output.status.success(), "`{line}` has failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}
