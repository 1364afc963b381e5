//! The settings that the `consul` and `nomad` commands have in common.

use std::fmt;
use std::path::PathBuf;

use secrecy::SecretString;

/// Whose agent it is, for messages.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Product {
    Consul,
    Nomad,
}

impl Product {
    /// Such as `CONSUL_CACERT`.
    pub(crate) fn variable(self, name: &str) -> String {
        format!("{}_{name}", self.to_string().to_uppercase())
    }
}

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// An empty value is none, as it is for those commands.
#[derive(Clone)]
pub struct Settings {
    pub product: Product,
    pub verify: bool,
    pub ca_file: Option<PathBuf>,
    pub ca_path: Option<PathBuf>,
    pub client_cert: Option<PathBuf>,
    pub client_key: Option<PathBuf>,
    pub server_name: Option<String>,
}

/// Unlike clap's own parser, this lets a variable be empty.
pub fn optional_path(text: &str) -> Result<PathBuf, std::convert::Infallible> {
    Ok(text.into())
}

/// As Go reads one.
pub fn boolean(text: &str) -> Result<bool, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "t" | "true" => Ok(true),
        "" | "0" | "f" | "false" => Ok(false),
        _ => Err("expected true or false"),
    }
}

pub fn secret_variable(name: &str) -> Option<SecretString> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty()).map(|value| value.trim().into())
}

/// What a token file holds. As for Consul's own command, an empty file is none.
pub fn secret_in(text: &str) -> Option<SecretString> {
    Some(text.trim_start_matches('\u{feff}').trim()).filter(|text| !text.is_empty()).map(Into::into)
}
