//! Secrets, read from files at each use so that rotating one needs no restart.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use pillion_schemas::{Fault, Reason, SecretName};
use secrecy::SecretString;

use crate::{files, text};

const MAX_BYTES: usize = 64 * 1024;

#[derive(Clone)]
pub struct Secrets(Option<PathBuf>);

impl Secrets {
    pub fn new(directory: Option<PathBuf>) -> Self {
        Self(directory)
    }

    pub fn path(&self, name: &SecretName) -> Option<PathBuf> {
        Some(self.0.as_ref()?.join(name.as_str()))
    }

    /// Reads the secret's file, without surrounding white space.
    pub async fn read(&self, name: &SecretName) -> Result<SecretString, Fault> {
        let missing = |why: &str| Fault::stalled(Reason::SecretMissing, format!("the secret `{name}` {why}"));
        let Some(directory) = &self.0 else {
            return Err(missing("cannot be read: the service has no --secrets-dir")
                .with_hint("Start the service with `--secrets-dir DIR`"));
        };
        let path = directory.join(name.as_str());
        let read = files::blocking(move || {
            let mut bytes = Vec::new();
            std::fs::File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
            Ok(bytes)
        });
        let unreadable = |error| missing(&format!("cannot be read from {}: {error}", directory.display()));
        let bytes = read.await.map_err(unreadable)?;
        if bytes.len() > MAX_BYTES {
            return Err(missing("is over 64 KiB"));
        }
        match text::decode(&bytes).map_err(unreadable)?.trim() {
            "" => Err(missing("is empty")),
            secret => Ok(secret.into()),
        }
    }
}

/// Reads a token file. An empty file holds no token, as for the `consul` command.
pub fn read_secret(path: &Path) -> io::Result<Option<SecretString>> {
    Ok(unless_blank(&text::read(path)?))
}

pub fn secret_variable(name: &str) -> Option<SecretString> {
    unless_blank(&std::env::var(name).ok()?)
}

fn unless_blank(text: &str) -> Option<SecretString> {
    let secret = text.trim();
    (!secret.is_empty()).then(|| secret.into())
}
