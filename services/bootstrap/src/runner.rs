//! The reads and writes behind a `proxy`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::{fs, io};

use pillion_consul::Consul;
use pillion_runtime::{Goal, Plan, Reconciler, Secrets, Waker, files};
use pillion_schemas::kinds::proxy::{Proxy, ProxyResult, ProxySpec, Service, XdsAddress};
use pillion_schemas::{Fault, Key};

use crate::plan::{Seen, Step, plan, xds_address};

pub(crate) struct Runner {
    pub(crate) consul: Consul,
    pub(crate) secrets: Secrets,
    pub(crate) output_dir: PathBuf,
    pub(crate) grpc_addr: Option<XdsAddress>,
    pub(crate) grpc_ca_file: Option<PathBuf>,
}

impl Reconciler for Runner {
    type Kind = Proxy;
    /// With the client that saw it, so that one token serves the reads, the writes and the file.
    type Seen = (Seen, Consul);
    type Step = Step;

    const ROUNDS: usize = 6;

    fn identities(_: &Key, spec: &ProxySpec) -> BTreeSet<String> {
        spec.services.iter().flat_map(Service::ids).collect()
    }

    async fn observe(&self, goal: &Goal<ProxySpec>, _: &Waker) -> Result<Self::Seen, Fault> {
        let token = match goal.last_spec().and_then(|spec| spec.token.as_ref()) {
            Some(name) => match self.secrets.read(name).await {
                // A misspelt or removed secret must not block a deletion. Consul still judges the service's own token.
                Err(_) if goal.wanted().is_none() => self.consul.token().await?,
                secret => Some(secret?),
            },
            None => self.consul.token().await?,
        };
        let consul = token.clone().map_or_else(|| self.consul.clone(), |token| self.consul.with_token(token));

        // With no record, only the marks in Consul can say what this resource registered.
        let mut registered =
            if goal.last_spec().is_none() { consul.visible_services().await? } else { BTreeMap::new() };
        let mut ids = goal.stale.clone();
        if let Some(spec) = goal.wanted() {
            ids.extend(Self::identities(&goal.key, spec).into_iter().chain(spec.bootstrapped()));
        }
        for id in ids {
            registered.extend(consul.service(&id).await?.map(|found| (id, found)));
        }

        let path = self.output_dir.join(goal.key.name.as_str()).join("envoy-bootstrap.json");
        let file = files::attempt("read", &path, read_if_there).await?;
        let mut seen =
            Seen { token, registered, path, file, grpc_addr: self.grpc_addr.clone(), agent: None, grpc_ca: None };

        if let Some(spec) =
            goal.wanted().filter(|spec| spec.bootstrapped().is_some_and(|id| seen.registered.contains_key(&id)))
        {
            if spec.xds.is_none() || xds_address(spec, &seen).is_none() {
                seen.agent = Some(consul.agent().await?);
            }
            if let (Some(XdsAddress::Tcp { tls: true, .. }), Some(path)) =
                (xds_address(spec, &seen), &self.grpc_ca_file)
            {
                seen.grpc_ca = Some(files::attempt("read", path, |path| fs::read_to_string(path)).await?);
            }
        }
        Ok((seen, consul))
    }

    fn plan(goal: &Goal<ProxySpec>, (seen, _): &Self::Seen) -> Result<Plan<Step, ProxyResult>, Fault> {
        plan(goal, seen)
    }

    async fn apply(&self, (seen, consul): &mut Self::Seen, step: Step) -> Result<(), Fault> {
        match step {
            Step::Register(service) => consul.register(&service).await,
            Step::Deregister(id) => consul.deregister(&id).await,
            Step::WriteFile(text) => {
                files::attempt("write", &seen.path, move |path| write(path, text.as_bytes())).await
            }
            Step::RemoveFile => files::attempt("remove", &seen.path, remove).await,
        }
    }
}

/// `None` with no directory. With a directory but no file, an empty one, so that the directory gets removed too.
fn read_if_there(path: &Path) -> io::Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let mut beside = path.parent().and_then(|directory| fs::read_dir(directory).ok());
            let only_ours =
                beside.as_mut().is_some_and(|all| all.flatten().all(|entry| entry.path() == files::draft_of(path)));
            Ok(only_ours.then(Vec::new))
        }
        read => read.map(Some),
    }
}

fn write(path: &Path, contents: &[u8]) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    files::replace(path, contents)
}

/// The directory goes too, unless someone else has put files in it.
fn remove(path: &Path) -> io::Result<()> {
    files::remove(path)?;
    match path.parent().map_or(Ok(()), fs::remove_dir) {
        Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(()),
        removed => files::ignore_missing(removed),
    }
}
