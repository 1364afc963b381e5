//! Reads HCL as Consul does, which is version 1.
//!
//! The HCL crates read version 2, and so refuse what Consul's own manual shows: a block inside a
//! block on one line, commas between fields, quoted keys, and `${NAME}` as plain text.

mod syntax;

use pillion_schemas::kinds::fold_key;
use pillion_schemas::text::quote;
use serde_json::{Map, Value};

use syntax::{Node, Parser, Shape};

/// A block of one of these names is a list's item, even if it is the only one.
const LISTS: [&str; 8] =
    ["services", "checks", "upstreams", "paths", "listeners", "envoyextensions", "routes", "splits"];
/// Blocks of these names may be repeated.
const REPEATABLE: [&str; 2] = ["service", "check"];
/// The keys inside these blocks are the user's own words, so the rules above do not hold there.
const FREE_FORM: [&str; 4] = ["meta", "config", "header", "arguments"];

/// What a block that is given twice means.
#[derive(Clone, Copy, PartialEq)]
enum Dialect {
    /// In a service's definition, the block's name tells.
    Definition,
    FreeForm,
    /// In a config entry it is always a list. Whoever knows the entry's shape joins those that are a map's parts.
    Entry,
}

impl Dialect {
    fn of(top: &Node) -> Self {
        let Shape::Block(fields) = &top.shape else { return Self::Definition };
        let has = |wanted: &str| fields.iter().any(|(key, _)| fold_key(key) == wanted);
        if has("kind") && !has("spec") && !has("port") { Self::Entry } else { Self::Definition }
    }

    fn inside(self, key: &str) -> Self {
        match (self, fold_key(key).as_str()) {
            (Self::Definition, "configentries" | "entry") => Self::Entry,
            (Self::Definition, name) if FREE_FORM.contains(&name) => Self::FreeForm,
            _ => self,
        }
    }
}

/// Returns `None` for a file with nothing in it.
pub(crate) fn parse(text: &str) -> Result<Option<Value>, String> {
    // The first comment would take all the rest with it.
    if text.trim_end().contains('\r') && !text.trim_end().contains('\n') {
        return Err("bad HCL on line 1: its lines end in CR alone; save the file with LF or CRLF".into());
    }
    let parsed = Parser::new(text).file().and_then(|node| to_json(&node, Dialect::of(&node)));
    match parsed {
        Ok(Value::Object(fields)) if fields.is_empty() => Ok(None),
        Ok(value) => Ok(Some(value)),
        Err((line, problem)) => Err(format!("bad HCL on line {line}: {problem}")),
    }
}

/// Tells HCL by its start: no YAML or JSON that pillion takes begins with a word and then `=` or `{`.
pub(crate) fn starts_like_hcl(text: &str) -> bool {
    // To HCL, YAML's `---` and `-` are words.
    let first = text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'));
    !first.is_some_and(|line| line.starts_with('-')) && Parser::new(text).starts_with_a_field()
}

/// Finds the line of the field at `path`, or of the nearest one above it.
pub(crate) fn line_of<'a>(text: &str, path: impl Iterator<Item = &'a str>) -> Option<u64> {
    let top = Parser::new(text).file().ok()?;
    let mut found = vec![&top];
    for step in path {
        let next: Vec<_> = match (step.parse::<usize>(), &found[0].shape) {
            (Ok(index), Shape::List(items)) => items.get(index).into_iter().collect(),
            (Ok(index), _) => found.get(index).copied().into_iter().collect(),
            (_, Shape::Block(fields)) => {
                let wanted = fold_key(step);
                fields.iter().filter(|(key, _)| fold_key(key) == wanted).map(|(_, node)| node).collect()
            }
            _ => Vec::new(),
        };
        if next.is_empty() {
            break;
        }
        found = next;
    }
    Some(found[0].line)
}

fn to_json(node: &Node, dialect: Dialect) -> Result<Value, syntax::Error> {
    let fields = match &node.shape {
        Shape::Scalar(value) => return Ok(value.clone()),
        Shape::List(items) => return items.iter().map(|item| to_json(item, dialect)).collect(),
        Shape::Block(fields) => fields,
    };
    let mut map = Map::new();
    for (key, node) in fields {
        let is = |names: &[&str]| dialect == Dialect::Definition && names.contains(&fold_key(key).as_str());
        let mut new = to_json(node, dialect.inside(key))?;
        if is(&LISTS) && new.is_object() {
            new = Value::Array(vec![new]);
        }
        // `into` would go over a list's items again for each block that joins it.
        let joined = match (map.remove(key), new) {
            (None, new) => new,
            (Some(first), new) if dialect.inside(key) == Dialect::Entry && is_blocks(&first) && is_blocks(&new) => {
                let [mut items, more] = [first, new].map(|value| match value {
                    Value::Array(items) => items,
                    block => vec![block],
                });
                items.extend(more);
                Value::Array(items)
            }
            (Some(Value::Array(mut items)), Value::Array(more)) if is(&LISTS) => {
                items.extend(more);
                Value::Array(items)
            }
            (Some(Value::Array(mut items)), new) if is(&REPEATABLE) => {
                items.push(new);
                Value::Array(items)
            }
            (Some(first), new) if is(&REPEATABLE) => vec![first, new].into(),
            // Blocks with labels merge, such as `tagged_addresses "lan" {}` and `tagged_addresses "wan" {}`.
            (Some(Value::Object(mut first)), Value::Object(more))
                if more.keys().all(|key| !first.contains_key(key)) =>
            {
                first.extend(more);
                first.into()
            }
            // Nothing is lost by a line that is repeated.
            (Some(first), new) if first == new && matches!(node.shape, Shape::Scalar(_)) => new,
            _ => return Err((node.line, format!("the key {} appears twice", quote(key)))),
        };
        map.insert(key.clone(), joined);
    }
    Ok(map.into())
}

fn is_blocks(value: &Value) -> bool {
    value.is_object() || value.as_array().is_some_and(|items| items.first().is_none_or(Value::is_object))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn what_consul_takes_is_read() {
        let text = r#"
            # one
            service { name = "web" // two
              name = "web", "port" = 0x50 /* three */
              connect { sidecar_service { proxy { upstreams { destination_name = "db" }
                config = { a = "${HOST_IP}:${x("y")}\t\u00e9", services { n = -1.5 }, b = <<-EOT
                  {"c":
                    1}
                  EOT
                } } } }
              check { ttl = "1s" }
              check { args = ["a", true, ] }
              tagged_addresses "lan" { port = 1 }
              tagged_addresses "wan" { port = 2 }
            }"#;
        let config = json!({"a": "${HOST_IP}:${x(\"y\")}\té", "services": {"n": -1.5}, "b": "{\"c\":\n  1}\n"});
        let expected = json!({"service": {
            "name": "web", "port": 80, "check": [{"ttl": "1s"}, {"args": ["a", true]}],
            "connect": {"sidecar_service": {"proxy": {"upstreams": [{"destination_name": "db"}], "config": config}}},
            "tagged_addresses": {"lan": {"port": 1}, "wan": {"port": 2}},
        }});
        assert_eq!(parse(text).unwrap().unwrap(), expected);
        assert_eq!(parse(&text.replace('\n', "\r\n")).unwrap().unwrap(), expected);
        assert_eq!(line_of(text, ["service", "Check", "1", "absent"].into_iter()), Some(12));
        assert!(starts_like_hcl(text) && !starts_like_hcl("kind: proxy") && !starts_like_hcl("{}"));
    }

    #[test]
    fn in_a_config_entry_any_block_that_is_repeated_is_a_list() {
        let entry = r#"Kind = "x-y" Sources { Name = "a" } Sources { Action = "deny" } Subsets "paths" {}"#;
        let expected = json!({"Kind": "x-y", "Sources": [{"Name": "a"}, {"Action": "deny"}], "Subsets": {"paths": {}}});
        assert_eq!(parse(entry).unwrap().unwrap(), expected);
        let agent = format!("config_entries {{ bootstrap {{ {entry} }} bootstrap {{ {entry} }} }}");
        assert_eq!(parse(&agent).unwrap().unwrap(), json!({"config_entries": {"bootstrap": [expected, expected]}}));
    }

    #[test]
    fn an_error_has_its_line_and_never_quotes_a_value() {
        for (text, error) in [
            ("a {\n b = \"hush\n}", "line 2: the text has no closing quote"),
            ("a {\n b = 1\n", "line 1: this `{` is never closed"),
            ("a = 1\na = 2", "line 2: the key `a` appears twice"),
            ("a = 1\r# why\rb = 2\r", "line 1: its lines end in CR alone; save the file with LF or CRLF"),
            ("a = hush", "line 1: expected a value; text goes in double quotes"),
            ("\na = <<X\nhush", "line 2: the heredoc is never closed"),
            (&"a {".repeat(100), "line 1: nested deeper than 32 levels"),
            (&format!("{} {{}}", "a ".repeat(100)), "line 1: nested deeper than 32 levels"),
        ] {
            assert_eq!(parse(text).unwrap_err(), format!("bad HCL on {error}"));
        }
    }

    #[test]
    fn a_block_may_be_repeated_very_often() {
        let text = "check {} checks {}\n".repeat(20_000);
        // The machine may be slow or busy, so the limit is a multiple of the time to parse, with three tries.
        assert!((0..3).any(|_| {
            let start = std::time::Instant::now();
            let (top, reading) = (Parser::new(&text).file().unwrap(), start.elapsed());
            assert_eq!(to_json(&top, Dialect::Definition).unwrap()["checks"].as_array().unwrap().len(), 20_000);
            start.elapsed() < reading * 20
        }));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::with_cases(2000) })]

        #[test]
        fn any_text_is_read_or_refused_with_a_line(text in r#"(a|check|=|\{|\}|\[|\]|"|\\|\\u|\$\{|<<-?|é|\n|,| |1|-|#|/\*|\*/){0,24}"#) {
            if let Err(error) = parse(&text) {
                prop_assert!(error.starts_with("bad HCL on line "));
            }
        }
    }
}
