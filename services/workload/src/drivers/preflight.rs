//! A preflight finds out, without running a task, whether it is sure not to start.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bollard::models::ContainerCreateBody;
use bollard::query_parameters::{ContainerArchiveInfoOptions, DownloadFromContainerOptions};
use futures::TryStreamExt;
use pillion_schemas::Fault;
use pillion_schemas::text::quote;
use pillion_sys::files;

use super::docker::{DockerDriver, labels, unless_absent};
use super::exec::ExecDriver;
use super::{PREFLIGHT, bundle};
use crate::SYSTEM_PATH;
use crate::faults::driver_error;
use crate::group::Group;

pub(crate) type PreflightResults = BTreeMap<String, Result<(), Fault>>;

#[derive(Default)]
pub(crate) struct Preflight {
    pub(crate) task: String,
    pub(crate) image: Option<String>,
    /// The entry point and the command hold only their first words.
    pub(crate) entrypoint: Option<Vec<String>>,
    pub(crate) command: Vec<String>,
    /// This is the task's own `PATH`, if it sets one.
    pub(crate) path: Option<String>,
    pub(crate) user: Option<String>,
    pub(crate) volumes: Vec<String>,
}

impl Preflight {
    /// Lists where the program can be. Returns `None` if it may be somewhere that is only filled once the task runs.
    fn places(&self, program: &str, default_path: &str) -> Option<Vec<PathBuf>> {
        let path = if program.contains('/') { "" } else { self.path.as_deref().unwrap_or(default_path) };
        let all = Vec::from_iter(path.split(':').map(|directory| Path::new(directory).join(program)));
        let mut mounts = vec!["/alloc", "/local", "/secrets", "/proc", "/dev"];
        mounts.extend(self.volumes.iter().map(String::as_str));
        let is_known = |place: &PathBuf| place.is_absolute() && !mounts.iter().any(|mount| place.starts_with(mount));
        all.iter().all(is_known).then_some(all)
    }

    fn lacks(&self, what: &str, name: &str, place: &str) -> Fault {
        let message = format!("the task `{}` could not start: there is no {what} {} {place}", self.task, quote(name));
        driver_error(message).with_hint("Correct the task's `config` or its `user`")
    }
}

impl ExecDriver {
    pub(crate) async fn preflight(&self, preflight: &Preflight) -> Result<(), Fault> {
        self.run(&["--version"]).await?;
        let program = preflight.command.first().map_or("", String::as_str);
        let Some(mut places) = preflight.places(program, SYSTEM_PATH) else { return Ok(()) };
        places.retain(|place| bundle::host_paths(&self.settings.exec_path).any(|shown| place.starts_with(shown)));
        let can_run = |place: &PathBuf| {
            place.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
        };
        if files::blocking(move || Ok(places.iter().any(can_run))).await.unwrap_or(true) {
            return Ok(());
        }
        Err(preflight
            .lacks("program", program, "among the host's files that it sees")
            .with_hint("Correct the task's `command`, or give the runner the program's path as `--exec-path`"))
    }
}

impl DockerDriver {
    /// Looks into a container that is never started.
    pub(crate) async fn preflight(&self, group: &Group, preflight: &Preflight) -> Result<(), Fault> {
        let (name, _guard) = (group.container(PREFLIGHT), self.preflight_lock.lock().await);
        let definition = ContainerCreateBody {
            image: preflight.image.clone(),
            entrypoint: preflight.entrypoint.clone(),
            cmd: Some(preflight.command.clone()).filter(|command| !command.is_empty()),
            labels: Some(labels(group, PREFLIGHT, "")),
            ..Default::default()
        };
        self.create(&name, definition).await?;
        let verdict = self.find_program(&name, preflight).await.and(self.find_user(&name, preflight).await);
        self.remove(&name, Duration::ZERO).await.and(verdict)
    }

    async fn find_program(&self, container: &str, preflight: &Preflight) -> Result<(), Fault> {
        let docker = self.client().await?;
        let made = self.call(|docker| docker.inspect_container(container, None)).await?;
        let program = made.path.unwrap_or_default();
        let env = made.config.unwrap_or_default().env;
        let of_image = env.iter().flatten().find_map(|pair| pair.strip_prefix("PATH="));
        let Some(places) = preflight.places(&program, of_image.unwrap_or(SYSTEM_PATH)) else { return Ok(()) };
        for place in places {
            let options = ContainerArchiveInfoOptions { path: place.display().to_string() };
            // Any other failure says nothing against the program.
            if !matches!(unless_absent(docker.get_container_archive_info(container, Some(options)).await), Ok(None)) {
                return Ok(());
            }
        }
        Err(preflight.lacks("program", &program, "in its image"))
    }

    async fn find_user(&self, container: &str, preflight: &Preflight) -> Result<(), Fault> {
        let tables = [("user", "/etc/passwd"), ("group", "/etc/group")];
        let ids = preflight.user.as_deref().unwrap_or_default().split(':').zip(tables);
        let names = Vec::from_iter(ids.filter(|(name, _)| !name.bytes().all(|b| b.is_ascii_digit())));
        for (name, (what, table)) in names {
            let options = DownloadFromContainerOptions { path: table.into() };
            let download = self.client().await?.download_from_container(container, Some(options));
            let is_listed = match unless_absent(download.map_ok(|chunk| chunk.to_vec()).try_concat().await) {
                Ok(archive) => archive.is_some_and(|archive| may_list(&archive, name)),
                Err(_) => true,
            };
            if !is_listed {
                return Err(preflight.lacks(what, name, "in its image"));
            }
        }
        Ok(())
    }
}

/// `archive` is a tar of one file. If that is a link, it says nothing.
fn may_list(archive: &[u8], name: &str) -> bool {
    let mut archive = tar::Archive::new(archive);
    let file = archive.entries().ok().and_then(|mut entries| entries.next()?.ok());
    let text = file.filter(|file| file.header().entry_type().is_file()).map(std::io::read_to_string);
    text.and_then(Result::ok).is_none_or(|text| text.lines().any(|line| line.split(':').next() == Some(name)))
}
