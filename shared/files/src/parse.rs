//! Turns a file's bytes into text, and its text into documents.

use pillion_schemas::decode::Tree;
use pillion_schemas::text::one_line;
use serde::de::{Deserialize, DeserializeOwned};
use serde_json::Value;
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

use crate::hcl;

pub(crate) fn text(bytes: &[u8]) -> Result<String, String> {
    pillion_sys::text::decode(bytes).map_err(|error| {
        let valid_start = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        // A file in UTF-16 has no line to name. It has zero bytes, and its byte order mark is itself not UTF-8.
        if valid_start.is_empty() || bytes.contains(&0) {
            return error.to_string();
        }
        format!("line {} is not UTF-8; save the file as UTF-8", 1 + valid_start.matches('\n').count())
    })
}

/// Returns the documents that are not empty. If the extension does not tell the format, the text does.
pub(crate) fn documents(text: &str, extension: &str) -> Result<Vec<Value>, String> {
    if extension == "hcl" && !text.trim_start().starts_with('{') {
        return hcl::parse(text).map(Vec::from_iter);
    }
    // JSON is tried first, because not quite all of it is YAML.
    let trees = match json(text) {
        Ok(trees) => trees,
        Err(error) if matches!(extension, "json" | "hcl") => return Err(explain_json(&error, text)),
        Err(_) if !matches!(extension, "yaml" | "yml") && hcl::starts_like_hcl(text) => {
            return hcl::parse(text).map(Vec::from_iter);
        }
        Err(_) => {
            let trees = yaml(text).map_err(|error| explain_yaml(&error, text))?;
            check_pasted_marks(text)?;
            trees
        }
    };
    Ok(trees.into_iter().map(|Tree(value)| value).filter(|value| !value.is_null()).collect())
}

fn json(text: &str) -> serde_json::Result<Vec<Tree>> {
    let mut reader = serde_json::Deserializer::from_str(text);
    let mut documents = Vec::new();
    // The list that `pillion export` writes must not count towards the depth of the resources in it.
    if text.trim_start().starts_with('[') {
        let list = Vec::<Tree>::deserialize(&mut reader)?;
        documents.push(Tree(list.into_iter().map(|Tree(item)| item).collect()));
    }
    for document in reader.into_iter() {
        documents.push(document?);
    }
    Ok(documents)
}

pub(crate) fn yaml<T: DeserializeOwned>(text: &str) -> Result<Vec<T>, serde_saphyr::Error> {
    let limit = event_limit(text);
    let options = serde_saphyr::options! {
        // Without this, a service called `no` would be a boolean.
        strict_booleans: true,
        // A quoted line could hold a secret.
        with_snippet: false,
        // Without this, `007` would be a fraction.
        leading_zero_numbers_as_strings: true,
        // Without this, another tool's `!env HOST` would be read as the text `HOST`.
        reject_unsupported_tags: true,
        // The parser's own limits suit one small document.
        budget: serde_saphyr::budget! {
            max_documents: limit,
            max_events: limit,
            max_nodes: limit,
            max_aliases: limit,
            max_anchors: limit,
            max_merge_keys: limit,
            // One anchor may well serve every resource in a list.
            enforce_alias_anchor_ratio: false,
        },
    };
    serde_saphyr::from_str_multiple_with_options(text, options)
}

/// Allows every parser event that is written out, and a bounded number more for what aliases repeat.
///
/// The parser's own limit on aliases starts anew with each document, so it does not bound a file.
fn event_limit(text: &str) -> usize {
    let may_have_aliases = text.contains('&') && text.contains('*');
    if !may_have_aliases {
        return usize::MAX;
    }
    let written = Parser::new_from_str(text).map_while(Result::ok).count();
    let repeated = (text.len() * 4 + 100_000).min(1_000_000);
    written + repeated
}

const CURLY_QUOTES: &[char] = &['“', '”', '„', '‘', '’'];

/// These come from a word processor or a web page. They look like a quote or a space, and are neither.
const PASTED_MARKS: [(&[char], &str); 3] = [
    (CURLY_QUOTES, "a curly quote"),
    (&['\u{a0}'], "a no-break space"),
    (&['\u{200b}', '\u{feff}'], "a character that cannot be seen"),
];

fn pasted_mark(character: char) -> Option<&'static str> {
    PASTED_MARKS.iter().find(|(marks, _)| marks.contains(&character)).map(|(_, name)| *name)
}

/// YAML would keep such a mark as a part of the value, and an intention that denies `“*”` denies nobody.
fn check_pasted_marks(text: &str) -> Result<(), String> {
    if text.is_ascii() {
        return Ok(());
    }
    for (event, span) in Parser::new_from_str(text).map_while(Result::ok) {
        let Event::Scalar { value, style: ScalarStyle::Plain { .. }, .. } = event else { continue };
        // Prose may well end in a quote.
        let ends =
            value.chars().next().into_iter().chain(value.chars().last().filter(|last| !CURLY_QUOTES.contains(last)));
        if let Some(mark) = ends.filter_map(pasted_mark).next() {
            let fix = "remove it, or put the text in straight quotes if it is meant";
            return Err(format!(
                "bad YAML: line {} has {mark} at the edge of a key or value; {fix}",
                span.start.line()
            ));
        }
    }
    Ok(())
}

const FENCE: &str = "is a fence from Markdown; remove it";

/// Gives the parser's message, and adds the usual cause where that message would not lead to it.
fn explain_json(error: &serde_json::Error, text: &str) -> String {
    let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default();
    let cause = match line.get(error.column().saturating_sub(1)..).unwrap_or_default() {
        rest if rest.starts_with(['/', '#']) => "has a comment, which JSON does not allow",
        rest if rest.starts_with("```") => FENCE,
        rest => match rest.chars().next().and_then(pasted_mark) {
            Some(mark) => &format!("has {mark}"),
            None => return format!("bad JSON: {error}"),
        },
    };
    format!("bad JSON: {error}; line {} {cause}", error.line())
}

/// Does for YAML what [`explain_json`] does.
fn explain_yaml(error: &serde_saphyr::Error, text: &str) -> String {
    let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
    let message = format!("bad YAML: {}", one_line(&message, 300));
    let error_line = error.location().map_or(0, |location| location.line() as usize);
    // The parser may notice a mistake only on the next line.
    for (number, line) in (1..=error_line).zip(text.lines()).skip(error_line.saturating_sub(2)) {
        if let Some(mark) = line.chars().find_map(pasted_mark) {
            return format!("{message}; line {number} has {mark}");
        }
        if line.starts_with("```") {
            return format!("{message}; line {number} {FENCE}");
        }
        if line.contains("{{") {
            return format!("{message}; line {number} has a template that was not filled in");
        }
    }
    message
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn json_may_go_on_after_a_list() {
        assert_eq!(documents(" [1, {}]\nnull 2", "json").unwrap(), [json!([1, {}]), json!(2)]);
        assert_eq!(documents("[1]\n]", "json").unwrap_err(), "bad JSON: expected value at line 2 column 1");
    }

    #[test]
    fn padding_buys_aliases_no_more_room() {
        let document = format!("---\na: &a [{}]\nb: [{}]\n", "1,".repeat(1000), "*a,".repeat(300));
        let padded = |count| format!("#{}\n{}", "x".repeat(400_000), document.repeat(count));
        assert_eq!(documents(&padded(1), "yaml").unwrap().len(), 1);
        assert!(documents(&padded(4), "yaml").is_err());
    }

    #[test]
    fn what_is_written_out_may_pass_the_parsers_own_limits() {
        let many = format!("---\n[{}]\n", "1,".repeat(130)).repeat(2000);
        assert_eq!(documents(&many, "yaml").unwrap().len(), 2000);
    }

    #[test]
    fn a_file_that_cannot_be_decoded_is_refused_with_its_line_or_its_encoding() {
        assert_eq!(text(b"a: b\nc: \xe9").unwrap_err(), "line 2 is not UTF-8; save the file as UTF-8");
        assert_eq!(text(b"\xff\xfea\0b").unwrap_err(), "it is not valid UTF-16LE; save it as UTF-8");
    }

    #[test]
    fn utf16_with_no_byte_order_mark_is_refused_with_the_cause() {
        for written in ["name: cafe", "name: café"] {
            for byte_order in [u16::to_le_bytes, u16::to_be_bytes] {
                let bytes: Vec<u8> = written.encode_utf16().flat_map(byte_order).collect();
                assert!(
                    text(&bytes).unwrap_err().contains("UTF-16 with no byte order mark does; save it as text in UTF-8")
                );
            }
        }
    }

    #[test]
    fn a_pasted_mark_is_refused_where_it_would_change_a_value_and_kept_where_it_is_meant() {
        for (text, extension, cause) in [
            ("a: 1\nname: “*”", "yaml", "line 2 has a curly quote"),
            ("name: db\u{a0}", "yaml", "line 1 has a no-break space"),
            ("\u{200b}kind: a", "yaml", "line 1 has a character that cannot be seen"),
            ("{\n“a”: 1}", "json", "line 2 has a curly quote"),
        ] {
            assert!(documents(text, extension).unwrap_err().contains(cause), "{text}");
        }
        let meant = "a: '“b”' # “c”\nd: it’s “e”";
        assert_eq!(documents(meant, "yaml").unwrap(), [json!({"a": "“b”", "d": "it’s “e”"})]);
    }

    #[test]
    fn a_comment_in_json_and_a_fence_are_named() {
        for (text, extension, cause) in [
            ("{\n\"a\": 1 // why\n}", "json", "line 2 has a comment"),
            ("```json\n{}\n```", "json", "line 1 is a fence"),
            ("```yaml\na: 1\n```", "yaml", "line 1 is a fence"),
        ] {
            assert!(documents(text, extension).unwrap_err().contains(cause), "{text}");
        }
    }
}
