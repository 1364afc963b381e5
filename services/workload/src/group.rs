//! What a group's things are called, and where they are. Running groups depend on these names, so they must not change.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use pillion_runtime::NodeArgs;
use pillion_schemas::kinds::workload::{Label, Volume};
use pillion_schemas::{Name, Segment};
use pillion_sys::sha256;

use crate::NAME;

/// The runner's directory.
#[derive(Clone)]
pub(crate) struct Home {
    node: Segment,
    pub(crate) path: PathBuf,
}

#[derive(Clone, Debug)]
pub(crate) struct Group {
    pub(crate) name: Name,
    /// Short enough for any name that is made from it, and unlike that of another runner's group on the same machine.
    pub(crate) id: String,
    pub(crate) directory: PathBuf,
    pub(crate) node: Segment,
}

impl Home {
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
        Group {
            name: name.clone(),
            id,
            directory: self.path.join("groups").join(name.as_str()),
            node: self.node.clone(),
        }
    }
}

pub(crate) fn short_hash(value: &impl serde::Serialize) -> String {
    sha256(serde_json::json!(value).to_string().as_bytes())[..10].into()
}

/// A directory that is missing holds none.
pub(crate) fn names_in(directory: &Path) -> io::Result<Vec<String>> {
    let entries = directory.try_exists()?.then(|| fs::read_dir(directory)).transpose()?;
    entries.into_iter().flatten().map(|entry| Ok(entry?.file_name().display().to_string())).collect()
}

impl Group {
    /// Of an `image` or a `proxy`.
    pub(crate) fn part(&self, kind: &str, service: &Label) -> String {
        format!("{kind}.{}.{NAME}.{}.{service}", self.node, self.id)
    }

    /// What a held claim points at cannot change, so another volume is another claim.
    pub(crate) fn claim(&self, Volume { plugin, volume, read_only }: &Volume) -> String {
        format!("claim.{}.{plugin}.{NAME}.{}.{}", self.node, self.id, short_hash(&(volume, read_only)))
    }

    /// Whether this is the key of one of its parts.
    pub(crate) fn owns(&self, part: &str) -> bool {
        part.contains(&format!(".{NAME}.{}.", self.id))
    }

    pub(crate) fn service_id(&self, service: &Label) -> String {
        format!("_pillion-{}-{service}", self.id)
    }

    pub(crate) fn check_id(&self, service: &Label, index: usize) -> String {
        format!("{}.{index}", self.service_id(service))
    }

    /// In Docker and in runc.
    pub(crate) fn container(&self, task: &str) -> String {
        format!("pillion-{}-{task}", self.id)
    }

    pub(crate) fn tasks_directory(&self) -> PathBuf {
        self.directory.join("tasks")
    }

    pub(crate) fn task_directory(&self, task: &str) -> PathBuf {
        self.tasks_directory().join(task)
    }

    /// Not under the shared directory, where a task could put a link in a socket's place.
    pub(crate) fn sockets(&self) -> PathBuf {
        self.directory.join("sockets")
    }

    pub(crate) fn namespace(&self) -> PathBuf {
        self.directory.join("netns")
    }
}

#[cfg(test)]
pub(crate) fn example() -> Group {
    Home { node: "pi4".parse().unwrap(), path: "/state".into() }.group(&"Shop.eu".parse().unwrap())
}
