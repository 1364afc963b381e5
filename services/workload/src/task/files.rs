//! The files that a task is given: its resolv.conf, a proxy's bootstrap, and a native task's token and certificates.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use pillion_consul::Endpoint;
use pillion_schemas::kinds::proxy::ProxySpec;
use pillion_schemas::{Fault, Reason};
use pillion_sys::{Secrets, files, sha256};
use secrecy::ExposeSecret;

use super::environment::tls_files;
use super::{BOOTSTRAP, TOKEN, TaskSpec};
use crate::group::{Group, names_in};
use crate::record::GroupRecord;

const RESOLV_CONF: &str = "resolv.conf";

/// A task's file may hold a secret, so it has no `Debug`.
#[derive(Clone)]
pub(crate) struct TaskFile {
    pub(crate) task: String,
    pub(crate) name: &'static str,
    contents: Vec<u8>,
}

/// This is how the files on disk differ from what the tasks should have.
#[derive(Default)]
pub(crate) struct FileChanges {
    pub(crate) outdated: Vec<TaskFile>,
    /// These are the directories of tasks that have left the group, and the secrets that a task is no longer given.
    pub(crate) unwanted: Vec<PathBuf>,
    /// Each of these tasks has a file that cannot be had.
    pub(crate) unavailable: BTreeMap<String, Fault>,
    pub(crate) without_name_server: Vec<String>,
}

pub(crate) struct FileSources<'a> {
    pub(crate) group: &'a Group,
    pub(crate) record: &'a GroupRecord,
    pub(crate) secrets: &'a Secrets,
    pub(crate) consul: &'a Endpoint,
}

async fn read(path: &Path) -> Result<Vec<u8>, Fault> {
    files::attempt("read", path, |path| fs::read(path)).await
}

impl FileSources<'_> {
    /// `resolv_conf` is told whether a task is isolated, and `has_instance` says whether a driver still has one.
    pub(crate) async fn compare(
        &self,
        tasks: &[TaskSpec<'_>],
        resolv_conf: impl Fn(bool) -> String,
        has_instance: impl Fn(&str) -> bool,
    ) -> Result<FileChanges, Fault> {
        let mut changes = FileChanges::default();
        for task in tasks {
            let resolv_conf = resolv_conf(task.is_isolated);
            if task.is_isolated && !resolv_conf.contains("nameserver") {
                changes.without_name_server.push(task.name.clone());
            }
            let mut wanted = vec![(RESOLV_CONF, resolv_conf.into_bytes())];
            match self.secrets(task).await {
                Ok(secrets) => wanted.extend(secrets),
                Err(fault) => _ = changes.unavailable.insert(task.name.clone(), fault),
            }
            for (name, contents) in wanted {
                let file = TaskFile { task: task.name.clone(), name, contents };
                if !read(&file.path(self.group)).await.is_ok_and(|on_disk| on_disk == file.contents) {
                    changes.outdated.push(file);
                }
            }
        }
        for name in self.group.tasks_on_disk().await? {
            let directory = self.group.task_directory(&name);
            if let Some(task) = tasks.iter().find(|task| task.name == name) {
                let secrets = directory.join("secrets");
                let names = files::attempt("read", &secrets, names_in).await?;
                let unwanted = names.iter().filter(|name| !self.is_given(task, name));
                changes.unwanted.extend(unwanted.map(|name| secrets.join(name)));
            } else if !self.record.tasks.contains_key(&name) && !has_instance(&name) {
                changes.unwanted.push(directory);
            }
        }
        Ok(changes)
    }

    fn is_given(&self, task: &TaskSpec<'_>, secret: &str) -> bool {
        match (secret, task.native_of) {
            (BOOTSTRAP | ProxySpec::RELAY_SOCKET, _) => task.proxy_of.is_some(),
            (TOKEN, Some(service)) => service.token.is_some(),
            (_, native) => native.is_some() && tls_files(self.consul).any(|(_, name, _)| name == secret),
        }
    }

    async fn secrets(&self, task: &TaskSpec<'_>) -> Result<Vec<(&'static str, Vec<u8>)>, Fault> {
        let Some(service) = task.proxy_of else { return self.credentials(task).await };
        let result = |field| self.record.result(&self.group.proxy(&service.name), field);
        let (Some(original), Some(hash)) = (result("path"), result("sha256")) else { return Ok(Vec::new()) };
        let copy = self.group.task_directory(&task.name).join("secrets").join(BOOTSTRAP);
        if read(&copy).await.is_ok_and(|copy| sha256(&copy) == hash) {
            return Ok(Vec::new());
        }
        let hint = "Let the runner read the bootstrap runner's `--output-dir`, at the same path";
        let contents = read(original.as_ref()).await.map_err(|fault| fault.with_hint(hint))?;
        // With the hash, a status cannot have any file copied whose contents its writer did not know.
        if sha256(&contents) != hash {
            let message = format!("the bootstrap at {original} is not the one that its status describes");
            return Err(Fault::awaited(Reason::PartPending, message));
        }
        Ok(vec![(BOOTSTRAP, contents)])
    }

    /// Reads what a native task gets in `/secrets`. Any other task has no credentials.
    pub(crate) async fn credentials(&self, task: &TaskSpec<'_>) -> Result<Vec<(&'static str, Vec<u8>)>, Fault> {
        let mut all = Vec::new();
        let Some(service) = task.native_of else { return Ok(all) };
        if let Some(name) = &service.token {
            all.push((TOKEN, self.secrets.read(name).await?.expose_secret().into()));
        }
        for (variable, name, original) in tls_files(self.consul) {
            // The path is not shown: it may be the key itself, given by mistake.
            // The copy is plain UTF-8, since the task's own TLS library may read nothing else.
            let original = original.clone();
            let contents = files::blocking(move || pillion_sys::text::read(original)).await.map_err(|error| {
                Fault::stalled(Reason::FileError, format!("cannot read the file that {variable} names: {error}"))
            })?;
            all.push((name, contents.into_bytes()));
        }
        Ok(all)
    }
}

impl TaskFile {
    pub(crate) fn path(&self, group: &Group) -> PathBuf {
        let directory = group.task_directory(&self.task);
        if self.name == RESOLV_CONF { directory.join(self.name) } else { directory.join("secrets").join(self.name) }
    }

    /// Writes the file, and makes the directories of its task and its group.
    pub(crate) fn write(&self, group: &Group) -> io::Result<()> {
        let (own, shared) = (group.task_directory(&self.task), group.directory.join("alloc"));
        let modes =
            [(shared, 0o1777), (group.sockets(), 0o755), (own.join("local"), 0o777), (own.join("secrets"), 0o755)];
        for (directory, mode) in modes {
            fs::create_dir_all(&directory)?;
            fs::set_permissions(directory, Permissions::from_mode(mode))?;
        }
        let fill = |file: &mut fs::File| {
            file.set_permissions(Permissions::from_mode(0o644))?;
            file.write_all(&self.contents)
        };
        if self.name != RESOLV_CONF {
            return files::replace_with(&self.path(group), fill);
        }
        // resolv.conf is mounted by itself, so a task would go on seeing a file that was replaced.
        let mut file = fs::File::options().write(true).create(true).truncate(false).open(self.path(group))?;
        fill(&mut file)?;
        file.set_len(self.contents.len() as u64)
    }
}
