//! From a file's bytes to its documents.

use pillion_schemas::decode::Tree;
use pillion_schemas::text::one_line;
use serde::de::DeserializeOwned;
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

/// Empty documents are left out.
pub(super) fn documents(text: &str, extension: &str) -> Result<Vec<Value>, String> {
    let hcl = || crate::hcl::parse(text).map(|document| document.into_iter().collect());
    if extension == "hcl" && !text.trim_start().starts_with('{') {
        return hcl();
    }
    // JSON first: not quite all of it is YAML.
    let trees = match serde_json::Deserializer::from_str(text).into_iter::<Tree>().collect::<Result<Vec<_>, _>>() {
        Ok(trees) => trees,
        Err(error) if matches!(extension, "json" | "hcl") => return Err(format!("bad JSON: {error}")),
        Err(_) if !matches!(extension, "yaml" | "yml") && crate::hcl::starts_like_it(text) => return hcl(),
        Err(_) => yaml_in_shares(text, parallel::shares(text.len(), 20_000)).map_err(|error| explain(&error, text))?,
    };
    Ok(trees.into_iter().map(|Tree(value)| value).filter(|value| !value.is_null()).collect())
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
fn yaml_in_shares(text: &str, count: usize) -> Result<Vec<Tree>, serde_saphyr::Error> {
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
    let read = |share: &&str| plain::documents(share).map_or_else(|| yaml_within(share, allowed), Ok);
    match parallel::each(&shares, read).into_iter().collect::<Result<Vec<Vec<Tree>>, _>>() {
        // Again as a whole, for the true line, the whole allowance, or a directive that was cut from its document.
        Err(_) if shares.len() > 1 => yaml(text),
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
    fn padding_buys_aliases_no_more_room() {
        let document = format!("---\na: &a [{}]\nb: [{}]\n", "1,".repeat(1000), "*a,".repeat(300));
        let padded = |count| format!("#{}\n{}", "x".repeat(400_000), document.repeat(count));
        assert_eq!(documents(&padded(1), "yaml").unwrap().len(), 1);
        assert!(documents(&padded(4), "yaml").is_err());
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
        let read = |text: &str, count| match yaml_in_shares(text, count) {
            Ok(trees) => {
                Ok(Vec::from_iter(trees.into_iter().map(|Tree(value)| value).filter(|value| !value.is_null())))
            }
            Err(error) => Err(error.to_string()),
        };
        for choice in 0..pieces.len().pow(3) {
            let text = [choice % 8, choice / 8 % 8, choice / 64].map(|index| pieces[index]).concat();
            assert_eq!([read(&text, 2), read(&text, 9)], [read(&text, 1), read(&text, 1)], "{text}");
        }
    }
}
