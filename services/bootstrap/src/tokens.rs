//! The tokens that may remove a registration.

use pillion_consul::Consul;
use pillion_schemas::{Fault, Reason, SecretName};
use pillion_sys::Secrets;

#[derive(Clone)]
pub(crate) struct Tokens {
    /// With the service's own token.
    pub(crate) own: Consul,
    pub(crate) secrets: Secrets,
}

impl Tokens {
    /// Removing what is ours must not hang on a token that was revoked first, or that belongs to the next
    /// service. So the secret that registered it, and then the service's own token, are tried too.
    pub(crate) async fn by_any<T, F: Future<Output = Result<T, Fault>>>(
        &self,
        consul: &Consul,
        secret: Option<&SecretName>,
        call: impl Fn(Consul) -> F,
    ) -> Result<T, Fault> {
        let refusal = match call(consul.clone()).await {
            Err(fault) if is_refusal(&fault) => fault,
            answer => return answer,
        };
        let earlier = futures::future::OptionFuture::from(secret.map(|name| self.secrets.read(name))).await;
        let others = [earlier.and_then(Result::ok), self.own.token().await.ok().flatten()];
        for token in others.into_iter().flatten() {
            if let Ok(answer) = call(consul.with_token(Some(token))).await {
                return Ok(answer);
            }
        }
        Err(refusal)
    }
}

pub(crate) fn is_refusal(fault: &Fault) -> bool {
    matches!(fault.reason, Reason::TokenNotFound | Reason::TokenDenied | Reason::TokenMissing)
}
