//! Finding secrets in another program's words, which may have escaped them, folded them or cut them short.

use std::collections::HashSet;
use std::ops::Range;

const HIDDEN: &str = "<secret>";
/// A part of a secret is told from chance once it has this many bytes.
const TELLING_LENGTH: usize = 8;

/// One way to read a text. Case and the kind of white space are lost, and each byte knows where it came from.
#[derive(Default)]
struct Reading {
    bytes: Vec<u8>,
    origins: Vec<Range<usize>>,
}

impl Reading {
    /// Reads the text as it stands, and with its escapes undone. A backslash may be either.
    fn both(text: &str) -> [Self; 2] {
        [false, true].map(|unescapes| {
            let (text, mut reading, mut at) = (text.as_bytes(), Self::default(), 0);
            while at < text.len() {
                let escape = unescapes.then(|| unescape(&text[at..])).flatten();
                let (bytes, length) = escape.unwrap_or_else(|| (vec![text[at]], 1));
                bytes.into_iter().for_each(|byte| reading.push(byte, at..at + length));
                at += length;
            }
            reading
        })
    }

    fn push(&mut self, byte: u8, origin: Range<usize>) {
        let byte = if byte.is_ascii_control() { b' ' } else { byte.to_ascii_lowercase() };
        if byte != b' ' || self.bytes.last() != Some(&b' ') {
            self.bytes.push(byte);
            self.origins.push(origin);
        }
    }
}

fn number(digits: Option<&[u8]>, radix: u32) -> Option<u32> {
    u32::from_str_radix(str::from_utf8(digits?).ok()?, radix).ok()
}

/// Returns what the escape at the start of `text` stands for, and its length. It knows those of JSON, Go, Rust, Python,
/// protobuf's text format and URLs.
fn unescape(text: &[u8]) -> Option<(Vec<u8>, usize)> {
    let byte = |digits, radix| Some(vec![u8::try_from(number(digits, radix)?).ok()?]);
    if text.starts_with(b"%") {
        return Some((byte(text.get(1..3), 16)?, 3));
    }
    // Each further round of quoting doubles the backslashes.
    let slashes = text.iter().take_while(|byte| **byte == b'\\').count();
    let rest = (slashes > 0).then(|| &text[slashes..])?;
    let escape = match rest {
        [b'a' | b'b' | b'f' | b'n' | b'r' | b't' | b'v', ..] => Some((vec![b' '], 1)),
        [b'x', ..] => byte(rest.get(1..3), 16).map(|byte| (byte, 3)),
        [b'0'..=b'3', ..] => byte(rest.get(..3), 8).map(|byte| (byte, 3)),
        _ => code_point(rest).map(|(character, length)| (character.to_string().into_bytes(), length)),
    };
    let (bytes, length) = escape.unwrap_or_default();
    Some((bytes, slashes + length))
}

fn code_point(text: &[u8]) -> Option<(char, usize)> {
    let hex = |digits: Range<usize>| number(text.get(digits), 16);
    let (code, length) = match text {
        [b'u', b'{', ..] => {
            let end = text.iter().take(9).position(|byte| *byte == b'}')?;
            (hex(2..end)?, end + 1)
        }
        [b'U', ..] => (hex(1..9)?, 9),
        [b'u', ..] => match hex(1..5)? {
            // JSON writes what lies beyond 16 bits as two escapes.
            high @ 0xd800..0xdc00 => {
                let next = 6 + text[5..].iter().take_while(|byte| **byte == b'\\').count();
                (0x10000 + ((high & 0x3ff) << 10) + (hex(next..next + 4)? & 0x3ff), next + 4)
            }
            code => (code, 5),
        },
        _ => return None,
    };
    Some((char::from_u32(code)?, length))
}

/// Says for each byte of the words whether it is a part of a secret.
fn marks<'a>(words: &str, secrets: impl IntoIterator<Item = &'a str>) -> Vec<bool> {
    let (readings, mut is_secret) = (Reading::both(words), vec![false; words.len()]);
    for secret in secrets.into_iter().flat_map(Reading::both) {
        let secret = secret.bytes.trim_ascii();
        let length = secret.len().clamp(1, TELLING_LENGTH);
        let parts = HashSet::<&[u8]>::from_iter(secret.windows(length));
        for Reading { bytes, origins } in &readings {
            for (at, _) in bytes.windows(length).enumerate().filter(|(_, part)| parts.contains(part)) {
                is_secret[origins[at].start..origins[at + length - 1].end].fill(true);
            }
        }
    }
    is_secret
}

/// Tells whether the words have the secret, or a telling part of it.
pub fn quotes(words: &str, secret: &str) -> bool {
    marks(words, [secret]).contains(&true)
}

/// Replaces each secret, and each telling part of one, with a word.
pub fn redact<'a>(words: &str, secrets: impl IntoIterator<Item = &'a str>) -> String {
    let (marks, mut shown, mut was_secret) = (marks(words, secrets), String::new(), false);
    for (at, character) in words.char_indices() {
        let is_secret = marks[at..at + character.len_utf8()].contains(&true);
        match (is_secret, was_secret) {
            (false, _) => shown.push(character),
            (true, false) => shown.push_str(HIDDEN),
            (true, true) => {}
        }
        was_secret = is_secret;
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_that_holds_another_is_hidden_whole() {
        assert_eq!(redact("admin:admin-Xy9 is refused", ["admin", "", "admin-Xy9"]), "<secret>:<secret> is refused");
    }

    #[test]
    fn a_secret_is_hidden_however_it_is_quoted() {
        for (secret, quoted) in [
            ("-----BEGIN KEY-----\r\nMIIE\nAB==\n", r"-----BEGIN KEY-----\r\nMIIE\nAB=="),
            ("a\"b", r#"a\"b"#),
            ("a\"b", r#"a\\\"b"#),
            ("pä&s", r"p\u00e4\u0026s"),
            ("pä&s", r"p\u{e4}&s"),
            ("pä&s", r"p\xc3\xa4&s"),
            ("pä&s", r"p\303\244&s"),
            ("pä&s", "p%C3%A4%26s"),
            ("p🔑", r"p\ud83d\udd11"),
            ("p🔑", r"p\U0001f511"),
            (r"a\nb\c", r"a\\nb\\c"),
            ("pin\n", "pin"),
            ("0f0e0d0c-0b0a-4908", "0f0e0d0c-0b"),
        ] {
            assert_eq!(redact(&format!("got '{quoted}'"), [secret]), "got '<secret>'", "{quoted}");
        }
        assert_eq!(redact(r"CORP\nina", ["nina"]), r"CORP\<secret>");
    }

    #[test]
    fn other_words_stay_as_they_are_even_with_broken_escapes() {
        for words in [r"100% \u{ \ud83d", r"ä\", r"\u00", r"\xä \400 %ä", ""] {
            assert_eq!(redact(words, ["hunter2", " \n"]), words);
        }
    }
}
