//! Where NATS is, and who we are there.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_nats::{ConnectOptions, ServerAddr};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use rustls::pki_types::pem::{PemObject, SectionKind};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::{Value, json};
use tokio_rustls::TlsConnector;

use crate::Error;

/// The names are those of the `nats` command.
#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "NATS")]
pub struct NatsArgs {
    /// Server URLs, separated by commas
    #[arg(
        long = "nats",
        env = "NATS_URL",
        value_name = "URL",
        default_value = "nats://127.0.0.1:4222",
        global = true,
        hide_env_values = true
    )]
    url: String,
    /// User name, or with no password, a token
    #[arg(long, env = "NATS_USER", global = true, hide_env_values = true)]
    user: Option<String>,
    /// Password; prefer a file, since other users can see arguments
    #[arg(long, env = "NATS_PASSWORD", global = true, hide_env_values = true)]
    password: Option<String>,
    /// File that holds the password
    #[arg(long, env = "NATS_PASSWORD_FILE", value_name = "FILE", global = true, hide_env_values = true)]
    password_file: Option<PathBuf>,
    /// Credentials file
    #[arg(long, env = "NATS_CREDS", value_name = "FILE", global = true, hide_env_values = true)]
    creds: Option<PathBuf>,
    /// File that holds an NKey seed
    #[arg(long, env = "NATS_NKEY", value_name = "FILE", global = true, hide_env_values = true)]
    nkey: Option<PathBuf>,
    /// Client certificate
    #[arg(long, env = "NATS_CERT", value_name = "FILE", global = true, requires = "tlskey")]
    tlscert: Option<PathBuf>,
    /// The client certificate's key
    #[arg(long, env = "NATS_KEY", value_name = "FILE", global = true, requires = "tlscert", hide_env_values = true)]
    tlskey: Option<PathBuf>,
    /// CA that signed the server's certificate
    #[arg(long, env = "NATS_CA", value_name = "FILE", global = true)]
    tlsca: Option<PathBuf>,
    /// Start TLS before the server's greeting, for a server with `handshake_first`
    #[arg(long, env = "NATS_TLSFIRST", global = true, value_parser = pillion_sys::boolean)]
    pub(crate) tlsfirst: bool,
    /// The JetStream domain that has pillion's streams, for a client of a leaf node
    #[arg(long, env = "NATS_JS_DOMAIN", value_name = "DOMAIN", global = true, value_parser = crate::domain::parse)]
    js_domain: Option<String>,
}

impl NatsArgs {
    pub fn for_url(url: &str) -> Self {
        Self { url: url.into(), ..Self::default() }
    }

    pub fn domain(&self) -> Option<&str> {
        self.js_domain.as_deref().filter(|domain| !domain.is_empty())
    }

    pub(crate) fn servers(&self) -> Result<Vec<ServerAddr>, Error> {
        // The URL is not quoted, since it may hold a password.
        let parsed = self.url.split(',').map(|url| url.trim().parse()).collect::<Result<_, _>>();
        parsed.map_err(|_| Error::Settings("--nats (NATS_URL) must be URLs such as nats://127.0.0.1:4222".into()))
    }

    /// Returns the user and the password. A user with no password is a token.
    fn login(&self) -> Result<Option<(String, Option<String>)>, Error> {
        let servers = self.servers()?;
        let in_url = servers.iter().find(|server| server.has_user_pass());
        let decoded = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
        // A compose file or a job leaves a variable empty, where it means none.
        let set = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
        let user = set(&self.user).or_else(|| in_url?.username().map(decoded));
        let in_file =
            self.password_file.as_ref().map(|path| password_in(&read("--password-file", path)?)).transpose()?;
        let password = in_file.or_else(|| set(&self.password)).or_else(|| in_url?.password().map(decoded));
        match (user, password) {
            (None, Some(_)) => Err(Error::Settings("a password needs --user (NATS_USER)".into())),
            (user, password) => Ok(user.map(|user| (user, password))),
        }
    }

    pub(crate) fn options(&self) -> Result<ConnectOptions, Error> {
        let mut options = match self.login()? {
            Some((user, Some(password))) => ConnectOptions::with_user_and_password(user, password),
            Some((token, None)) => ConnectOptions::with_token(token),
            None => ConnectOptions::new(),
        };
        if let Some(path) = &self.creds {
            let parsed = options.credentials(&plain_lines(&read("--creds", path)?));
            options =
                parsed.map_err(|_| Error::Settings(format!("{} is not a NATS credentials file", path.display())))?;
        }
        if let Some(path) = &self.nkey {
            options = options.nkey(seed_in("--nkey", path)?);
        }
        if let Some(path) = &self.tlsca {
            check_pem("--tlsca", path)?;
            options = options.add_root_certificates(path.clone()).require_tls(true);
        }
        if let (Some(cert), Some(key)) = (&self.tlscert, &self.tlskey) {
            check_pem("--tlscert", cert).and(check_pem("--tlskey", key))?;
            options = options.add_client_certificate(cert.clone(), key.clone()).require_tls(true);
        }
        Ok(if self.tlsfirst { options.tls_first() } else { options })
    }

    /// Gives the lenient connection the same `CONNECT` that [`Self::options`] has the library send.
    pub(crate) fn greeting(&self, nonce: &str) -> Result<Value, Error> {
        let mut greeting = json!({"name": "pillion detour", "verbose": false, "headers": true});
        match self.login()? {
            Some((user, Some(password))) => (greeting["user"], greeting["pass"]) = (user.into(), password.into()),
            Some((token, None)) => greeting["auth_token"] = token.into(),
            None => {}
        }
        for (flag, path) in [("--creds", &self.creds), ("--nkey", &self.nkey)] {
            let Some(path) = path else { continue };
            let key = nkeys::KeyPair::from_seed(&seed_in(flag, path)?).map_err(Error::other)?;
            greeting["sig"] = BASE64_URL_SAFE_NO_PAD.encode(key.sign(nonce.as_bytes()).map_err(Error::other)?).into();
            match read(flag, path)?.split_whitespace().find(|word| flag == "--creds" && word.starts_with("eyJ")) {
                Some(jwt) => greeting["jwt"] = jwt.into(),
                None => greeting["nkey"] = key.public_key().into(),
            }
        }
        Ok(greeting)
    }

    /// Gives the lenient connection the same TLS that [`Self::options`] has the library use.
    pub(crate) fn tls(&self, server_wants_it: bool) -> Result<Option<TlsConnector>, Error> {
        let is_in_url = self.servers()?.iter().any(ServerAddr::tls_required);
        if !(server_wants_it || is_in_url || self.tlsca.is_some() || self.tlscert.is_some()) {
            return Ok(None);
        }
        let certificates = |flag: &str, path: &PathBuf| {
            read(flag, path).map(|pem| Vec::from_iter(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten()))
        };
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(match &self.tlsca {
            Some(path) => certificates("--tlsca", path)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but keeps the build small and portable")]
        let config = rustls::ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let config = config.with_safe_default_protocol_versions().map_err(Error::other)?.with_root_certificates(roots);
        let config = match (&self.tlscert, &self.tlskey) {
            (Some(cert), Some(key)) => {
                let key = PrivateKeyDer::from_pem_slice(read("--tlskey", key)?.as_bytes());
                let key = key.map_err(|_| Error::Settings("the file that --tlskey names holds no key".into()))?;
                config.with_client_auth_cert(certificates("--tlscert", cert)?, key).map_err(Error::other)?
            }
            _ => config.with_no_client_auth(),
        };
        Ok(Some(Arc::new(config).into()))
    }
}

fn read(flag: &str, path: &Path) -> Result<String, Error> {
    // The path is left out, in case the secret itself was given in its place.
    pillion_sys::text::read(path).map_err(|e| Error::Settings(format!("cannot read the file that {flag} names: {e}")))
}

/// As in every other secret's file, white space at the end is not a part of it.
fn password_in(text: &str) -> Result<String, Error> {
    match text.trim_end() {
        "" => Err(Error::Settings("the file that --password-file names is empty".into())),
        password => Ok(password.into()),
    }
}

/// The library finds a credentials file's parts only if each line, even the last, ends in a bare line feed or CRLF.
fn plain_lines(text: &str) -> String {
    let lines = text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty());
    lines.flat_map(|line| [line, "\n"]).collect()
}

/// The library reads these files by itself at each connection, which lets them be rotated. It passes over a block that
/// it does not recognise, and its errors name no file.
fn check_pem(flag: &str, path: &Path) -> Result<(), Error> {
    let text = read(flag, path)?;
    let bytes = std::fs::read(path).unwrap_or_default();
    if are_blocks_readable(&text, &bytes) {
        return Ok(());
    }
    let fix = "it needs whole, unencrypted blocks, in UTF-8 with no byte order mark and no space around their lines";
    Err(Error::Settings(format!("the file that {flag} names is not plain PEM; {fix}")))
}

/// Tells whether the library finds in a file's `bytes` each certificate and key that its `text` shows.
fn are_blocks_readable(text: &str, bytes: &[u8]) -> bool {
    let shown = text.lines().filter(|line| line.contains("-----BEGIN ") && !line.starts_with('#'));
    let shown = shown.filter(|line| line.contains(" CERTIFICATE-") || line.contains(" PRIVATE KEY-")).count();
    let found: Result<Vec<(SectionKind, Vec<u8>)>, _> = PemObject::pem_slice_iter(bytes).collect();
    found.is_ok_and(|found| found.len() >= shown.max(1))
}

/// `nk` prints the public key too, and `nsc` puts lines of dashes around the seed.
fn seed_in(flag: &str, path: &Path) -> Result<String, Error> {
    let text = read(flag, path)?;
    let seed = text.split_whitespace().find(|word| word.starts_with("SU"));
    let no_seed = || Error::Settings(format!("{} holds no user's NKey seed, which starts with SU", path.display()));
    seed.map(Into::into).ok_or_else(no_seed)
}

#[cfg(test)]
mod tests {
    use clap::Args;

    use super::*;

    #[test]
    fn help_shows_no_variable_that_could_hold_a_secret() {
        let command = NatsArgs::augment_args(clap::Command::new("test"));
        let shown = command.get_arguments().filter(|flag| !flag.is_hide_env_values_set());
        assert_eq!(
            Vec::from_iter(shown.filter_map(clap::Arg::get_long)),
            ["tlscert", "tlsca", "tlsfirst", "js-domain"]
        );
    }

    #[test]
    fn a_block_that_the_library_would_pass_over_is_noticed() {
        let is_readable =
            |file: &str| are_blocks_readable(&pillion_sys::text::decode(file.as_bytes()).unwrap(), file.as_bytes());
        let block = "-----BEGIN CERTIFICATE-----\r\nYQ==\r\n-----END CERTIFICATE-----\r\n";
        assert!(is_readable(block) && is_readable(&format!("\u{feff}# Our CA\n{block}")));
        for file in [format!("\u{feff}{block}{block}"), format!("  {block}"), String::new()] {
            assert!(!is_readable(&file), "{file}");
        }
    }

    #[test]
    fn credentials_and_a_password_are_read_however_their_lines_end() {
        let section = |name: &str, text: &str| format!("-----BEGIN {name}-----\n{text}\n------END {name}------\n");
        let seed = nkeys::KeyPair::new_user().seed().unwrap();
        let file = [section("NATS USER JWT", "eyJ.a.b"), section("USER NKEY SEED", &seed)].join("\n");
        for saved in [file.trim_end().into(), file.replace('\n', " \n"), file.replace('\n', "\r")] {
            assert!(ConnectOptions::new().credentials(&plain_lines(&saved)).is_ok());
        }
        assert_eq!(password_in("open sesame \r\n  \n").ok().as_deref(), Some("open sesame"));
        assert!(password_in("\n").is_err());
    }
}
