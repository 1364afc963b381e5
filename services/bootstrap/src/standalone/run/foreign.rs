//! The source of `run --bootstrap FILE`, for a file that another program writes and rewrites.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use pillion_envoy::bootstrap::ForeignBootstrap;
use pillion_envoy::relay::{Credentials, Target};
use pillion_files::File;
use pillion_schemas::{Fault, Reason};
use secrecy::SecretString;

use super::source::Source;
use crate::standalone::CommandError;

pub(super) struct ForeignCredentials {
    path: PathBuf,
    socket: String,
    /// The file last held this. Its writer may empty it or remove it before it writes it again.
    last: Mutex<Option<Arc<ForeignBootstrap>>>,
}

fn read(path: &Path, socket: &str) -> Result<ForeignBootstrap, String> {
    let file = File::open(path)?;
    let document = file.items().next().map(|item| item.value.clone()).unwrap_or_default();
    ForeignBootstrap::split(document, socket).map_err(|problem| format!("{}: {problem}", path.display()))
}

impl ForeignCredentials {
    fn read(&self) -> Result<Arc<ForeignBootstrap>, Fault> {
        let bootstrap = read(&self.path, &self.socket).map_err(|problem| {
            Fault::stalled(Reason::FileError, problem).with_hint(
                "Give `--bootstrap` a file that `consul connect envoy -bootstrap` writes, readable by this user",
            )
        })?;
        Ok(self.last.lock().insert(bootstrap.into()).clone())
    }

    fn read_or_last(&self) -> Result<Arc<ForeignBootstrap>, Fault> {
        self.read().or_else(|fault| self.last.lock().clone().ok_or(fault))
    }
}

impl Credentials for ForeignCredentials {
    async fn token(&self) -> Result<Option<SecretString>, Fault> {
        Ok(self.read_or_last()?.token.clone())
    }

    async fn target(&self) -> Result<Target, Fault> {
        Ok(self.read_or_last()?.target.clone())
    }
}

pub(super) struct ForeignSource {
    credentials: Arc<ForeignCredentials>,
    /// Envoy was started from this.
    first: Option<Arc<ForeignBootstrap>>,
}

impl ForeignSource {
    pub(super) fn new(path: PathBuf, socket: String) -> Self {
        Self { credentials: Arc::new(ForeignCredentials { path, socket, last: Mutex::default() }), first: None }
    }
}

impl Source for ForeignSource {
    type Credentials = ForeignCredentials;

    fn credentials(&self) -> Arc<ForeignCredentials> {
        self.credentials.clone()
    }

    fn files(&self) -> Vec<PathBuf> {
        let named = self.credentials.last.lock().as_ref().map(|last| last.files.clone());
        named.into_iter().flatten().chain([self.credentials.path.clone()]).collect()
    }

    async fn refresh(&mut self) -> Result<String, CommandError> {
        let current = self.credentials.read()?;
        if let Some(first) = &self.first {
            current.try_for(&first.document["node"]).await?;
            if first.document != current.document {
                let path = self.credentials.path.display();
                tracing::warn!(
                    "{path} has changed in more than its way to Consul; Envoy takes the rest at its next start"
                );
            }
        }
        Ok(format!("{:#}\n", self.first.get_or_insert(current).document))
    }
}
