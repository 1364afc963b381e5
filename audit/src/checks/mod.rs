//! One module for each [`crate::Check`].

pub(crate) mod bootstraps;
pub(crate) mod entries;
pub(crate) mod envoy;
pub(crate) mod pause;
pub(crate) mod volumes;

/// Quotes a word of a command that a hint offers, so that it is safe to paste into a shell.
fn shell_word(text: &str) -> String {
    let is_plain = !text.is_empty() && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-./:@".contains(&b));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

/// Shortens an id as the `nomad` command does.
fn short_id(id: &str) -> String {
    id.chars().take(8).collect()
}
