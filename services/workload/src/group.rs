//! What a group's things are called, and where they are. Running groups depend on these names, so they must not change.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use pillion_runtime::NodeArgs;
use pillion_schemas::kinds::proxy::ProxySpec;
use pillion_schemas::kinds::workload::{Label, Volume};
use pillion_schemas::{Fault, Name, Segment};
use pillion_sys::{files, sha256};

use crate::NAME;

/// Tasks see the group's sockets in this directory.
pub(crate) const SOCKETS: &str = "/alloc/tmp";
pub(crate) const GRPC_SOCKET: &str = "consul_grpc.sock";
pub(crate) const HTTP_SOCKET: &str = "consul_http.sock";

#[derive(Clone)]
pub(crate) struct RunnerDir {
    node: Segment,
    pub(crate) path: PathBuf,
}

#[derive(Clone, Debug)]
pub(crate) struct Group {
    pub(crate) name: Name,
    /// The id is short enough for any name that is made from it, and unlike that of another runner's group on the same machine.
    pub(crate) id: String,
    pub(crate) directory: PathBuf,
    pub(crate) node: Segment,
}

impl RunnerDir {
    pub(crate) fn create(args: &NodeArgs) -> anyhow::Result<Self> {
        let groups = args.directory_of(NAME)?.join("groups");
        // What is below has to be open to the tasks' users. This keeps the host's users out.
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&groups);
        made.with_context(|| format!("cannot use {} (--state-dir)", groups.display()))?;
        Self::open(args)
    }

    pub(crate) fn open(args: &NodeArgs) -> anyhow::Result<Self> {
        let path = args.directory_of(NAME)?;
        let path = path.canonicalize().with_context(|| format!("cannot use {} (--state-dir)", path.display()))?;
        Ok(Self { node: args.name()?, path })
    }

    pub(crate) fn group(&self, name: &Name) -> Group {
        let readable = String::from_iter(name.as_str().chars().take(24)).replace('.', "-").to_lowercase();
        let id = format!("{readable}-{}", short_hash(&(&self.node, name, self.path.to_string_lossy())));
        let directory = self.path.join("groups").join(name.as_str());
        Group { name: name.clone(), id, directory, node: self.node.clone() }
    }
}

pub(crate) fn short_hash(value: &impl serde::Serialize) -> String {
    sha256(serde_json::json!(value).to_string().as_bytes())[..10].into()
}

/// Lists a directory. One that is missing is empty.
pub(crate) fn names_in(directory: &Path) -> io::Result<Vec<String>> {
    if !directory.try_exists()? {
        return Ok(Vec::new());
    }
    fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name().display().to_string())).collect()
}

impl Group {
    pub(crate) fn image(&self, service: &Label) -> String {
        format!("image.{}.{NAME}.{}.{service}", self.node, self.id)
    }

    pub(crate) fn proxy(&self, service: &Label) -> String {
        format!("proxy.{}.{NAME}.{}.{service}", self.node, self.id)
    }

    /// What a held claim points at cannot change, so another volume is another claim.
    pub(crate) fn claim(&self, Volume { plugin, volume, read_only }: &Volume) -> String {
        format!("claim.{}.{plugin}.{NAME}.{}.{}", self.node, self.id, short_hash(&(volume, read_only)))
    }

    pub(crate) fn owns(&self, child_key: &str) -> bool {
        child_key.contains(&format!(".{NAME}.{}.", self.id))
    }

    pub(crate) fn service_id(&self, service: &Label) -> String {
        format!("_pillion-{}-{service}", self.id)
    }

    pub(crate) fn check_id(&self, service: &Label, index: usize) -> String {
        format!("{}.{index}", self.service_id(service))
    }

    /// A container has the same name in Docker and in runc.
    pub(crate) fn container(&self, task: &str) -> String {
        format!("pillion-{}-{task}", self.id)
    }

    pub(crate) fn task_directory(&self, task: &str) -> PathBuf {
        self.directory.join("tasks").join(task)
    }

    /// No other task sees this socket, through which a proxy acts with its token.
    pub(crate) fn xds_socket(&self, task: &str) -> PathBuf {
        self.task_directory(task).join("secrets").join(ProxySpec::RELAY_SOCKET)
    }

    pub(crate) async fn tasks_on_disk(&self) -> Result<Vec<String>, Fault> {
        files::attempt("read", &self.directory.join("tasks"), names_in).await
    }

    /// The sockets are not under the shared directory, where a task could put a link in a socket's place.
    pub(crate) fn sockets(&self) -> PathBuf {
        self.directory.join("sockets")
    }

    pub(crate) fn namespace(&self) -> PathBuf {
        self.directory.join("netns")
    }
}

#[cfg(test)]
pub(crate) fn example() -> Group {
    RunnerDir { node: "pi4".parse().unwrap(), path: "/state".into() }.group(&"Shop.eu".parse().unwrap())
}
