//! Where NATS is, and who we are there.

use std::path::PathBuf;

use async_nats::{ConnectOptions, ServerAddr};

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
}

impl NatsArgs {
    pub fn for_url(url: &str) -> Self {
        Self { url: url.into(), ..Self::default() }
    }

    pub(crate) fn servers(&self) -> Result<Vec<ServerAddr>, Error> {
        // The URL is not quoted, since it may hold a password.
        let parsed = self.url.split(',').map(|url| url.trim().parse()).collect::<Result<_, _>>();
        parsed.map_err(|_| Error::Settings("--nats (NATS_URL) must be URLs such as nats://127.0.0.1:4222".into()))
    }

    pub(crate) fn options(&self, servers: &[ServerAddr]) -> Result<ConnectOptions, Error> {
        let read = |flag: &str, path: &PathBuf| {
            // The path is left out, in case the secret itself was given in its place.
            std::fs::read_to_string(path)
                .map_err(|e| Error::Settings(format!("cannot read the file that {flag} names: {e}")))
        };
        let mut options = ConnectOptions::new();
        let in_url = servers.iter().find(|server| server.has_user_pass());
        let decoded = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
        // A compose file or a job leaves a variable empty, where it means none.
        let set = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
        let user = set(&self.user).or_else(|| in_url?.username().map(decoded));
        let in_file = self.password_file.as_ref().map(|path| read("--password-file", path)).transpose()?;
        let in_file = in_file.map(|text| text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into());
        let password = in_file.or_else(|| set(&self.password)).or_else(|| in_url?.password().map(decoded));
        match (user, password) {
            (Some(user), Some(password)) => options = options.user_and_password(user, password),
            (Some(token), None) => options = options.token(token),
            (None, Some(_)) => return Err(Error::Settings("a password needs --user (NATS_USER)".into())),
            (None, None) => {}
        }
        if let Some(path) = &self.creds {
            let parsed = options.credentials(&read("--creds", path)?);
            options =
                parsed.map_err(|_| Error::Settings(format!("{} is not a NATS credentials file", path.display())))?;
        }
        if let Some(path) = &self.nkey {
            // `nk` prints the public key too, and `nsc` puts lines of dashes around the seed.
            let text = read("--nkey", path)?;
            let seed = text.trim_start_matches('\u{feff}').split_whitespace().find(|word| word.starts_with("SU"));
            let no_seed =
                || Error::Settings(format!("{} holds no user's NKey seed, which starts with SU", path.display()));
            options = options.nkey(seed.ok_or_else(no_seed)?.into());
        }
        if let Some(path) = &self.tlsca {
            read("--tlsca", path)?;
            options = options.add_root_certificates(path.clone()).require_tls(true);
        }
        if let (Some(cert), Some(key)) = (&self.tlscert, &self.tlskey) {
            read("--tlscert", cert).and(read("--tlskey", key))?;
            options = options.add_client_certificate(cert.clone(), key.clone()).require_tls(true);
        }
        Ok(options)
    }
}

#[cfg(test)]
mod tests {
    use clap::Args;

    use super::*;

    #[test]
    fn help_shows_no_variable_that_could_hold_a_secret() {
        let command = NatsArgs::augment_args(clap::Command::new("test"));
        let shown = command.get_arguments().filter(|flag| !flag.is_hide_env_values_set());
        assert_eq!(Vec::from_iter(shown.filter_map(clap::Arg::get_long)), ["tlscert", "tlsca"]);
    }
}
