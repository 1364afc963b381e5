//! From a file's bytes to its documents.

use std::fmt;

use pillion_schemas::decode::Tree;
use pillion_schemas::text::one_line;
use serde::de::{DeserializeOwned, Deserializer, SeqAccess, Visitor};
use serde_json::Value;

use crate::{parallel, plain};

/// UTF-8, or the UTF-16 that Windows tools write.
pub(super) fn text(bytes: &[u8]) -> Result<String, String> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = bytes.as_chunks();
        let decoded = String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>());
        decoded
            .ok()
            .filter(|_| odd.is_empty())
            .ok_or_else(|| "it starts as UTF-16, but is not; save it as UTF-8".to_owned())
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=127, 0, ..] => utf16(u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=127, ..] => utf16(u16::from_be_bytes)?,
        _ => String::from_utf8(bytes.into()).map_err(|error| {
            let line = 1 + bytes[..error.utf8_error().valid_up_to()].iter().filter(|b| **b == b'\n').count();
            format!("line {line} is not UTF-8; save the file as UTF-8")
        })?,
    };
    Ok(text.trim_start_matches('\u{feff}').into())
}

#[derive(Debug, PartialEq)]
pub(super) enum Document<T> {
    One(T),
    List(Vec<T>),
}

/// What is kept of an item. Keeping every tree of a large file would cost more than reading it.
pub(super) type Keep<'a, T> = &'a (dyn Fn(Value) -> T + Sync);

/// Empty documents are left out.
fn document<T>(value: Value, keep: Keep<'_, T>) -> Option<Document<T>> {
    match value {
        Value::Null => None,
        Value::Array(items) => Some(Document::List(items.into_iter().map(keep).collect())),
        item => Some(Document::One(keep(item))),
    }
}

pub(super) fn documents<T: Send>(text: &str, extension: &str, keep: Keep<'_, T>) -> Result<Vec<Document<T>>, String> {
    let hcl = || crate::hcl::parse(text).map(|value| Vec::from_iter(value.and_then(|value| document(value, keep))));
    if extension == "hcl" && !text.trim_start().starts_with('{') {
        return hcl();
    }
    // JSON first: not quite all of it is YAML.
    match json(text, keep) {
        Ok(documents) => Ok(documents),
        Err(error) if matches!(extension, "json" | "hcl") => Err(format!("bad JSON: {error}")),
        Err(_) if !matches!(extension, "yaml" | "yml") && crate::hcl::starts_like_it(text) => hcl(),
        Err(_) => {
            yaml_in_shares(text, parallel::shares(text.len(), 20_000), keep).map_err(|error| explain(&error, text))
        }
    }
}

fn json<T>(text: &str, keep: Keep<'_, T>) -> serde_json::Result<Vec<Document<T>>> {
    struct List<'a, T>(Keep<'a, T>);

    impl<'de, T> Visitor<'de> for List<'_, T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a list")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Vec<T>, A::Error> {
            std::iter::from_fn(|| items.next_element().transpose()).map(|item| item.map(|Tree(v)| self.0(v))).collect()
        }
    }

    let (mut reader, mut documents) = (serde_json::Deserializer::from_str(text), Vec::new());
    if text.trim_start().starts_with('[') {
        documents.push(Document::List(reader.deserialize_seq(List(keep))?));
    }
    for tree in reader.into_iter::<Tree>() {
        documents.extend(document(tree?.0, keep));
    }
    Ok(documents)
}

/// The parser's words, and the usual cause where those would not lead to it.
fn explain(error: &serde_saphyr::Error, text: &str) -> String {
    let number = error.location().map_or(0, |location| location.line() as usize);
    let mut near = text.lines().enumerate().take(number).skip(number.saturating_sub(2));
    let cause = near.find_map(|(index, line)| match line {
        _ if line.contains('\u{a0}') => Some(format!("; line {} has a no-break space", index + 1)),
        _ if line.contains("{{") => Some(format!("; line {} has a template that was not filled in", index + 1)),
        _ => None,
    });
    let said = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
    format!("bad YAML: {}{}", one_line(&said, 300), cause.unwrap_or_default())
}

/// A line of `---` starts a document wherever it stands, and documents share nothing, so the text can be cut there.
fn yaml_in_shares<T: Send>(
    text: &str,
    count: usize,
    keep: Keep<'_, T>,
) -> Result<Vec<Document<T>>, serde_saphyr::Error> {
    let (mut shares, mut rest) = (Vec::new(), text);
    for left in (2..=count).rev() {
        let from = rest.floor_char_boundary(rest.len() / left);
        let mut marks = rest[from..].match_indices("\n---").map(|(at, _)| from + at + 1);
        let Some(cut) = marks.find(|at| rest[at + 3..].starts_with(['\r', '\n'])) else { break };
        shares.push(&rest[..cut]);
        rest = &rest[cut..];
    }
    shares.push(rest);
    let allowed = aliased_at_most(text) / shares.len();
    let kept = |trees: Vec<Tree>| Vec::from_iter(trees.into_iter().filter_map(|Tree(value)| document(value, keep)));
    let read = |share: &&str| {
        let mut documents = Vec::new();
        match plain::read(share, &mut |value| documents.extend(document(value, keep))) {
            Some(()) => Ok(documents),
            None => yaml_within(share, allowed).map(kept),
        }
    };
    match parallel::each(&shares, read).into_iter().collect::<Result<Vec<_>, _>>() {
        // Again as a whole, for the true line, the whole allowance, or a directive that was cut from its document.
        Err(_) if shares.len() > 1 => yaml(text).map(kept),
        parsed => Ok(parsed?.into_iter().flatten().collect()),
    }
}

/// How many events aliases may add to those that are written out.
fn aliased_at_most(text: &str) -> usize {
    (text.len() * 4 + 100_000).min(1_000_000)
}

pub(super) fn yaml<T: DeserializeOwned>(text: &str) -> Result<Vec<T>, serde_saphyr::Error> {
    yaml_within(text, aliased_at_most(text))
}

fn yaml_within<T: DeserializeOwned>(text: &str, aliased: usize) -> Result<Vec<T>, serde_saphyr::Error> {
    // The parser's own limits suit one small document. These let through all that is written out.
    let most = plain::count_events(text) + aliased;
    let options = serde_saphyr::options! {
        // Or a service called `no` would be a boolean.
        strict_booleans: true,
        // A quoted line could hold a secret.
        with_snippet: false,
        // Or `007` would be a fraction.
        leading_zero_numbers_as_strings: true,
        // Or another tool's `!env HOST` would be read as the text `HOST`.
        reject_unsupported_tags: true,
        budget: serde_saphyr::budget! {
            max_documents: most,
            max_events: most,
            max_nodes: most,
            max_aliases: most,
            max_anchors: most,
            max_merge_keys: most,
            // One anchor may well serve every resource in a list.
            enforce_alias_anchor_ratio: false,
        },
    };
    serde_saphyr::from_str_multiple_with_options(text, options)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_may_go_on_after_a_list() {
        let read = |text| documents(text, "json", &|item| item.to_string());
        let expected = [Document::List(vec!["1".into(), "{}".into()]), Document::One("2".to_owned())];
        assert_eq!(read(" [1, {}]\nnull 2").unwrap(), expected);
        assert_eq!(read("[1]\n]").unwrap_err(), "bad JSON: expected value at line 2 column 1");
    }

    #[test]
    fn padding_buys_aliases_no_more_room() {
        let document = format!("---\na: &a [{}]\nb: [{}]\n", "1,".repeat(1000), "*a,".repeat(300));
        let padded = |count| format!("#{}\n{}", "x".repeat(400_000), document.repeat(count));
        assert_eq!(documents(&padded(1), "yaml", &drop).unwrap().len(), 1);
        assert!(documents(&padded(4), "yaml", &drop).is_err());
    }

    #[test]
    fn shares_give_what_the_whole_gives() {
        let pieces = [
            "---\na: &x é\nb: *x\n",
            "---\r\nc: |\r\n  ---\r\n",
            "---\n",
            "---\nd: |+\n  text\n\n",
            "...\n%YAML 1.2\n---\ne: 1\n",
            "----: 1\n",
            "---\nf: *x\n",
            "---\ng: \"open\n",
        ];
        let read = |text: &str, count| yaml_in_shares(text, count, &|item| item).map_err(|error| error.to_string());
        for choice in 0..pieces.len().pow(3) {
            let text = [choice % 8, choice / 8 % 8, choice / 64].map(|index| pieces[index]).concat();
            assert_eq!([read(&text, 2), read(&text, 9)], [read(&text, 1), read(&text, 1)], "{text}");
        }
    }
}
