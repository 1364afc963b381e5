//! Finds credentials as Docker keeps them, in its file or with a helper. No error here quotes what either holds.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use pillion_schemas::kinds::Reference;
use pillion_sys::{files, text};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use tokio::io::AsyncWriteExt;

use crate::docker_config::DockerConfig;
use crate::verdict::Error;

const HELPER_TIMEOUT: Duration = Duration::from_secs(20);
/// Docker files the credentials for its own registry under this key.
const HUB_KEY: &str = "https://index.docker.io/v1/";

pub enum Credentials {
    /// The secret is a whole `Authorization` value.
    Basic(SecretString),
    /// The secret is an OAuth refresh token.
    Identity(SecretString),
}

impl Credentials {
    /// The pair is `USER:PASSWORD`.
    pub(crate) fn basic(pair: impl AsRef<[u8]>) -> Self {
        Self::Basic(format!("Basic {}", BASE64_STANDARD.encode(pair)).into())
    }

    /// Returns the forms in which a server could repeat the credentials.
    pub(crate) fn secrets(&self) -> Vec<SecretString> {
        match self {
            Self::Identity(token) => vec![token.clone()],
            Self::Basic(login) => {
                let encoded = login.expose_secret().trim_start_matches("Basic ");
                let pair = BASE64_STANDARD.decode(encoded).unwrap_or_default();
                let pair = String::from_utf8_lossy(&pair);
                let (user, password) = pair.split_once(':').unwrap_or_default();
                // Some registries take a token as the user's name, with no password.
                vec![encoded.into(), if password.is_empty() { user } else { password }.into()]
            }
        }
    }
}

#[derive(Default)]
pub(crate) struct Lookup {
    pub(crate) credentials: Option<Credentials>,
    /// A helper's failure does not stop a pull, as with Docker, but it explains a later refusal.
    pub(crate) helper_failure: Option<String>,
}

/// Credentials are read at each login, so that rotating them needs no restart. `location` is Docker's `config.json`,
/// under any name, or the directory that holds it. A helper that fails is logged and passed over.
pub async fn credentials(location: Option<&Path>, image: &Reference) -> Result<Option<Credentials>, Error> {
    Ok(look_up(location, image).await?.credentials)
}

pub(crate) async fn look_up(location: Option<&Path>, image: &Reference) -> Result<Lookup, Error> {
    let location = location.filter(|path| !path.as_os_str().is_empty());
    let Some(path) = config_path(location).await else { return Ok(Lookup::default()) };
    let unusable = |why: String| Error::unknown(format!("cannot use {}: {why}", path.display()));
    let file = path.clone();
    let text = match files::blocking(move || text::read(file)).await {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(Lookup::default());
        }
        // A service often inherits a HOME that is not its own, and Docker Hub wants a login even from the anonymous.
        Err(error) if error.kind() == ErrorKind::PermissionDenied && location.is_none() => return Ok(Lookup::default()),
        read => read.map_err(|error| unusable(error.to_string()))?,
    };
    let config = DockerConfig::parse(&text).map_err(unusable)?;
    let server = if image.host == Reference::DOCKER_HUB { HUB_KEY } else { &image.host };
    let mut helper_failure = None;
    if let Some(helper) = config.helper(image) {
        match ask_helper(helper, server).await {
            Ok(None) => {}
            Ok(credentials) => return Ok(Lookup { credentials, helper_failure: None }),
            Err(failure) => {
                tracing::warn!(registry = image.host, "{failure}; going on without it");
                helper_failure = Some(failure);
            }
        }
    }
    Ok(Lookup { credentials: config.stored(image).map_err(unusable)?, helper_failure })
}

async fn config_path(location: Option<&Path>) -> Option<PathBuf> {
    let Some(location) = location else {
        return Some(PathBuf::from(std::env::var_os("HOME")?).join(".docker/config.json"));
    };
    let is_directory = tokio::fs::metadata(location).await.is_ok_and(|found| found.is_dir());
    Some(if is_directory { location.join("config.json") } else { location.into() })
}

async fn ask_helper(name: &str, server: &str) -> Result<Option<Credentials>, String> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct HelperOutput {
        username: String,
        secret: String,
    }
    let program = format!("docker-credential-{}", name.replace('/', "_"));
    let failed = |why: String| format!("the credential helper {program} {why}");
    let run = async {
        let mut command = tokio::process::Command::new(&program);
        command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut helper = command.kill_on_drop(true).spawn()?;
        if let Some(mut input) = helper.stdin.take() {
            // A helper that does not read its input may still give an answer.
            let _ = input.write_all(server.as_bytes()).await;
        }
        helper.wait_with_output().await
    };
    let output = tokio::time::timeout(HELPER_TIMEOUT, run).await.map_err(|_| failed("timed out".into()))?;
    let output = output.map_err(|error| failed(format!("cannot be run: {error}")))?;
    match serde_json::from_slice(&output.stdout) {
        Ok(HelperOutput { username, secret }) if username == "<token>" => {
            Ok(Some(Credentials::Identity(secret.into())))
        }
        Ok(HelperOutput { secret, .. }) if secret.is_empty() => Ok(None),
        Ok(HelperOutput { username, secret }) => Ok(Some(Credentials::basic(format!("{username}:{secret}")))),
        Err(_) if String::from_utf8_lossy(&output.stdout).contains("credentials not found") => Ok(None),
        Err(_) => Err(failed(format!("gave no credentials ({})", output.status))),
    }
}
