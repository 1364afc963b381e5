//! Escaping what a terminal would obey or hide: controls, changes of direction, and characters with no shape.

use std::borrow::Cow;

use pillion_schemas::text::is_printable;

fn is_harmless(c: char) -> bool {
    matches!(c, '\n' | '\t') || is_printable(c)
}

pub(crate) fn is_needed(text: &str) -> bool {
    !text.chars().all(is_harmless)
}

/// Escapes as JSON does, so that JSON keeps its meaning. The control sequences in `ours` stay.
pub(crate) fn for_json<'a>(text: &'a str, ours: &[String]) -> Cow<'a, str> {
    escape(text, ours, |c| c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect())
}

/// Escapes YAML whose every text is in double quotes.
pub(crate) fn for_yaml(text: &str) -> Cow<'_, str> {
    escape(text, &[], |c| match u32::from(c) {
        code @ ..=0xffff => format!("\\u{code:04x}"),
        code => format!("\\U{code:08x}"),
    })
}

fn escape<'a>(text: &'a str, ours: &[String], escape_one: fn(char) -> String) -> Cow<'a, str> {
    if !is_needed(text) {
        return text.into();
    }
    let mut escaped = String::new();
    for (at, c) in text.char_indices() {
        if is_harmless(c) || ours.iter().any(|sequence| text[at..].starts_with(sequence)) {
            escaped.push(c);
        } else {
            escaped += &escape_one(c);
        }
    }
    escaped.into()
}
