//! Reads the secrets for a plugin's calls, and keeps them out of whatever that plugin says later.
//!
//! A plugin may repeat in any answer what an earlier call gave it, even in one about another volume.

use std::collections::{HashMap, VecDeque};

use parking_lot::Mutex;
use pillion_schemas::kinds::volume::SecretUse;
use pillion_schemas::{Fault, Reason, SecretName};
use pillion_sys::Secrets;
use pillion_sys::redact::redact;
use secrecy::ExposeSecret;

use crate::machine::{Context, VolumeSettings};

/// A mount can outlast a rotation, so this many contents of each file are remembered.
const KEPT_VERSIONS: usize = 8;

pub(crate) struct PluginSecrets {
    files: Secrets,
    known: Mutex<HashMap<SecretName, VecDeque<Context>>>,
}

impl PluginSecrets {
    pub(crate) fn new(files: Secrets) -> Self {
        Self { files, known: Mutex::default() }
    }

    /// Secrets are read on the machine that makes the call, so that they never cross the bus.
    pub(crate) async fn for_call(&self, volume: &VolumeSettings, call: SecretUse) -> Result<Context, Fault> {
        self.recall(volume).await;
        match volume.secrets.get(&call).or(volume.secret.as_ref()) {
            Some(name) => self.read(name).await,
            None => Ok(Context::new()),
        }
    }

    /// Learns the secrets that the plugin may have had for the volume before this process began.
    pub(crate) async fn recall(&self, volume: &VolumeSettings) {
        for name in volume.secret.iter().chain(volume.secrets.values()) {
            // Some of the files are on other machines only, and a release must not depend on any.
            if !self.known.lock().contains_key(name) {
                let _ = self.read(name).await;
            }
        }
    }

    async fn read(&self, name: &SecretName) -> Result<Context, Fault> {
        let values: Context = serde_json::from_str(self.files.read(name).await?.expose_secret()).map_err(|_| {
            Fault::stalled(Reason::SecretMissing, format!("the secret `{name}` is not a JSON object of strings"))
                .with_hint(r#"Write the file as {"key": "value"}"#)
        })?;
        let mut known = self.known.lock();
        let versions = known.entry(name.clone()).or_default();
        versions.retain(|version| *version != values);
        versions.push_front(values.clone());
        versions.truncate(KEPT_VERSIONS);
        Ok(values)
    }

    /// Call this before the words are cut short, and before they reach a log, a status or the bus.
    pub(crate) fn hide(&self, words: &str) -> String {
        redact(words, self.known.lock().values().flatten().flat_map(Context::values).map(String::as_str))
    }
}
