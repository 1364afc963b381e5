//! Finds credentials as Docker keeps them, and reads a registry's challenge. No error here quotes either's contents.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use pillion_schemas::kinds::Reference;
use pillion_sys::{files, text};
use secrecy::SecretString;
use serde::Deserialize;
use tokio::io::AsyncWriteExt;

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
    fn basic(user: &str, password: &str) -> Self {
        Self::Basic(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))).into())
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DockerConfig {
    auths: BTreeMap<String, AuthEntry>,
    cred_helpers: BTreeMap<String, String>,
    creds_store: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AuthEntry {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

/// Credentials are read at each login, so that rotating them needs no restart.
pub async fn credentials(directory: Option<&Path>, image: &Reference) -> Result<Option<Credentials>, Error> {
    let host = image.host.as_str();
    let in_home = || std::env::var_os("HOME").map(|home| PathBuf::from(home).join(".docker"));
    let Some(path) = directory.map(Into::into).or_else(in_home).map(|directory| directory.join("config.json")) else {
        return Ok(None);
    };
    let unusable = |why: String| Error::unknown(format!("cannot use {}: {why}", path.display()));
    let file = path.clone();
    let text = match files::blocking(move || text::read(file)).await {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        // A service often inherits a HOME that is not its own, and Docker Hub wants a login even from the anonymous.
        Err(error) if error.kind() == ErrorKind::PermissionDenied && directory.is_none() => return Ok(None),
        read => read.map_err(|error| unusable(error.to_string()))?,
    };
    let config: DockerConfig = serde_json::from_str(&text)
        .map_err(|error| unusable(format!("it is not Docker's JSON (line {})", error.line())))?;

    // The key with the longest path wins. Podman's keys may include a part of the path; Docker's older ones are URLs.
    let fit = |key: &str| {
        let (is_url, bare) = key.split_once("://").map_or((false, key), |(_, rest)| (true, rest));
        let (named, path) = bare.split_once('/').unwrap_or((bare, ""));
        let path = if is_url { "" } else { path.trim_end_matches('/') };
        let inside = path.is_empty() || format!("{}/", image.path).starts_with(&format!("{path}/"));
        (inside && Reference::parse_host(named).is_ok_and(|named| named == host)).then_some(path.len())
    };
    let own_helper = config.cred_helpers.iter().find(|(key, _)| fit(key).is_some());
    let helper = own_helper.map_or(&config.creds_store, |(_, helper)| helper);
    if !helper.is_empty()
        && let Some(found) = ask_helper(helper, if host == Reference::DOCKER_HUB { HUB_KEY } else { host }).await?
    {
        return Ok(Some(found));
    }
    let usable = |stored| match stored {
        AuthEntry { identitytoken, .. } if !identitytoken.is_empty() => {
            Some(Credentials::Identity(identitytoken.into()))
        }
        AuthEntry { auth, .. } if !auth.is_empty() => Some(Credentials::Basic(format!("Basic {}", auth.trim()).into())),
        AuthEntry { username, .. } if username.is_empty() => None,
        AuthEntry { username, password, .. } => Some(Credentials::basic(&username, &password)),
    };
    let fitting = config.auths.into_iter().filter_map(|(key, stored)| fit(&key).zip(usable(stored)));
    Ok(fitting.max_by_key(|(fit, _)| *fit).map(|(_, credentials)| credentials))
}

async fn ask_helper(name: &str, server: &str) -> Result<Option<Credentials>, Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct HelperOutput {
        username: String,
        secret: String,
    }
    let program = format!("docker-credential-{}", name.replace('/', "_"));
    let failed = |why: String| Error::unknown(format!("the credential helper {program} {why}"));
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
        Ok(HelperOutput { username, secret }) => Ok(Some(Credentials::basic(&username, &secret))),
        Err(_) if String::from_utf8_lossy(&output.stdout).contains("credentials not found") => Ok(None),
        Err(_) => Err(failed(format!("gave no credentials ({})", output.status))),
    }
}

#[derive(Debug, PartialEq)]
pub enum Challenge {
    Basic,
    Bearer { realm: String, service: Option<String> },
}

impl Challenge {
    /// Returns the first challenge in a `WWW-Authenticate` value that pillion can answer.
    pub fn parse(header: &str) -> Option<Self> {
        http_auth::ChallengeParser::new(header).flatten().find_map(|challenge| {
            let parameter = |wanted: &str| {
                let (_, value) = challenge.params.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted))?;
                Some(value.to_unescaped())
            };
            match challenge.scheme.to_lowercase().as_str() {
                "basic" => Some(Self::Basic),
                "bearer" => Some(Self::Bearer { realm: parameter("realm")?, service: parameter("service") }),
                _ => None,
            }
        })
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

    #[test]
    fn a_scheme_that_pillion_does_not_speak_is_passed_over() {
        let parsed = Challenge::parse(r#"Negotiate, Bearer realm="https://a.test/t",service="""#);
        assert_eq!(parsed, Some(Challenge::Bearer { realm: "https://a.test/t".into(), service: Some("".into()) }));
        assert_eq!(Challenge::parse(r#"BASIC realm="Sonatype Nexus", charset="UTF-8""#), Some(Challenge::Basic));
    }
}
