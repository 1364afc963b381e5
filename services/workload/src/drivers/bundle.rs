//! An `exec` task's OCI bundle: an empty root, with the host's programs mounted into it read-only.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use pillion_sys::files;
use serde_json::{Value, json};

use crate::SYSTEM_PATH;
use crate::group::Group;
use crate::launch::{Launch, Net};

/// Not all of /etc, which holds the node's credentials, and a resolv.conf that may be a link to nowhere.
const HOST_PATHS: [&str; 19] = [
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/etc/alternatives",
    "/etc/ld.so.cache",
    "/etc/ssl/certs",
    "/etc/ssl/openssl.cnf",
    "/etc/pki/tls/certs",
    "/etc/pki/ca-trust",
    "/etc/passwd",
    "/etc/group",
    "/etc/hosts",
    "/etc/localtime",
    "/etc/services",
    "/etc/protocols",
    "/etc/os-release",
];

/// What a task sees of the host's files.
pub(super) fn host_paths(more: &[PathBuf]) -> impl Iterator<Item = &Path> {
    HOST_PATHS.iter().map(Path::new).chain(more.iter().map(PathBuf::as_path))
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
    // The host's may name modules that talk to daemons which the task cannot reach.
    fs::write(root.join("etc/nsswitch.conf"), "passwd: files\ngroup: files\nhosts: files dns\n")?;
    fs::set_permissions(root.join("etc/nsswitch.conf"), Permissions::from_mode(0o644))?;

    let system = |kind: &str, at: &str, options: &[&str]| json!({"type": kind, "source": kind, "destination": at, "options": options});
    let bind = |source: &str, at: &str, read_only| json!({"type": "bind", "source": source, "destination": at, "options": ["bind", "nosuid", "nodev", if read_only { "ro" } else { "rw" }]});
    let mut mounts = vec![
        system("proc", "/proc", &["nosuid", "nodev", "noexec"]),
        system("tmpfs", "/dev", &["nosuid", "mode=755", "size=64k"]),
        system("tmpfs", "/dev/shm", &["nosuid", "nodev", "mode=1777"]),
        system("tmpfs", "/tmp", &["nosuid", "nodev", "mode=1777"]),
    ];
    for path in host_paths(more_paths).filter(|path| path.exists()) {
        match fs::read_link(path)
            .ok()
            .filter(|target| path.parent() == Some(Path::new("/")) && Path::new("/").join(target).starts_with("/usr"))
        {
            Some(target) => {
                let link = root.join(path.file_name().unwrap_or_default());
                files::ignore_missing(fs::remove_file(&link)).and_then(|()| symlink(target, link))?;
            }
            None => mounts.push(bind(&path.to_string_lossy(), &path.to_string_lossy(), true)),
        }
    }
    // A mount inside another has to come after it.
    let mut own = Vec::from_iter(&launch.mounts);
    own.sort_by_key(|mount| Path::new(&mount.target));
    mounts.extend(own.iter().map(|mount| bind(&mount.source, &mount.target, mount.read_only)));
    files::replace(&bundle.join("config.json"), configuration(group, launch, mounts).to_string().as_bytes())
}

fn configuration(group: &Group, launch: &Launch, mounts: Vec<Value>) -> Value {
    let mut ids = launch.user.iter().flat_map(|user| user.split(':')).filter_map(|id| id.parse::<u32>().ok());
    let user = ids.next().unwrap_or(65534);
    let mut env = launch.env.clone();
    env.entry("PATH".into()).or_insert(SYSTEM_PATH.into());
    env.entry("HOME".into()).or_insert("/local".into());
    let mut namespaces = Vec::from(["pid", "ipc", "uts", "mount"].map(|kind| json!({"type": kind})));
    namespaces.extend(
        matches!(launch.network, Net::Group)
            .then(|| json!({"type": "network", "path": group.namespace().to_string_lossy()})),
    );
    let (memory, low_ports) = (i64::from(launch.memory) << 20, ["CAP_NET_BIND_SERVICE"]);
    // Without accounting for swap, runc refuses a limit on it.
    let counts_swap = ["/sys/fs/cgroup/memory/memory.memsw.limit_in_bytes", "/sys/fs/cgroup/cgroup.controllers"]
        .iter()
        .any(|file| Path::new(file).exists());
    json!({
        "ociVersion": "1.0.2",
        "root": {"path": "root", "readonly": true},
        "mounts": mounts,
        "process": {
            "args": launch.command, "cwd": "/local", "user": {"uid": user, "gid": ids.next().unwrap_or(user)}, "noNewPrivileges": true,
            "env": Vec::from_iter(env.iter().map(|(name, value)| format!("{name}={value}"))),
            "capabilities": Value::from_iter(["bounding", "effective", "permitted", "inheritable", "ambient"].map(|set| (set, json!(low_ports)))),
        },
        "linux": {
            "namespaces": namespaces,
            "cgroupsPath": cgroup(&group.container(&launch.task)),
            "resources": {"memory": {"limit": memory, "swap": counts_swap.then_some(memory)}, "cpu": {"shares": launch.cpu}, "devices": [{"allow": false, "access": "rwm"}]},
            "maskedPaths": ["/proc/acpi", "/proc/kcore", "/proc/keys", "/proc/sched_debug", "/proc/scsi", "/proc/timer_list"],
            "readonlyPaths": ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"],
        },
    })
}
