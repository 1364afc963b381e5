//! Secrets are named on the bus, never carried.

use crate::Invalid;
use crate::key::checked_string;

checked_string!(
    /// The name of a file in the service's `--secrets-dir`.
    SecretName,
    |text| {
        // Neither message quotes the text: it may be the secret itself.
        Invalid::unless(!is_uuid(text), || INLINE_TOKEN.into())?;
        let plain = text.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-".contains(&b));
        Invalid::unless(plain && (1..=128).contains(&text.len()) && !text.starts_with('.'), || {
            "a secret's name is a file name of up to 128 letters, digits, `.`, `_` and `-`, with no leading dot".into()
        })
    }
);

pub(crate) const INLINE_TOKEN: &str = "a token must not cross the bus; put it in a file in the service's --secrets-dir, and give that file's name as `spec.token`";

/// Every Consul token has this shape.
fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12]) && text.bytes().all(|b| b == b'-' || b.is_ascii_hexdigit())
}
