//! Credentials as Docker keeps them, and a registry's challenge. No error here quotes either's contents.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use pillion_schemas::kinds::Reference;
use secrecy::SecretString;
use serde::Deserialize;
use tokio::io::AsyncWriteExt;

use crate::Error;

const HELPER_TIMEOUT: Duration = Duration::from_secs(20);
/// What Docker files its own registry under.
const HUB_KEY: &str = "https://index.docker.io/v1/";

pub enum Credentials {
    /// A whole `Authorization` value.
    Basic(SecretString),
    /// An OAuth refresh token.
    Identity(SecretString),
}

impl Credentials {
    fn basic(user: &str, password: &str) -> Self {
        Self::Basic(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))).into())
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Config {
    auths: BTreeMap<String, Stored>,
    cred_helpers: BTreeMap<String, String>,
    creds_store: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stored {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

/// Read at each login, so that rotating them needs no restart.
pub async fn credentials(directory: Option<&Path>, image: &Reference) -> Result<Option<Credentials>, Error> {
    let host = image.host.as_str();
    let in_home = || std::env::var_os("HOME").map(|home| PathBuf::from(home).join(".docker"));
    let Some(path) = directory.map(Into::into).or_else(in_home).map(|directory| directory.join("config.json")) else {
        return Ok(None);
    };
    let unusable = |why: String| Error::unknown(format!("cannot use {}: {why}", path.display()));
    let text = match tokio::fs::read_to_string(&path).await {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        // A service often inherits a HOME that is not its own, and Docker Hub wants a login even from the anonymous.
        Err(error) if error.kind() == ErrorKind::PermissionDenied && directory.is_none() => return Ok(None),
        read => read.map_err(|error| unusable(error.to_string()))?,
    };
    let config: Config = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| unusable(format!("it is not Docker's JSON (line {})", error.line())))?;

    // How closely a key fits. Podman's may go on with a part of the path; Docker's older ones are URLs.
    let fit = |key: &str| {
        let (is_url, bare) = key.split_once("://").map_or((false, key), |(_, rest)| (true, rest));
        let (named, path) = bare.split_once('/').unwrap_or((bare, ""));
        let path = if is_url { "" } else { path.trim_end_matches('/') };
        let inside = path.is_empty() || format!("{}/", image.path).starts_with(&format!("{path}/"));
        (inside && Reference::parse_host(named).is_ok_and(|named| named == host)).then_some(path.len())
    };
    let helper = config
        .cred_helpers
        .iter()
        .find(|(key, _)| fit(key).is_some())
        .map_or(&config.creds_store, |(_, helper)| helper);
    if !helper.is_empty()
        && let Some(found) = ask_helper(helper, if host == Reference::DOCKER_HUB { HUB_KEY } else { host }).await?
    {
        return Ok(Some(found));
    }
    let usable = |stored| match stored {
        Stored { identitytoken, .. } if !identitytoken.is_empty() => Some(Credentials::Identity(identitytoken.into())),
        Stored { auth, .. } if !auth.is_empty() => Some(Credentials::Basic(format!("Basic {}", auth.trim()).into())),
        Stored { username, password, .. } => (!username.is_empty()).then(|| Credentials::basic(&username, &password)),
    };
    let fitting = config.auths.into_iter().filter_map(|(key, stored)| fit(&key).zip(usable(stored)));
    Ok(fitting.max_by_key(|(fit, _)| *fit).map(|(_, credentials)| credentials))
}

async fn ask_helper(name: &str, server: &str) -> Result<Option<Credentials>, Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Answer {
        username: String,
        secret: String,
    }
    let program = format!("docker-credential-{}", name.replace('/', "_"));
    let failed = |why: String| Error::unknown(format!("the credential helper {program} {why}"));
    let run = async {
        let mut helper = tokio::process::Command::new(&program);
        let mut helper = helper
            .arg("get")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()?;
        if let Some(mut input) = helper.stdin.take() {
            // A helper that does not read says what it has to say all the same.
            let _ = input.write_all(server.as_bytes()).await;
        }
        helper.wait_with_output().await
    };
    let output = tokio::time::timeout(HELPER_TIMEOUT, run).await.map_err(|_| failed("timed out".into()))?;
    let output = output.map_err(|error| failed(format!("cannot be run: {error}")))?;
    match serde_json::from_slice(&output.stdout) {
        Ok(Answer { username, secret }) if username == "<token>" => Ok(Some(Credentials::Identity(secret.into()))),
        Ok(Answer { username, secret }) => Ok((!secret.is_empty()).then(|| Credentials::basic(&username, &secret))),
        Err(_) if String::from_utf8_lossy(&output.stdout).contains("credentials not found") => Ok(None),
        Err(_) => Err(failed(format!("gave no credentials ({})", output.status))),
    }
}

#[derive(Debug, PartialEq)]
pub(crate) enum Challenge {
    Basic,
    Bearer { realm: String, service: Option<String> },
}

impl Challenge {
    /// Reads a `WWW-Authenticate` value.
    pub(crate) fn parse(header: &str) -> Option<Self> {
        let (scheme, mut rest) = header.split_once(' ').unwrap_or((header, ""));
        let mut values = BTreeMap::new();
        while let Some((name, after)) = rest.split_once('=') {
            let (value, after) = match after.strip_prefix('"') {
                Some(quoted) => quoted.split_once('"')?,
                None => after.split_once(',').unwrap_or((after, "")),
            };
            values.insert(name.trim_matches([',', ' ']).to_lowercase(), value.to_owned());
            rest = after;
        }
        match scheme.to_lowercase().as_str() {
            "basic" => Some(Self::Basic),
            "bearer" => Some(Self::Bearer { realm: values.remove("realm")?, service: values.remove("service") }),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_challenges_values_may_hold_commas_and_equals_signs() {
        let parsed =
            Challenge::parse(r#"bearer scope="repository:e:pull,push", Realm="https://a.test/t?x=1",service=hub"#);
        assert_eq!(
            parsed,
            Some(Challenge::Bearer { realm: "https://a.test/t?x=1".into(), service: Some("hub".into()) })
        );
        assert_eq!([Challenge::parse("Basic"), Challenge::parse("Bearer realm=\"x")], [Some(Challenge::Basic), None]);
    }
}
