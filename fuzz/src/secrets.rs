//! Fuzzes the files that hold secrets, and other programs' words, which may quote them.

use pillion_consul::Permission;
use pillion_consul::fuzzing::{denial, refusal};
use pillion_envoy::bootstrap::ForeignBootstrap;
use pillion_oci::fuzzing::{DockerConfig, explanation};
use pillion_schemas::decode::Tree;
use pillion_schemas::kinds::Tenancy;
use pillion_sys::redact::{quotes, redact};
use pillion_tls::pem;

use crate::assertions::assert_one_line;

/// The input is a PEM file, or Docker's `config.json`.
pub(crate) fn credentials(bytes: &[u8]) {
    let Ok(text) = pillion_sys::text::decode(bytes) else { return };
    let (certificates, key) = (pem::certificates(&text), pem::private_key(&text));
    assert_eq!((&pem::certificates(&certificates), &pem::private_key(&key)), (&certificates, &key));
    assert_eq!(pem::private_key(&certificates), "");

    let image = "hub.test/team/e".parse().unwrap();
    let login = DockerConfig::parse(&text).and_then(|config| {
        config.helper(&image);
        config.stored(&image)
    });
    login.err().into_iter().for_each(assert_one_line);
}

/// The input is a bootstrap that another program has written, in JSON.
pub(crate) fn bootstrap(bytes: &[u8]) {
    let Ok(Tree(document)) = serde_json::from_slice(bytes) else { return };
    // The file that it names would be opened.
    if document.to_string().contains("filename") {
        return;
    }
    match ForeignBootstrap::split(document, "/relay") {
        Ok(split) => assert!(split.document.to_string().contains("/relay")),
        Err(problem) => assert_one_line(problem),
    }
}

/// The input is a secret on one line, and then what Consul, a registry or a plugin has answered.
pub(crate) fn answer(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let (secret, words) = text.split_once('\n').unwrap_or(("", &text));
    let shown = redact(words, [secret]);
    assert!(quotes(words, secret) || shown == words);
    if secret.bytes().all(|byte| byte.is_ascii_digit()) && !secret.is_empty() {
        assert!(!shown.contains(secret));
    }
    explanation(words.as_bytes(), &[secret.into()]).into_iter().for_each(assert_one_line);

    let denied = denial(words, true, &[Permission::ReadNodes], &Tenancy::new(Some("p"), Some("n")));
    // Rules are made to be pasted, so no name may add one.
    assert_eq!(denied.policy().map_or(1, |rules| rules.lines().count()), 1);
    let refused = [400, 429, 500].map(|status: u16| refusal("a:1", status.try_into().unwrap(), words));
    for fault in refused.into_iter().chain([denied]) {
        assert_one_line(fault.hint());
        assert_one_line(fault);
    }
}
