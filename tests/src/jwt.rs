//! Service-account tokens, and a Consul auth method that takes them.

use std::time::{SystemTime, UNIX_EPOCH};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use serde_json::json;

use crate::ConsulApi;

pub struct JwtIssuer(EcdsaKeyPair);

impl JwtIssuer {
    /// Makes the method `pods`, which gives any subject but `stranger` the service identity of its name.
    pub async fn trusted_by(consul: &ConsulApi) -> Self {
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let config = json!({"JWTValidationPubKeys": [key.public_key_pem()], "JWTSupportedAlgs": ["ES256"], "ClaimMappings": {"sub": "name"}});
        consul.put("acl/auth-method", &json!({"Name": "pods", "Type": "jwt", "Config": config})).await;
        let rule = json!({"AuthMethod": "pods", "BindType": "service", "BindName": "${value.name}", "Selector": "value.name != stranger"});
        consul.put("acl/binding-rule", &rule).await;
        let random = SystemRandom::new();
        Self(EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, key.serialized_der(), &random).unwrap())
    }

    /// `lifetime` is in seconds from now.
    pub fn sign(&self, subject: &str, lifetime: i64) -> String {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() as i64;
        let parts = [json!({"alg": "ES256"}), json!({"sub": subject, "nbf": now - 7200, "exp": now + lifetime})];
        let signed = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let signature = self.0.sign(&SystemRandom::new(), signed.as_bytes()).unwrap();
        format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
    }
}
