//! Finding out, without running anything, that a task would not start.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bollard::models::{ContainerConfig, ContainerCreateBody};
use bollard::query_parameters::{ContainerArchiveInfoOptions, DownloadFromContainerOptions};
use futures::TryStreamExt;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};
use pillion_sys::files;

use super::docker::{Engine, labels, unless_absent};
use super::exec::Runc;
use super::{TRIAL, bundle};
use crate::SYSTEM_PATH;
use crate::group::Group;

/// What decides whether a task's program can be started.
pub(crate) struct Trial<'a> {
    pub(crate) task: &'a str,
    pub(crate) image: Option<String>,
    /// Only the first word of each.
    pub(crate) entrypoint: Option<Vec<String>>,
    pub(crate) command: Vec<String>,
    /// The task's own `PATH`.
    pub(crate) path: Option<String>,
    pub(crate) user: Option<&'a str>,
    pub(crate) volumes: Vec<&'a str>,
}

impl Trial<'_> {
    /// Where the program has to be. `None` if it may be somewhere that is only filled once the task runs.
    fn places(&self, program: &str, path: &str) -> Option<Vec<PathBuf>> {
        let all = match program.contains('/') {
            true => vec![PathBuf::from(program)],
            false => path.split(':').map(|directory| Path::new(directory).join(program)).collect(),
        };
        let mounts = || ["/alloc", "/local", "/secrets", "/proc", "/dev"].iter().chain(&self.volumes);
        let is_known = |place: &PathBuf| place.is_absolute() && !mounts().any(|mount| place.starts_with(mount));
        all.iter().all(is_known).then_some(all)
    }

    fn lacks(&self, what: &str, name: &str, place: &str) -> Fault {
        let message = format!("the task `{}` could not start: there is no {what} {} {place}", self.task, quote(name));
        Fault::stalled(Reason::DriverError, message).with_hint("Correct the task's `config` or its `user`")
    }
}

impl Runc {
    pub(super) async fn try_out(&self, trial: &Trial<'_>) -> Result<(), Fault> {
        self.run(&["--version"]).await?;
        let program = trial.command.first().map_or("", String::as_str);
        let Some(mut places) = trial.places(program, trial.path.as_deref().unwrap_or(SYSTEM_PATH)) else {
            return Ok(());
        };
        places.retain(|place| bundle::host_paths(&self.settings.exec_path).any(|shown| place.starts_with(shown)));
        let can_run = |place: &PathBuf| {
            place.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
        };
        if files::blocking(move || Ok(places.iter().any(can_run))).await.unwrap_or(true) {
            return Ok(());
        }
        Err(trial
            .lacks("program", program, "among the host's files that it sees")
            .with_hint("Correct the task's `command`, or give the runner the program's path as `--exec-path`"))
    }
}

impl Engine {
    /// It looks into a container that is never started.
    pub(super) async fn try_out(&self, group: &Group, trial: &Trial<'_>) -> Result<(), Fault> {
        let (name, _alone) = (group.container(TRIAL), self.trying.lock().await);
        let definition = ContainerCreateBody {
            image: trial.image.clone(),
            entrypoint: trial.entrypoint.clone(),
            cmd: Some(trial.command.clone()).filter(|command| !command.is_empty()),
            labels: Some(labels(group, TRIAL, String::new())),
            ..Default::default()
        };
        self.create(&name, definition).await?;
        let verdict = async { self.find_program(&name, trial).await.and(self.find_user(&name, trial).await) }.await;
        self.remove(&name, Duration::ZERO).await.and(verdict)
    }

    async fn find_program(&self, container: &str, trial: &Trial<'_>) -> Result<(), Fault> {
        let docker = self.client().await?;
        let made = docker.inspect_container(container, None).await.map_err(|error| self.fault(error))?;
        let (program, ContainerConfig { env, .. }) = (made.path.unwrap_or_default(), made.config.unwrap_or_default());
        let of_image = env.iter().flatten().find_map(|pair| pair.strip_prefix("PATH="));
        let Some(places) = trial.places(&program, trial.path.as_deref().or(of_image).unwrap_or(SYSTEM_PATH)) else {
            return Ok(());
        };
        for place in places {
            let options = ContainerArchiveInfoOptions { path: place.display().to_string() };
            // Any other failure says nothing against the program.
            if !matches!(unless_absent(docker.get_container_archive_info(container, Some(options)).await), Ok(None)) {
                return Ok(());
            }
        }
        Err(trial.lacks("program", &program, "in its image"))
    }

    async fn find_user(&self, container: &str, trial: &Trial<'_>) -> Result<(), Fault> {
        let parts = trial.user.unwrap_or_default().split(':').zip([("user", "/etc/passwd"), ("group", "/etc/group")]);
        let names = Vec::from_iter(parts.filter(|(name, _)| !name.bytes().all(|b| b.is_ascii_digit())));
        for (name, (what, table)) in names {
            let options = DownloadFromContainerOptions { path: table.into() };
            let download = self.client().await?.download_from_container(container, Some(options));
            let is_listed = match unless_absent(download.map_ok(|chunk| chunk.to_vec()).try_concat().await) {
                Ok(archive) => archive.is_some_and(|archive| may_list(&archive, name)),
                Err(_) => true,
            };
            if !is_listed {
                return Err(trial.lacks(what, name, "in its image"));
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
