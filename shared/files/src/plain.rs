//! The YAML that large files are made of, read straight from the parser's events in half the time.
//!
//! Whatever needs judgement (an alias, a tag, an odd number, any error) is left to the full reader.

use pillion_schemas::decode::MAX_DEPTH;
use serde_json::{Map, Value};
use serde_saphyr::granit_parser::{Event, Parser, StrInput};

type Events<'a> = Parser<'a, StrInput<'a>>;

/// Hands each document to `take`. `None` if the full reader has to be asked instead.
pub(crate) fn read(text: &str, take: &mut dyn FnMut(Value)) -> Option<()> {
    let mut events = Parser::new_from_str(text);
    loop {
        match next(&mut events)? {
            Event::StreamEnd { .. } => return Some(()),
            Event::StreamStart { .. } | Event::DocumentStart { version: None, .. } | Event::DocumentEnd { .. } => {}
            first => take(node(first, &mut events, MAX_DEPTH)?),
        }
    }
}

/// Up to the end, or to the first error.
pub(crate) fn count_events(text: &str) -> usize {
    let mut events = Parser::new_from_str(text);
    std::iter::from_fn(|| next(&mut events)).take_while(|event| !matches!(event, Event::StreamEnd { .. })).count()
}

fn next<'a>(events: &mut Events<'a>) -> Option<Event<'a>> {
    Some(events.next_event()?.ok()?.0)
}

fn node<'a>(first: Event<'a>, events: &mut Events<'a>, levels_left: usize) -> Option<Value> {
    match first {
        Event::Scalar { value, style, tag: None, .. } if style.is_plain() => unquoted(&value),
        Event::Scalar { value, tag: None, .. } => Some(value.into()),
        Event::SequenceStart { tag: None, .. } => {
            let (mut items, levels_left) = (Vec::new(), levels_left.checked_sub(1)?);
            loop {
                match next(events)? {
                    Event::SequenceEnd { .. } => return Some(items.into()),
                    item => items.push(node(item, events, levels_left)?),
                }
            }
        }
        Event::MappingStart { tag: None, .. } => {
            let (mut map, levels_left) = (Map::new(), levels_left.checked_sub(1)?);
            loop {
                let key = match next(events)? {
                    Event::MappingEnd { .. } => return Some(map.into()),
                    key => node(key, events, 0)?,
                };
                let Value::String(key) = key else { return None };
                if key == "<<" || map.insert(key, node(next(events)?, events, levels_left)?).is_some() {
                    return None;
                }
            }
        }
        _ => None,
    }
}

fn unquoted(text: &str) -> Option<Value> {
    const SPECIAL: [&str; 6] = ["true", "false", "null", "nan", "inf", "infinity"];
    let is_in_no_number = |byte: u8| byte.is_ascii_alphabetic() && !b"abcdefox".contains(&byte.to_ascii_lowercase());
    let is_text = match text.as_bytes() {
        b"true" => return Some(true.into()),
        b"false" => return Some(false.into()),
        b"" | b"~" | b"null" => return Some(Value::Null),
        b"0" => return Some(0.into()),
        [b'1'..=b'9', rest @ ..] if rest.iter().all(u8::is_ascii_digit) => {
            return text.parse::<u64>().ok().map(Value::from);
        }
        // A version, an address or a duration.
        [b'0'..=b'9', rest @ ..] => text.matches('.').count() > 1 || rest.iter().copied().any(is_in_no_number),
        [b'a'..=b'z' | b'A'..=b'Z' | b'/', ..] => !SPECIAL.iter().any(|word| word.eq_ignore_ascii_case(text.trim())),
        _ => false,
    };
    is_text.then(|| text.into())
}

#[cfg(test)]
mod tests {
    use pillion_schemas::decode::Tree;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn documents(text: &str) -> Option<Vec<Tree>> {
        let mut trees = Vec::new();
        read(text, &mut |value| trees.push(Tree(value))).map(|()| trees)
    }

    fn values(trees: Vec<Tree>) -> Vec<Value> {
        trees.into_iter().map(|Tree(value)| value).filter(|value| !value.is_null()).collect()
    }

    #[test]
    fn a_usual_file_needs_no_full_reader() {
        let text = "---\n# a note\nkind: image\nspec:\n  versions: [1.30.0, '1.29']\n  port: 80\n  every: 5s\n  on: true\n  x:\n---\n";
        let spec =
            serde_json::json!({"versions": ["1.30.0", "1.29"], "port": 80, "every": "5s", "on": true, "x": null});
        assert_eq!(documents(text).map(values), Some(vec![serde_json::json!({"kind": "image", "spec": spec})]));
    }

    #[rustfmt::skip]
    const PIECES: &[&str] = &[
        "\n", "\n  ", "\na: ", "\nb: ", "\n  c: ", "\n- ", ": ", ", ", "[", "]", "{", "}", "\n---\n", "\n...\n", " #", "'", "\"", "|\n  ",
        ">-\n  ", "? ", "&x ", "*x", "!!str ", "<<", "~", "null", "Null", "true", "TRUE", "no", "inf", "nan", ".", "-", "_", ":", "0", "1", "7",
        "99999999999999999999", "e", "x", "o", "b", "s", "/", " ", "\t", "\r", "\u{a0}", "\u{feff}", "\u{85}", "\0", "\\n",
    ];

    proptest! {
        #![proptest_config(ProptestConfig { cases: 20_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn what_it_reads_is_what_the_full_reader_reads(pieces in prop::collection::vec(prop::sample::select(PIECES), 1..7)) {
            for text in [pieces.concat(), format!("k: {}", pieces.concat())] {
                if let Some(plain) = documents(&text) {
                    prop_assert_eq!(Some(values(plain)), crate::parse::yaml(&text).ok().map(values), "{:?}", text);
                }
            }
        }
    }
}
