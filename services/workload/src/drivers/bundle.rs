//! An `exec` task's OCI bundle: an empty root, with the host's programs mounted into it read-only.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use oci_spec::OciSpecError;
use oci_spec::runtime::{self as oci, Capability, LinuxNamespaceType};
use pillion_sys::files;

use crate::SYSTEM_PATH;
use crate::group::Group;
use crate::task::{Launch, Net};

/// A task gets only the named files of /etc, which also holds the node's credentials, and a resolv.conf that may be a
/// link to nowhere.
const HOST_PATHS: [&[&str]; 4] = [
    &["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"],
    &["/etc/ssl/certs", "/etc/ssl/openssl.cnf", "/etc/pki/tls/certs", "/etc/pki/ca-trust"],
    &["/etc/passwd", "/etc/group", "/etc/hosts"],
    &["/etc/localtime", "/etc/services", "/etc/protocols", "/etc/os-release"],
];
const MASKED_PATHS: [&str; 6] =
    ["/proc/acpi", "/proc/kcore", "/proc/keys", "/proc/sched_debug", "/proc/scsi", "/proc/timer_list"];
const READ_ONLY_PATHS: [&str; 5] = ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"];

/// Lists what a task sees of the host's files.
pub(super) fn host_paths(more: &[PathBuf]) -> impl Iterator<Item = &Path> {
    HOST_PATHS.into_iter().flatten().map(Path::new).chain(more.iter().map(PathBuf::as_path))
}

pub(super) fn cgroup(container: &str) -> String {
    format!("/{container}")
}

pub(super) fn write(bundle: &Path, group: &Group, launch: &Launch, more_paths: &[PathBuf]) -> io::Result<()> {
    let root = bundle.join("root");
    for directory in [root.clone(), root.join("etc")] {
        fs::create_dir_all(&directory)?;
        fs::set_permissions(directory, Permissions::from_mode(0o755))?;
    }
    // The host's nsswitch.conf may name modules that talk to daemons which the task cannot reach.
    fs::write(root.join("etc/nsswitch.conf"), "passwd: files\ngroup: files\nhosts: files dns\n")?;
    fs::set_permissions(root.join("etc/nsswitch.conf"), Permissions::from_mode(0o644))?;

    let mut mounts = vec![
        mount("proc", "proc", "/proc", &["nosuid", "nodev", "noexec"]),
        mount("tmpfs", "tmpfs", "/dev", &["nosuid", "mode=755", "size=64k"]),
        mount("tmpfs", "tmpfs", "/dev/shm", &["nosuid", "nodev", "mode=1777"]),
        mount("tmpfs", "tmpfs", "/tmp", &["nosuid", "nodev", "mode=1777"]),
    ];
    for path in host_paths(more_paths).filter(|path| path.exists()) {
        match fs::read_link(path) {
            Ok(target) if path.parent() == Some(Path::new("/")) && Path::new("/").join(&target).starts_with("/usr") => {
                let link = root.join(path.file_name().unwrap_or_default());
                files::ignore_missing(fs::remove_file(&link))?;
                symlink(target, link)?;
            }
            _ => mounts.push(bind(&path.to_string_lossy(), &path.to_string_lossy(), true)),
        }
    }
    // Runtimes such as Java's size themselves by the limits here. The task's cgroup namespace hides all but its own.
    mounts.push(mount("cgroup", "cgroup", "/sys/fs/cgroup", &["ro", "nosuid", "nodev", "noexec"]));
    // A mount inside another has to come after it.
    let mut own = Vec::from_iter(&launch.mounts);
    own.sort_by_key(|mount| Path::new(&mount.target));
    mounts.extend(own.iter().map(|mount| bind(&mount.source, &mount.target, mount.read_only)));
    // Without accounting for swap, runc refuses a limit on it.
    let swap_files = ["/sys/fs/cgroup/memory/memory.memsw.limit_in_bytes", "/sys/fs/cgroup/cgroup.controllers"];
    let limits_swap = swap_files.iter().any(|file| Path::new(file).exists());
    let configuration = configuration(group, launch, mounts, limits_swap).map_err(io::Error::other)?;
    files::replace(&bundle.join("config.json"), &serde_json::to_vec(&configuration)?)
}

fn mount(kind: &str, source: &str, destination: &str, options: &[&str]) -> oci::Mount {
    let mut mount = oci::Mount::default();
    mount.set_typ(Some(kind.into())).set_source(Some(source.into())).set_destination(destination.into());
    mount.set_options(Some(options.iter().map(ToString::to_string).collect()));
    mount
}

fn bind(source: &str, destination: &str, read_only: bool) -> oci::Mount {
    mount("bind", source, destination, &["bind", "nosuid", "nodev", if read_only { "ro" } else { "rw" }])
}

/// The library's builders fill in defaults of their own, so a test holds the whole result.
fn configuration(
    group: &Group,
    launch: &Launch,
    mounts: Vec<oci::Mount>,
    limits_swap: bool,
) -> Result<oci::Spec, OciSpecError> {
    let linux = oci::LinuxBuilder::default()
        .namespaces(namespaces(group, launch)?)
        .cgroups_path(cgroup(&group.container(&launch.task)))
        .resources(resources(launch, limits_swap)?)
        .masked_paths(MASKED_PATHS.map(String::from))
        .readonly_paths(READ_ONLY_PATHS.map(String::from));
    let root = oci::RootBuilder::default().path("root").readonly(true).build()?;
    let spec = oci::SpecBuilder::default().version("1.0.2").root(root).mounts(mounts);
    let mut spec = spec.process(process(launch)?).linux(linux.build()?).build()?;
    // By default, every task would get the host name "youki".
    spec.set_hostname(None).set_annotations(None);
    Ok(spec)
}

fn process(launch: &Launch) -> Result<oci::Process, OciSpecError> {
    let mut ids = launch.user.iter().flat_map(|user| user.split(':')).filter_map(|id| id.parse::<u32>().ok());
    let uid = ids.next().unwrap_or(65534);
    let user = oci::UserBuilder::default().uid(uid).gid(ids.next().unwrap_or(uid)).build()?;
    let mut env = launch.env.clone();
    env.entry("PATH".into()).or_insert(SYSTEM_PATH.into());
    env.entry("HOME".into()).or_insert("/local".into());
    let env = Vec::from_iter(env.iter().map(|(name, value)| format!("{name}={value}")));
    let only = [Capability::NetBindService];
    let sets = oci::LinuxCapabilitiesBuilder::default().bounding(only).effective(only).permitted(only);
    let capabilities = sets.inheritable(only).ambient(only).build()?;
    let process = oci::ProcessBuilder::default().args(launch.command.clone()).env(env).cwd("/local");
    let mut process = process.user(user).capabilities(capabilities).no_new_privileges(true).build()?;
    // By default, a task could open only 1,024 files.
    process.set_rlimits(None).set_terminal(None);
    Ok(process)
}

fn namespaces(group: &Group, launch: &Launch) -> Result<Vec<oci::LinuxNamespace>, OciSpecError> {
    use LinuxNamespaceType::{Cgroup, Ipc, Mount, Network, Pid, Uts};
    let namespace = |kind| oci::LinuxNamespaceBuilder::default().typ(kind);
    let mut all = Vec::from([Pid, Ipc, Uts, Mount, Cgroup].map(namespace));
    if matches!(launch.network, Net::Group) {
        all.push(namespace(Network).path(group.namespace()));
    }
    all.into_iter().map(oci::LinuxNamespaceBuilder::build).collect()
}

fn resources(launch: &Launch, limits_swap: bool) -> Result<oci::LinuxResources, OciSpecError> {
    let bytes = i64::from(launch.memory) << 20;
    let mut memory = oci::LinuxMemoryBuilder::default().limit(bytes).build()?;
    memory.set_swap(limits_swap.then_some(bytes));
    let cpu = oci::LinuxCpuBuilder::default().shares(launch.cpu).build()?;
    let no_devices = oci::LinuxDeviceCgroupBuilder::default().allow(false).access("rwm").build()?;
    oci::LinuxResourcesBuilder::default().memory(memory).cpu(cpu).devices([no_devices]).build()
}

#[cfg(test)]
mod tests {
    use pillion_schemas::kinds::workload::WorkloadSpec;
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::registration::Placement;
    use crate::task::TaskSpec;

    fn written(mode: &str, user: Option<&str>, limits_swap: bool) -> Value {
        let task =
            json!({"name": "app", "driver": "exec", "user": user, "config": {"command": "/bin/app", "args": ["-v"]}});
        let spec: WorkloadSpec = from_value(json!({"network": {"mode": mode}, "tasks": [task]})).unwrap();
        let (group, ports) = (crate::group::example(), Default::default());
        let (node, consul) = (&Default::default(), &Default::default());
        let place = Placement { group: &group, spec: &spec, ports: &ports, node, consul, alloc: None, driver: None };
        let task = &TaskSpec::all(&spec)[0];
        let mut launch = task.launch(&place, &Default::default()).unwrap();
        launch.env = [("A".into(), "b".into())].into();
        json!(configuration(&group, &launch, vec![bind("/usr", "/usr", true)], limits_swap).unwrap())
    }

    #[test]
    fn the_configuration_holds_none_of_the_librarys_defaults() {
        let only = ["CAP_NET_BIND_SERVICE"];
        let mut expected = json!({
            "ociVersion": "1.0.2",
            "root": {"path": "root", "readonly": true},
            "mounts": [{"type": "bind", "source": "/usr", "destination": "/usr", "options": ["bind", "nosuid", "nodev", "ro"]}],
            "process": {
                "args": ["/bin/app", "-v"], "cwd": "/local", "user": {"uid": 65534, "gid": 65534}, "noNewPrivileges": true,
                "env": ["A=b", "HOME=/local", format!("PATH={SYSTEM_PATH}")],
                "capabilities": {"bounding": only, "effective": only, "permitted": only, "inheritable": only, "ambient": only},
            },
            "linux": {
                "namespaces": [{"type": "pid"}, {"type": "ipc"}, {"type": "uts"}, {"type": "mount"}, {"type": "cgroup"}],
                "cgroupsPath": format!("/pillion-{}-app", crate::group::example().id),
                "resources": {"memory": {"limit": 300 << 20}, "cpu": {"shares": 100}, "devices": [{"allow": false, "access": "rwm"}]},
                "maskedPaths": ["/proc/acpi", "/proc/kcore", "/proc/keys", "/proc/sched_debug", "/proc/scsi", "/proc/timer_list"],
                "readonlyPaths": ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"],
            },
        });
        assert_eq!(written("host", None, false), expected);

        let network = json!({"type": "network", "path": "/state/groups/Shop.eu/netns"});
        expected["linux"]["namespaces"].as_array_mut().unwrap().push(network);
        expected["linux"]["resources"]["memory"]["swap"] = json!(300 << 20);
        expected["process"]["user"] = json!({"uid": 7, "gid": 8});
        assert_eq!(written("bridge", Some("7:8"), true), expected);
    }
}
