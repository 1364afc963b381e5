//! Decides whether another program's mounts may be released.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use pillion_schemas::kinds::claim::Existing;
use pillion_schemas::{Fault, Reason};
use pillion_sys::mounts::Mount;

use super::mounter::{Mounter, mount_table};

fn refusal(problem: String) -> Fault {
    Fault::stalled(Reason::PathNotAllowed, problem)
}

impl Mounter {
    fn may_release(&self, path: &Path) -> bool {
        let is_inside = |root: &PathBuf| path.parent().is_some_and(|parent| parent.starts_with(root));
        self.existing_roots.iter().chain([&self.root]).any(is_inside)
    }

    /// Finds other mounts of what is mounted at `paths`, or of a directory in it, as a kubelet's `subPath` is.
    pub(super) fn aliases(&self, table: &[Mount], paths: &[&String]) -> BTreeSet<String> {
        let (named, others): (Vec<_>, Vec<_>) =
            table.iter().partition(|mount| paths.iter().any(|path| mount.point.starts_with(path)));
        let shows = |other: &Mount, mount: &Mount| {
            other.source.0 == mount.source.0 && other.source.1.starts_with(&mount.source.1)
        };
        let is_alias = |other: &&Mount| self.may_release(&other.point) && named.iter().any(|mount| shows(other, mount));
        others.into_iter().filter(is_alias).map(|mount| mount.point.display().to_string()).collect()
    }

    /// This is checked again for each request, since a request is only a message.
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
    mounter: &Mounter,
    existing: &Existing,
    plugin_stages: bool,
    ours: &BTreeSet<String>,
) -> Result<BTreeSet<String>, Fault> {
    let plugin = &mounter.plugin.id;
    if plugin_stages && existing.staging_path.is_none() {
        let problem =
            format!("the plugin `{plugin}` stages volumes, and a detach would leave the staging mount behind");
        return Err(refusal(problem).with_hint("Add `staging_path` to `existing`"));
    }
    if !plugin_stages && existing.staging_path.is_some() {
        let problem = format!("the plugin `{plugin}` does not stage volumes");
        return Err(refusal(problem).with_hint("Remove `staging_path` from `existing`"));
    }
    let paths: Vec<_> = [&existing.target_path].into_iter().chain(&existing.staging_path).collect();
    for path in &paths {
        mounter.check_foreign(path)?;
        if ours.iter().any(|used| Path::new(used).starts_with(path) || Path::new(path).starts_with(used)) {
            let problem = format!("{path} belongs to a claim of pillion's own");
            return Err(refusal(problem).with_hint("Release that claim instead"));
        }
    }
    let target = Path::new(paths[0]);
    let table = mount_table(target).await?;
    let is_mounted = |path: &String| table.iter().any(|mount| mount.point.starts_with(path));
    // Some plugins delete a target with all that is in it.
    let has_files = || target.read_dir().is_ok_and(|mut inside| inside.next().is_some());
    if table.iter().all(|mount| mount.point != target) && has_files() {
        return Err(refusal(format!("{} is not a mount point, and has something in it", paths[0])));
    }
    // A slip in the paths would look like a clean node, and lead to a detach of what is still mounted.
    if paths.iter().all(|path| !is_mounted(path) && !Path::new(path).exists()) {
        let hint = "Correct the paths. If the mounts are gone for certain, create `target_path` as an empty directory";
        return Err(refusal(format!("there is nothing at {}", paths[0])).with_hint(hint));
    }
    Ok(mounter.aliases(&table, &paths))
}
