//! The flags that say where Nomad is and how to talk to it. They use the `nomad` command's own variables.

use std::path::PathBuf;

use pillion_sys::{boolean, optional_path};
use pillion_tls::{Product, TlsSettings};

/// The token itself (`NOMAD_TOKEN`) and `NOMAD_HTTP_AUTH` have no flag, since other users can see arguments.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Nomad")]
pub struct NomadArgs {
    /// The HTTP API: http://HOST:PORT, https://HOST:PORT or unix:///PATH
    #[arg(
        long,
        env = "NOMAD_ADDR",
        value_name = "ADDR",
        default_value = "http://127.0.0.1:4646",
        hide_env_values = true
    )]
    pub(crate) nomad_addr: String,
    /// The region [default: the agent's; for an audit, all]
    #[arg(long, env = "NOMAD_REGION", value_name = "NAME")]
    pub(crate) nomad_region: Option<String>,
    /// File that holds the ACL token; it wins over NOMAD_TOKEN, and is read at each use
    #[arg(long, env = "NOMAD_TOKEN_FILE", value_name = "FILE", hide_env_values = true, value_parser = optional_path)]
    pub(crate) nomad_token_file: Option<PathBuf>,
    /// Do not check the agent's certificate
    #[arg(long, env = "NOMAD_SKIP_VERIFY", value_name = "BOOL", value_parser = boolean)]
    nomad_skip_verify: Option<bool>,
    /// CA that signed the agent's certificate [default: the system's]
    #[arg(long, env = "NOMAD_CACERT", value_name = "FILE", value_parser = optional_path)]
    nomad_ca_file: Option<PathBuf>,
    /// Directory of such CAs
    #[arg(long, env = "NOMAD_CAPATH", value_name = "DIR", value_parser = optional_path)]
    nomad_ca_path: Option<PathBuf>,
    /// Client certificate
    #[arg(long, env = "NOMAD_CLIENT_CERT", value_name = "FILE", value_parser = optional_path)]
    nomad_client_cert: Option<PathBuf>,
    /// The client certificate's key
    #[arg(long, env = "NOMAD_CLIENT_KEY", value_name = "FILE", hide_env_values = true, value_parser = optional_path)]
    nomad_client_key: Option<PathBuf>,
    /// The name to expect in the agent's certificate
    #[arg(long, env = "NOMAD_TLS_SERVER_NAME", value_name = "NAME")]
    pub(crate) nomad_tls_server_name: Option<String>,
}

impl NomadArgs {
    pub(crate) fn tls(&self) -> TlsSettings {
        TlsSettings {
            product: Product::Nomad,
            verify: self.nomad_skip_verify != Some(true),
            ca_file: self.nomad_ca_file.clone(),
            ca_path: self.nomad_ca_path.clone(),
            client_cert: self.nomad_client_cert.clone(),
            client_key: self.nomad_client_key.clone(),
            server_name: self.nomad_tls_server_name.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::Args;

    use super::*;

    #[test]
    fn help_shows_no_variable_that_could_hold_a_secret() {
        let command = NomadArgs::augment_args(clap::Command::new("test"));
        let hidden = command.get_arguments().filter(|flag| flag.is_hide_env_values_set());
        assert_eq!(
            Vec::from_iter(hidden.filter_map(clap::Arg::get_long)),
            ["nomad-addr", "nomad-token-file", "nomad-client-key"]
        );
    }
}
