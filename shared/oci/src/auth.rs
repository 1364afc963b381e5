//! Credentials as Docker keeps them, and a registry's challenge. No error here quotes either's contents.

use std::collections::BTreeMap;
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

pub(crate) enum Credentials {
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
pub(crate) async fn credentials(directory: Option<&Path>, host: &str) -> Result<Option<Credentials>, Error> {
    let in_home = || std::env::var_os("HOME").map(|home| PathBuf::from(home).join(".docker"));
    let Some(path) = directory.map(Into::into).or_else(in_home).map(|directory| directory.join("config.json")) else {
        return Ok(None);
    };
    let unusable = |why: String| Error::unknown(format!("cannot use {}: {why}", path.display()));
    let text = match tokio::fs::read_to_string(&path).await {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        read => read.map_err(|error| unusable(error.to_string()))?,
    };
    let config: Config = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| unusable(format!("it is not Docker's JSON (line {})", error.line())))?;

    let names_host = |key: &String| {
        let bare = key.split_once("://").map_or(key.as_str(), |(_, rest)| rest).split('/').next().unwrap_or_default();
        Reference::parse_host(bare).is_ok_and(|named| named == host)
    };
    let helper =
        config.cred_helpers.iter().find(|(key, _)| names_host(key)).map_or(&config.creds_store, |(_, helper)| helper);
    if !helper.is_empty()
        && let Some(found) = ask_helper(helper, if host == Reference::DOCKER_HUB { HUB_KEY } else { host }).await?
    {
        return Ok(Some(found));
    }
    Ok(config.auths.into_iter().find(|(key, _)| names_host(key)).and_then(|(_, stored)| match stored {
        Stored { identitytoken, .. } if !identitytoken.is_empty() => Some(Credentials::Identity(identitytoken.into())),
        Stored { auth, .. } if !auth.is_empty() => Some(Credentials::Basic(format!("Basic {}", auth.trim()).into())),
        Stored { username, password, .. } => (!username.is_empty()).then(|| Credentials::basic(&username, &password)),
    }))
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
