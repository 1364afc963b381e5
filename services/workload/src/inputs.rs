//! The files that a task is given: its resolver, a proxy's bootstrap, and a native task's token and certificates.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use pillion_consul::Endpoint;
use pillion_schemas::{Fault, Reason};
use pillion_sys::{Secrets, files, sha256};
use secrecy::ExposeSecret;

use crate::environment::tls_files;
use crate::group::{Group, names_in};
use crate::launch::{BOOTSTRAP, Member, TOKEN};
use crate::memory::Memory;

/// It may hold a secret.
#[derive(Clone)]
pub(crate) struct Input {
    pub(crate) path: PathBuf,
    contents: Vec<u8>,
}

pub(crate) struct Sources<'a> {
    pub(crate) group: &'a Group,
    pub(crate) memory: &'a Memory,
    pub(crate) secrets: &'a Secrets,
    pub(crate) consul: &'a Endpoint,
}

async fn read(path: &Path) -> Result<Vec<u8>, Fault> {
    files::attempt("read", path, |path| fs::read(path)).await
}

impl Sources<'_> {
    /// Those of the task's files that differ from what they should be, and why any other cannot be had.
    pub(crate) async fn outdated(&self, member: &Member<'_>, resolver: String) -> (Vec<Input>, Option<Fault>) {
        let directory = self.group.task_directory(&member.name);
        let mut wanted = vec![Input { path: directory.join("resolv.conf"), contents: resolver.into() }];
        let fault = self.add_secrets(member, &directory.join("secrets"), &mut wanted).await.err();
        let mut outdated = Vec::new();
        for input in wanted {
            if read(&input.path).await.ok().as_ref() != Some(&input.contents) {
                outdated.push(input);
            }
        }
        (outdated, fault)
    }

    /// The directories of tasks that have left the group, and the secrets that a task is no longer given.
    pub(crate) async fn unwanted(
        &self,
        members: &[Member<'_>],
        exists: impl Fn(&str) -> bool,
    ) -> Result<Vec<PathBuf>, Fault> {
        let (mut all, list) = (Vec::new(), async |path: &Path| files::attempt("read", path, names_in).await);
        for task in list(&self.group.tasks_directory()).await? {
            let directory = self.group.task_directory(&task);
            let Some(member) = members.iter().find(|member| member.name == task) else {
                all.extend((!self.memory.tasks.contains_key(&task) && !exists(&task)).then_some(directory));
                continue;
            };
            let is_given = |name: &String| match (name.as_str(), member.native_of) {
                (BOOTSTRAP, _) => member.proxy_of.is_some(),
                (TOKEN, Some(service)) => service.token.is_some(),
                (_, native) => native.is_some() && tls_files(self.consul).any(|(_, given, _)| given == name),
            };
            let secrets = directory.join("secrets");
            all.extend(list(&secrets).await?.iter().filter(|name| !is_given(name)).map(|name| secrets.join(name)));
        }
        Ok(all)
    }

    /// What a native task gets in `/secrets`, by name.
    pub(crate) async fn credentials(&self, member: &Member<'_>) -> Result<Vec<(&'static str, Vec<u8>)>, Fault> {
        let (Some(service), mut all) = (member.native_of, Vec::new()) else { return Ok(Vec::new()) };
        if let Some(name) = &service.token {
            all.push((TOKEN, self.secrets.read(name).await?.expose_secret().into()));
        }
        for (variable, name, original) in tls_files(self.consul) {
            // The path is not shown: it may be the key itself, given by mistake.
            let contents = tokio::fs::read(original).await.map_err(|error| {
                Fault::stalled(Reason::FileError, format!("cannot read the file that {variable} names: {error}"))
            })?;
            all.push((name, contents));
        }
        Ok(all)
    }

    async fn add_secrets(&self, member: &Member<'_>, directory: &Path, all: &mut Vec<Input>) -> Result<(), Fault> {
        let credentials = self.credentials(member).await?;
        all.extend(credentials.into_iter().map(|(name, contents)| Input { path: directory.join(name), contents }));
        let Some(part) = member.proxy_of.map(|service| self.group.part("proxy", &service.name)) else { return Ok(()) };
        let Some((original, hash)) = self.memory.result(&part, "path").zip(self.memory.result(&part, "sha256")) else {
            return Ok(());
        };
        let path = directory.join(BOOTSTRAP);
        if read(&path).await.is_ok_and(|copy| sha256(&copy) == hash) {
            return Ok(());
        }
        // With the hash, a status cannot have any file copied whose contents its writer did not know.
        let contents = read(original.as_ref()).await.map_err(|fault| {
            fault.with_hint("Let the runner read the bootstrap runner's `--output-dir`, at the same path")
        })?;
        if sha256(&contents) != hash {
            return Err(Fault::awaited(
                Reason::PartPending,
                format!("the bootstrap at {original} is not the one that its status describes"),
            ));
        }
        all.push(Input { path, contents });
        Ok(())
    }
}

impl Input {
    /// Also makes the directories of its task and its group.
    pub(crate) fn write(&self, group: &Group, task: &str) -> io::Result<()> {
        let (own, shared) = (group.task_directory(task), group.directory.join("alloc"));
        for (directory, mode) in
            [(shared, 0o1777), (group.sockets(), 0o755), (own.join("local"), 0o777), (own.join("secrets"), 0o755)]
        {
            fs::create_dir_all(&directory)?;
            fs::set_permissions(directory, Permissions::from_mode(mode))?;
        }
        let fill = |file: &mut fs::File| {
            file.set_permissions(Permissions::from_mode(0o644)).and_then(|()| file.write_all(&self.contents))
        };
        if self.path.parent() != Some(&own) {
            return files::replace_with(&self.path, fill);
        }
        // This one is mounted by itself, so a task would go on seeing a file that was replaced.
        let mut file = fs::File::options().write(true).create(true).truncate(false).open(&self.path)?;
        fill(&mut file).and_then(|()| file.set_len(self.contents.len() as u64))
    }
}
