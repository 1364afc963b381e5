//! The tokens that the service may use beside a resource's own.

use pillion_consul::Consul;
use pillion_schemas::{Fault, SecretName};
use pillion_sys::Secrets;
use secrecy::ExposeSecret;

use crate::registration::is_refusal;

#[derive(Clone)]
pub(crate) struct Tokens {
    /// This client has the service's own token.
    pub(crate) own: Consul,
    pub(crate) secrets: Secrets,
}

impl Tokens {
    /// Removing what is ours must not hang on a token that was revoked first, or that belongs to the next service. So
    /// if `consul` is refused, this tries the `secret` that made the registration, and then the service's own token.
    pub(super) async fn with_fallback<T, F: Future<Output = Result<T, Fault>>>(
        &self,
        consul: &Consul,
        secret: Option<&SecretName>,
        call: impl Fn(Consul) -> F,
    ) -> Result<T, Fault> {
        let refusal = match call(consul.clone()).await {
            Err(fault) if is_refusal(&fault) => fault,
            answer => return answer,
        };
        let earlier = if let Some(name) = secret { self.secrets.read(name).await.ok() } else { None };
        for token in [earlier, self.own.token().await.ok().flatten()].into_iter().flatten() {
            if let Ok(answer) = call(consul.with_token(Some(token))).await {
                return Ok(answer);
            }
        }
        Err(refusal)
    }

    /// Returns `consul` with the service's own token, unless there is none or `consul` has it already.
    pub(super) async fn own_if_other(&self, consul: &Consul) -> Option<Consul> {
        let (own, theirs) = (self.own.token().await.ok()??, consul.token().await.ok()?);
        theirs.is_none_or(|theirs| theirs.expose_secret() != own.expose_secret()).then(|| consul.with_token(Some(own)))
    }
}
