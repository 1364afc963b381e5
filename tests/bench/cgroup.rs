//! A control group with a container's limits, under either version of cgroups.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const ROOT: &str = "/sys/fs/cgroup";

pub(crate) struct Cgroup(Vec<PathBuf>);

impl Cgroup {
    pub(crate) fn new(mib: u64, millicores: u64) -> Self {
        let (name, bytes, quota) =
            (format!("pillion-bench-{}", std::process::id()), (mib << 20).to_string(), millicores * 100);
        let mut made = Self(Vec::new());
        let mut make = |directory: PathBuf, limit: (&str, &str), no_swap: Option<(&str, &str)>| {
            fs::create_dir_all(&directory).unwrap();
            fs::write(directory.join(limit.0), limit.1).unwrap();
            // A kernel that does not account for swap has no such file.
            let _ = no_swap.map(|(file, value)| fs::write(directory.join(file), value));
            made.0.push(directory);
        };
        if Path::new(ROOT).join("cgroup.controllers").exists() {
            let directory = Path::new(ROOT).join(&name);
            make(directory.clone(), ("memory.max", &bytes), Some(("memory.swap.max", "0")));
            make(directory, ("cpu.max", &format!("{quota} 100000")), None);
        } else {
            let no_swap = Some(("memory.memsw.limit_in_bytes", bytes.as_str()));
            make(own("memory").join(&name), ("memory.limit_in_bytes", &bytes), no_swap);
            make(own("cpu").join(&name), ("cpu.cfs_quota_us", &quota.to_string()), None);
        }
        made
    }

    /// A command that joins the group and then becomes `program`.
    pub(crate) fn command(&self, program: &Path) -> Command {
        let joins: String = (1..=self.0.len()).map(|_| r#"echo $$ > "$1/cgroup.procs" && shift && "#).collect();
        let mut command = pillion_local::command("sh");
        command.args(["-c", &format!(r#"{joins}exec "$@""#), "sh"]).args(&self.0).arg(program);
        command
    }
}

/// This process's own group for one controller of version 1, so that its limits still apply.
fn own(controller: &str) -> PathBuf {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap();
    let path = groups.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        controllers.split(',').any(|name| name == controller).then_some(path)
    });
    Path::new(ROOT).join(controller).join(path.unwrap())
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        self.0.iter().for_each(|directory| drop(fs::remove_dir(directory)));
    }
}
