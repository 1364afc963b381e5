//! Reads the text of Docker's `config.json`, and chooses what it holds for an image. No error here quotes a value.

use std::collections::BTreeMap;

use base64::alphabet;
use base64::engine::{DecodePaddingMode, Engine, GeneralPurpose, GeneralPurposeConfig};
use pillion_schemas::kinds::Reference;
use pillion_schemas::text::quote;
use serde::Deserialize;
use serde_json::Value;

use crate::auth::Credentials;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct DockerConfig {
    auths: BTreeMap<String, AuthEntry>,
    credhelpers: BTreeMap<String, String>,
    credsstore: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AuthEntry {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

impl DockerConfig {
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        let json = serde_json::from_str(text).map_err(|error| format!("it is not JSON (line {})", error.line()))?;
        let config: Option<Self> = serde_path_to_error::deserialize(as_go_reads(json)).map_err(|error| {
            format!("it is not Docker's JSON ({} has the wrong type)", quote(&error.path().to_string()))
        })?;
        Ok(config.unwrap_or_default())
    }

    /// Returns the name of the credential helper for the image, if there is one.
    pub fn helper(&self, image: &Reference) -> Option<&str> {
        let own = self.credhelpers.iter().find(|(key, _)| fit(key, image).is_some());
        let name = own.map_or(&self.credsstore, |(_, name)| name);
        (!name.is_empty()).then_some(name)
    }

    /// Returns the credentials that the file itself holds for the image. The key with the longest path wins.
    pub fn stored(&self, image: &Reference) -> Result<Option<Credentials>, String> {
        let filled = self.auths.iter().filter(|(_, entry)| entry.holds_a_login());
        let fitting = filled.filter_map(|(key, entry)| Some((fit(key, image)?, entry)));
        let Some((_, entry)) = fitting.max_by_key(|(fit, _)| *fit) else { return Ok(None) };
        let malformed = || format!("the `auth` for {} is not the base64 of USER:PASSWORD", image.host);
        entry.credentials().map(Some).ok_or_else(malformed)
    }
}

impl AuthEntry {
    fn holds_a_login(&self) -> bool {
        [&self.identitytoken, &self.auth, &self.username].iter().any(|field| !field.trim().is_empty())
    }

    fn credentials(&self) -> Option<Credentials> {
        if !self.identitytoken.is_empty() {
            return Some(Credentials::Identity(self.identitytoken.as_str().into()));
        }
        // The `base64` command wraps its output at 76 columns.
        let encoded = String::from_iter(self.auth.split_whitespace());
        if encoded.is_empty() {
            return Some(Credentials::basic(format!("{}:{}", self.username, self.password)));
        }
        BASE64.decode(encoded).ok().filter(|pair| pair.contains(&b':')).map(Credentials::basic)
    }
}

/// Docker reads the file with Go, which ignores the case of a field's name and takes a null for an absent value.
fn as_go_reads(json: Value) -> Value {
    let Value::Object(fields) = json else { return json };
    let present = fields.into_iter().filter(|(_, value)| !value.is_null());
    present.map(|(name, value)| (name.to_lowercase(), as_go_reads(value))).collect()
}

/// Returns the length of the key's path, if the key covers the image. Podman's keys may include a part of the path,
/// and Docker's older ones are URLs.
fn fit(key: &str, image: &Reference) -> Option<usize> {
    let (is_url, bare) = key.split_once("://").map_or((false, key), |(_, rest)| (true, rest));
    let (named, path) = bare.split_once('/').unwrap_or((bare, ""));
    let path = if is_url { "" } else { path.trim_end_matches('/') };
    let inside = path.is_empty() || format!("{}/", image.path).starts_with(&format!("{path}/"));
    (inside && Reference::parse_host(named).is_ok_and(|named| named == image.host)).then_some(path.len())
}

#[cfg(test)]
mod tests {
    use secrecy::ExposeSecret;

    use super::*;

    fn login(text: &str) -> Result<Option<String>, String> {
        let stored = DockerConfig::parse(text)?.stored(&"hub.test/team/e".parse().unwrap())?;
        Ok(stored.map(|(Credentials::Basic(secret) | Credentials::Identity(secret))| secret.expose_secret().into()))
    }

    #[test]
    fn what_is_empty_or_null_holds_no_login() {
        let nulls = r#"{"auths": null, "credHelpers": null, "credsStore": null}"#;
        let entries = r#"{"auths": {"hub.test": null, "hub.test/team": {"auth": null, "username": ""}}}"#;
        for text in ["", " \r\n", "null", "{}", nulls, entries] {
            assert_eq!(login(text), Ok(None), "{text}");
        }
    }

    #[test]
    fn a_login_is_the_same_however_it_is_spelt() {
        for entry in [
            r#"{"auth": "b3BzOnNlc2FtZQ=="}"#,
            r#"{"auth": "b3BzOn\nNlc2\r\nFt ZQ==\n", "identitytoken": null}"#,
            r#"{"auth": "b3BzOnNlc2FtZQ"}"#,
            r#"{"Username": "ops", "Password": "sesame", "auth": ""}"#,
        ] {
            let text = format!(r#"{{"Auths": {{"hub.test": {entry}, "other.test": {{"auth": "?"}}}}}}"#);
            assert_eq!(login(&text), Ok(Some("Basic b3BzOnNlc2FtZQ==".into())), "{entry}");
        }
    }

    #[test]
    fn a_mistake_is_located_but_not_quoted() {
        let error = |text| login(text).unwrap_err();
        assert_eq!(error("{\n\"auths\": sesame}"), "it is not JSON (line 2)");
        assert_eq!(
            error(r#"{"auths": {"hub.test": "sesame"}}"#),
            "it is not Docker's JSON (`auths.hub.test` has the wrong type)"
        );
        assert_eq!(error(r#"{"auths": {"a\nb": 1}}"#), r"it is not Docker's JSON (`auths.a\nb` has the wrong type)");
        for text in
            [r#"{"auths": {"hub.test": {"auth": "ops:sesame"}}}"#, r#"{"auths": {"hub.test": {"auth": "b3Bz"}}}"#]
        {
            assert_eq!(error(text), "the `auth` for hub.test is not the base64 of USER:PASSWORD");
        }
    }
}
