//! Reading text from outside, and making it fit into a one-line message.

use std::time::Duration;

/// A status's `message` or `hint` may have this many bytes.
pub const LINE_LIMIT: usize = 300;

/// Folds `text` onto one line of at most `limit` bytes.
pub fn one_line(text: &str, limit: usize) -> String {
    let words = text.split(|c: char| c.is_whitespace() || c.is_control());
    let mut line = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
    if line.len() > limit {
        line.truncate(line.floor_char_boundary(limit.saturating_sub(3)));
        line.push_str("...");
    }
    line
}

/// Says whether `c` is a letter, mark, number, punctuation, symbol or plain space.
pub fn is_printable(c: char) -> bool {
    // The standard library shows its table only by what it escapes, and it escapes a mark too if that comes first.
    matches!(c, ' '..='~') || String::from_iter(['a', c]).escape_debug().count() == 2
}

/// Quotes a user's text, short enough to leave room for the rest of the message.
///
/// What cannot be seen is spelt out, since it is often the very mistake.
pub fn quote(text: &str) -> String {
    let inside = text.len() - text.trim_start().len()..text.trim_end().len();
    let shown = text.char_indices().take(100).map(|(at, c)| match c {
        ' ' if inside.contains(&at) => c.to_string(),
        ' ' => c.escape_unicode().to_string(),
        _ if is_printable(c) => c.to_string(),
        _ => c.escape_default().to_string(),
    });
    format!("`{}`", one_line(&String::from_iter(shown), 80))
}

/// Finds the candidate that `given` most likely is a slip for.
pub fn nearest<'a>(given: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    // Edit distance is quadratic, and no known name is anywhere near this long.
    let given = one_line(given, 64).to_lowercase();
    let scored =
        candidates.into_iter().map(|name| (strsim::normalized_damerau_levenshtein(&given, &name.to_lowercase()), name));
    scored.filter(|(score, _)| *score >= 0.5).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}

/// Says that `given` is no known `what`, and offers the nearest known one, or else all of them.
pub fn unknown(what: &str, given: &str, known: &[&str]) -> String {
    let offer = match nearest(given, known.iter().copied()) {
        Some(name) => format!("did you mean `{name}`?"),
        None => format!("expected one of: {}", known.join(", ")),
    };
    format!("unknown {what} {}; {offer}", quote(given))
}

/// Fills in each `${NAME}` that `value_of` knows, once. Others stay as they are.
pub fn fill_in<'a>(text: &str, value_of: impl Fn(&str) -> Option<&'a str>) -> String {
    let mut parts = text.split("${");
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |done, part| match part.split_once('}').and_then(|(name, rest)| Some((value_of(name)?, rest))) {
        Some((value, rest)) => done + value + rest,
        None => done + "${" + part,
    })
}

/// Reads a duration such as `1m 30s`. `humantime` alone panics if the terms add up to exactly 2^64 seconds.
pub fn duration(text: &str) -> Option<Duration> {
    let mut terms = text.trim_end().as_bytes().chunk_by(|a, b| !a.is_ascii_alphabetic() || b.is_ascii_alphabetic());
    let parse = |text: &str| humantime::parse_duration(text).ok();
    terms.try_fold(Duration::ZERO, |sum, term| sum.checked_add(parse(str::from_utf8(term).ok()?)?))?;
    parse(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_text_is_cut_between_characters() {
        assert_eq!(one_line("a\n\tb\x1b[0m", 300), "a b [0m");
        assert_eq!(one_line("ééééé", 8), "éé...");
    }

    #[test]
    fn a_quote_shows_what_cannot_be_seen() {
        assert_eq!(quote(" a b\u{a0}é\0\t"), r"`\u{20}a b\u{a0}é\u{0}\t`");
        assert_eq!(quote("\u{feff}e\u{301}\u{ad}'店✅\u{200b}"), "`\\u{feff}e\u{301}\\u{ad}'店✅\\u{200b}`");
    }

    #[test]
    fn a_duration_may_have_many_terms() {
        assert_eq!(duration(" 1m1.5 s 2µs "), Some(Duration::from_micros(61_500_002)));
        assert_eq!([duration("0"), duration(""), duration("1m30")], [Some(Duration::ZERO), None, None]);
    }

    #[test]
    fn a_far_fetched_name_gets_the_list() {
        let known = ["role", "image"];
        assert_eq!(unknown("field", "ROEL", &known), "unknown field `ROEL`; did you mean `role`?");
        assert_eq!(unknown("field", "zzz", &known), "unknown field `zzz`; expected one of: role, image");
    }
}
