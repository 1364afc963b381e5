//! Makes other programs' words and users' names fit for a message or a hint. It does no I/O.

/// Quotes a word of a command that a hint offers, so that it is safe to paste into a shell.
pub(crate) fn shell_word(text: &str) -> String {
    let is_plain = !text.is_empty() && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-./:@".contains(&b));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

/// Shortens an id as the `nomad` command does.
pub(crate) fn short_id(id: &str) -> String {
    id.chars().take(8).collect()
}

/// Returns the UUID that the text starts with.
pub(crate) fn leading_id(text: &str) -> Option<&str> {
    const SHAPE: &str = "xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx";
    let fits = |(byte, shape): (u8, u8)| if shape == b'-' { byte == b'-' } else { byte.is_ascii_hexdigit() };
    text.get(..SHAPE.len()).filter(|start| start.bytes().zip(SHAPE.bytes()).all(fits))
}

/// Hides every UUID, since a token looks like any other, and each URL's login and query. Without the allocation's id,
/// equal causes also read the same.
pub(crate) fn without_secrets(text: &str) -> String {
    let words = Vec::from_iter(text.split_whitespace().map(without_login)).join(" ");
    let (mut rest, mut plain) = (words.as_str(), String::new());
    while let Some(first) = rest.chars().next() {
        let id = leading_id(rest);
        let (taken, after) = rest.split_at(id.map_or(first.len_utf8(), str::len));
        plain += if id.is_some() { "<id>" } else { taken };
        rest = after;
    }
    plain
}

fn without_login(word: &str) -> String {
    let Some((scheme, rest)) = word.split_once("://") else { return word.into() };
    let (place, query) = rest.split_once('?').map_or((rest, ""), |(place, _)| (place, "?…"));
    let authority = place.split('/').next().unwrap_or_default();
    format!("{scheme}://{}{query}", &place[authority.rfind('@').map_or(0, |at| at + 1)..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_logins_and_queries_are_hidden() {
        let said = "é 0f0e0d0c-0b0a-4908-8706-050403020100:\n GET \"https://me:p@ss@files.test/a@b?key=k\" failed";
        assert_eq!(without_secrets(said), "é <id>: GET \"https://files.test/a@b?… failed");
    }
}
