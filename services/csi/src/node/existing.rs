//! Deciding whether another program's mounts may be released.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use pillion_schemas::kinds::claim::Existing;
use pillion_schemas::{Fault, Reason};
use pillion_sys::files;
use pillion_sys::mounts::{self, Mount};

use super::work::Worker;

fn refusal(problem: String) -> Fault {
    Fault::stalled(Reason::PathNotAllowed, problem)
}

impl Worker {
    fn may_release(&self, path: &Path) -> bool {
        let is_inside = |root: &PathBuf| path.parent().is_some_and(|parent| parent.starts_with(root));
        self.existing_roots.iter().chain([&self.root]).any(is_inside)
    }

    /// Other mounts of what is mounted at `paths`, or of a directory in it, as a kubelet's `subPath` is.
    pub(super) fn twins(&self, table: &[Mount], paths: &[&String]) -> BTreeSet<String> {
        let (named, others): (Vec<_>, Vec<_>) =
            table.iter().partition(|mount| paths.iter().any(|path| mount.point.starts_with(path)));
        let shows = |other: &Mount, mount: &Mount| {
            other.source.0 == mount.source.0 && other.source.1.starts_with(&mount.source.1)
        };
        let twins = others
            .into_iter()
            .filter(|other| self.may_release(&other.point) && named.iter().any(|mount| shows(other, mount)));
        twins.map(|mount| mount.point.display().to_string()).collect()
    }

    /// Checked for each order too, since an order is only a message.
    pub(super) fn check_foreign(&self, path: &str) -> Result<(), Fault> {
        if !self.may_release(Path::new(path)) || path.split('/').any(|part| part == "..") {
            return Err(refusal(format!("{path} is under no --existing-root of the node")));
        }
        // The mount table would not show it under this name, and a link may lead anywhere. The path
        // itself is only asked whether it is a link: it may be a dead mount, which hangs.
        match Path::new(path).ancestors().find(|above| above.read_link().is_ok()) {
            Some(link) => Err(refusal(format!("{} is a symbolic link; give the real path", link.display()))),
            None => Ok(()),
        }
    }
}

/// Returns the volume's other mounts. `ours` are the paths that claims use.
pub(super) async fn examine(
    worker: &Worker,
    existing: &Existing,
    plugin_stages: bool,
    ours: &BTreeSet<String>,
) -> Result<BTreeSet<String>, Fault> {
    if plugin_stages != existing.staging_path.is_some() {
        let (problem, hint) = match plugin_stages {
            true => (
                "stages volumes, and a detach would leave the staging mount behind",
                "Add `staging_path` to `existing`",
            ),
            false => ("does not stage volumes", "Remove `staging_path` from `existing`"),
        };
        return Err(refusal(format!("the plugin `{}` {problem}", worker.plugin.id)).with_hint(hint));
    }
    let paths: Vec<_> = [&existing.target_path].into_iter().chain(&existing.staging_path).collect();
    for path in &paths {
        worker.check_foreign(path)?;
        if ours.iter().any(|used| Path::new(used).starts_with(path) || Path::new(path).starts_with(used)) {
            return Err(
                refusal(format!("{path} belongs to a claim of pillion's own")).with_hint("Release that claim instead")
            );
        }
    }
    let table = files::attempt("look for mounts at", Path::new(paths[0]), |_| mounts::table()).await?;
    let is_mounted = |path: &String| table.iter().any(|mount| mount.point.starts_with(path));
    let target = Path::new(paths[0]);
    // Some plugins delete a target with all that is in it.
    if table.iter().all(|mount| mount.point != target)
        && target.read_dir().is_ok_and(|mut inside| inside.next().is_some())
    {
        return Err(refusal(format!("{} is not a mount point, and has something in it", paths[0])));
    }
    // A slip in the paths would look like a clean node, and lead to a detach of what is still mounted.
    if paths.iter().all(|path| !is_mounted(path) && !Path::new(path).exists()) {
        return Err(refusal(format!("there is nothing at {}", paths[0])).with_hint(
            "Correct the paths. If the mounts are gone for certain, create `target_path` as an empty directory",
        ));
    }
    Ok(worker.twins(&table, &paths))
}
