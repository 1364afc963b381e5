//! Chooses the token that a run uses, and logs in through an auth method if asked to.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use pillion_consul::Consul;
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::{Fault, Reason, SecretName};
use pillion_sys::{Secrets, files, read_secret};
use secrecy::{ExposeSecret, SecretString};

use super::CommandError;
use super::definitions::Definitions;
use crate::output::{self, Owner};

#[derive(Clone, clap::Args)]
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
    pub(super) token_sink_file: Option<PathBuf>,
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

impl LoginArgs {
    pub(super) fn logs_in(&self) -> bool {
        self.auth_method.is_some()
    }

    /// Returns `None` if there is no auth method. A `mark` is added to the meta in the token's description.
    pub(super) async fn log_in(&self, consul: &Consul, mark: Option<&str>) -> Result<Option<SecretString>, Fault> {
        let (Some(method), Some(file)) = (&self.auth_method, &self.bearer_token_file) else { return Ok(None) };
        // The path is left out, in case the token itself was given in its place.
        let missing = |why: String| {
            Fault::stalled(Reason::SecretMissing, format!("the file that --bearer-token-file names {why}"))
                .with_hint("Give the path of a file that holds the JWT, readable by this user")
        };
        let bearer = read_secret(file).map_err(|error| missing(format!("cannot be read: {error}")))?;
        let bearer = bearer.ok_or_else(|| missing("is empty".into()))?;
        let home = Tenancy::new(None, self.auth_method_namespace.as_deref()).or(consul.tenancy());
        let meta = self.meta.iter().cloned().chain(mark.map(|key| (key.into(), "true".into()))).collect();
        consul.within(&home).login(method, &bearer, &meta).await.map(Some)
    }

    pub(super) async fn read_sink(&self) -> Result<Option<SecretString>, Fault> {
        let Some(sink) = &self.token_sink_file else { return Ok(None) };
        let read = |path: &Path| match read_secret(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read,
        };
        files::attempt("read", sink, read).await
    }

    /// The sink is for `owner`, since the stop hook usually runs as Envoy's user.
    pub(super) async fn write_sink(&self, token: &SecretString, owner: Option<Owner>) -> Result<(), Fault> {
        let Some(sink) = &self.token_sink_file else { return Ok(()) };
        output::update(sink, token.expose_secret().into(), owner).await
    }

    /// The token in the sink is dead by now, so a hook that may not write there has still done its job.
    pub(super) fn remove_sink(&self) {
        self.token_sink_file.iter().for_each(|sink| _ = files::remove(sink));
    }
}

/// The places that a token is read from, if there is no login.
#[derive(Clone)]
pub(super) struct GivenToken {
    consul: Consul,
    secret: Option<(Secrets, SecretName)>,
    inline: Option<SecretString>,
}

impl GivenToken {
    pub(super) fn new(args: &LoginArgs, consul: &Consul, definitions: &Definitions) -> Self {
        let secret = definitions.spec.token.clone().map(|name| (Secrets::new(args.secrets_dir.clone()), name));
        Self { consul: consul.clone(), secret, inline: definitions.token.clone() }
    }

    /// Returns a client with the `login`'s token, or else the given one. As with Consul's own commands, the settings
    /// win over a file's `token`.
    pub(super) async fn client(&self, login: Option<SecretString>) -> Result<(Consul, TokenSource), Fault> {
        let token = match (login, &self.secret) {
            (Some(token), _) => Some(token),
            (None, Some((secrets, name))) => Some(secrets.read(name).await?),
            (None, None) => self.consul.token().await?,
        };
        Ok(match (token, &self.inline) {
            (None, Some(inline)) => (self.consul.with_token(Some(inline.clone())), TokenSource::Definition),
            (token, _) => (self.consul.with_token(token), TokenSource::Run),
        })
    }

    pub(super) fn secret_file(&self) -> Option<PathBuf> {
        self.secret.as_ref().and_then(|(secrets, name)| secrets.path(name))
    }
}

/// The token of `once` or `deregister`, whose login outlives the process if there is a sink.
pub(super) struct TokenSession<'a> {
    args: &'a LoginArgs,
    consul: &'a Consul,
    given: GivenToken,
    owner: Option<Owner>,
    /// This run or an earlier one got this token by logging in.
    login: Option<SecretString>,
}

impl<'a> TokenSession<'a> {
    pub(super) fn new(
        args: &'a LoginArgs,
        consul: &'a Consul,
        definitions: &Definitions,
        owner: Option<Owner>,
    ) -> Self {
        Self { args, consul, given: GivenToken::new(args, consul, definitions), owner, login: None }
    }

    /// Returns the client for one attempt.
    pub(super) async fn client(&mut self) -> Result<(Consul, TokenSource), Fault> {
        if self.login.is_none() {
            self.login = self.earlier_login().await?;
        }
        if self.login.is_none() {
            self.login = self.args.log_in(self.consul, None).await?;
        }
        if let Some(token) = self.login.as_ref().filter(|_| self.args.logs_in()) {
            self.args.write_sink(token, self.owner).await?;
        }
        self.given.client(self.login.clone()).await
    }

    /// Reads the sink's token. Reusing it keeps a restarted init container from leaving a token behind each time.
    async fn earlier_login(&self) -> Result<Option<SecretString>, Fault> {
        let kept = self.args.read_sink().await?;
        if kept.is_none() || !self.args.logs_in() {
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
        self.args.remove_sink();
        Ok(())
    }

    /// A login's token never gains rights, so after a denial the next attempt logs in anew.
    pub(super) async fn log_out_if_denied<T>(&mut self, attempt: Result<T, CommandError>) -> Result<T, CommandError> {
        let is_denied = matches!(&attempt, Err(CommandError::Fault(fault)) if fault.reason == Reason::TokenDenied);
        if is_denied && self.args.logs_in() && self.log_out().await.is_ok() {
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
