//! Chooses the token that a run uses, and logs in through an auth method if asked to.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use pillion_consul::Consul;
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::{Fault, Reason};
use pillion_sys::{Secrets, files, read_secret};
use secrecy::{ExposeSecret, SecretString};

use super::CommandError;
use super::definitions::Definitions;
use crate::output::{self, Owner};

#[derive(clap::Args)]
#[command(next_help_heading = "Tokens")]
pub(super) struct LoginArgs {
    /// Log in to Consul through this auth method
    #[arg(
        long,
        visible_alias = "method",
        env = "PILLION_AUTH_METHOD",
        value_name = "NAME",
        requires = "bearer_token_file"
    )]
    auth_method: Option<String>,
    /// The Consul Enterprise namespace of that method [default: --namespace]
    #[arg(long, env = "PILLION_AUTH_METHOD_NAMESPACE", value_name = "NAME", value_parser = pillion_consul::tenancy_name)]
    auth_method_namespace: Option<String>,
    /// File that holds the JWT to log in with
    #[arg(
        long,
        env = "PILLION_BEARER_TOKEN_FILE",
        value_name = "FILE",
        requires = "auth_method",
        hide_env_values = true
    )]
    bearer_token_file: Option<PathBuf>,
    /// Keep the login's token here, so that another run uses it again and `deregister` logs it out
    #[arg(long, env = "PILLION_TOKEN_SINK_FILE", value_name = "FILE")]
    token_sink_file: Option<PathBuf>,
    /// Put this in the description of the login's token; it can be repeated
    #[arg(long, env = "PILLION_LOGIN_META", value_name = "KEY=VALUE", value_parser = pair)]
    meta: Vec<(String, String)>,
    /// Directory of the secret that a resource's `token` names
    #[arg(long, env = "PILLION_SECRETS_DIR", value_name = "DIR")]
    secrets_dir: Option<PathBuf>,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("expected KEY=VALUE")
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum TokenSource {
    /// The token was given for this run, and so for its Envoy too.
    Run,
    /// The token stood in one of Consul's files, and is only for what it stood beside.
    Definition,
}

pub(super) struct TokenSession<'a> {
    args: &'a LoginArgs,
    consul: &'a Consul,
    definitions: &'a Definitions,
    /// This user owns the sink file, since the stop hook usually runs as Envoy's user.
    owner: Option<Owner>,
    /// This run or an earlier one got this token by logging in.
    login: Option<SecretString>,
}

impl<'a> TokenSession<'a> {
    pub(super) fn new(
        args: &'a LoginArgs,
        consul: &'a Consul,
        definitions: &'a Definitions,
        owner: Option<Owner>,
    ) -> Self {
        Self { args, consul, definitions, owner, login: None }
    }

    /// Returns the client for one attempt. As with Consul's own commands, the settings win over a file's `token`.
    pub(super) async fn client(&mut self) -> Result<(Consul, TokenSource), Fault> {
        let token = match (self.logged_in().await?, &self.definitions.spec.token) {
            (Some(token), _) => Some(token),
            (None, Some(name)) => Some(Secrets::new(self.args.secrets_dir.clone()).read(name).await?),
            (None, None) => self.consul.token().await?,
        };
        Ok(match (token, &self.definitions.token) {
            (None, Some(inline)) => (self.consul.with_token(Some(inline.clone())), TokenSource::Definition),
            (token, _) => (self.consul.with_token(token), TokenSource::Run),
        })
    }

    async fn logged_in(&mut self) -> Result<Option<SecretString>, Fault> {
        if self.login.is_none() {
            self.login = self.earlier_login().await?;
        }
        if let (None, Some(method), Some(file)) = (&self.login, &self.args.auth_method, &self.args.bearer_token_file) {
            // The path is left out, in case the token itself was given in its place.
            let missing = |why: String| {
                Fault::stalled(Reason::SecretMissing, format!("the file that --bearer-token-file names {why}"))
                    .with_hint("Give the path of a file that holds the JWT, readable by this user")
            };
            let bearer = read_secret(file).map_err(|error| missing(format!("cannot be read: {error}")))?;
            let bearer = bearer.ok_or_else(|| missing("is empty".into()))?;
            let home = Tenancy::new(None, self.args.auth_method_namespace.as_deref()).or(self.consul.tenancy());
            let meta = self.args.meta.iter().cloned().collect();
            self.login = Some(self.consul.within(&home).login(method, &bearer, &meta).await?);
        }
        if let (Some(token), Some(sink), Some(_)) = (&self.login, &self.args.token_sink_file, &self.args.auth_method)
            && read_secret(sink).ok().flatten().is_none_or(|kept| kept.expose_secret() != token.expose_secret())
        {
            let (token, owner) = (token.clone(), self.owner);
            files::attempt("write", sink, move |path| output::write(path, token.expose_secret().as_bytes(), owner))
                .await?;
        }
        Ok(self.login.clone())
    }

    /// Reads the sink's token. Reusing it keeps a restarted init container from leaving a token behind each time.
    async fn earlier_login(&self) -> Result<Option<SecretString>, Fault> {
        let Some(sink) = &self.args.token_sink_file else { return Ok(None) };
        let read = |path: &Path| match read_secret(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read,
        };
        let kept = files::attempt("read", sink, read).await?;
        if kept.is_none() || self.args.auth_method.is_none() {
            return Ok(kept);
        }
        match self.consul.with_token(kept.clone()).token_info().await {
            Err(fault) if fault.reason == Reason::TokenNotFound => Ok(None),
            known => known.map(|_| kept),
        }
    }

    /// Destroys the login's token, then its sink.
    pub(super) async fn log_out(&mut self) -> Result<(), Fault> {
        if self.login.is_none() {
            if self.args.token_sink_file.is_some() {
                super::note("the sink holds no token, so none is logged out");
            }
            return Ok(());
        }
        self.consul.with_token(self.login.clone()).logout().await?;
        if let Some(sink) = &self.args.token_sink_file {
            // The token in the sink is dead, so a hook that may not write here has still done its job.
            let _ = files::remove(sink);
        }
        Ok(())
    }

    /// A login's token never gains rights, so after a denial the next attempt logs in anew.
    pub(super) async fn log_out_if_denied<T>(&mut self, attempt: Result<T, CommandError>) -> Result<T, CommandError> {
        let is_denied = matches!(&attempt, Err(CommandError::Fault(fault)) if fault.reason == Reason::TokenDenied);
        if is_denied && self.args.auth_method.is_some() && self.log_out().await.is_ok() {
            self.login = None;
        }
        attempt
    }

    /// Logs out after a failed run if no file holds the token, since nothing could log it out later.
    pub(super) async fn log_out_if_unsaved(&mut self) {
        if self.login.is_some() && self.args.token_sink_file.as_ref().is_none_or(|sink| !sink.exists()) {
            let _ = tokio::time::timeout(std::time::Duration::from_secs(2), self.log_out()).await;
        }
    }
}
