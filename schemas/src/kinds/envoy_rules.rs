//! What Consul stores in an entry and Envoy then rejects. Envoy keeps the whole listener or route table that it had, so
//! every later change to it is lost too, denies included, and Consul reports nothing.
//!
//! Only what every Envoy rejects is refused.

use regex_syntax::ast::ErrorKind;
use regex_syntax::ast::parse::Parser;
use serde_json::Value;

use super::consul_shape::{Rest, field, fold_key};
use crate::Invalid;
use crate::text::quote;

/// Checks the regular expressions and the changes to headers, wherever they stand in `fields`.
pub(super) fn check(fields: &Rest) -> Result<(), Invalid> {
    let is_regex_match = field(fields, "match").is_some_and(|how| how == "regex");
    fields.iter().try_for_each(|(key, value)| {
        let checked = match (fold_key(key).as_str(), value) {
            ("meta", _) => Ok(()),
            ("regex" | "pathregex", Value::String(pattern)) => check_regex(pattern),
            ("value", Value::String(pattern)) if is_regex_match => check_regex(pattern),
            ("add" | "set", _) => each(value).filter_map(Value::as_object).flatten().try_for_each(check_header),
            ("remove", _) => each(value).filter_map(Value::as_str).try_for_each(check_header_name),
            (_, Value::Array(items)) => {
                let mut blocks = items.iter().enumerate().filter_map(|(at, item)| Some((at, item.as_object()?)));
                return blocks
                    .try_for_each(|(at, block)| check(block).map_err(|e| e.within(format_args!("{key}[{at}]"))));
            }
            (_, Value::Object(block)) => check(block),
            _ => Ok(()),
        };
        checked.map_err(|e| e.within(key))
    })
}

/// Consul takes one item for a list, and a list of blocks for a map.
fn each(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter()
}

fn check_header_name(name: &str) -> Result<(), Invalid> {
    Invalid::unless(!name.starts_with(':') && !name.eq_ignore_ascii_case("host"), || {
        format!("Envoy does not let the header {} be changed, and would reject the whole route table", quote(name))
    })
}

/// A `%` begins a variable, whose arguments in brackets may have more of them.
fn check_header((name, value): (&String, &Value)) -> Result<(), Invalid> {
    check_header_name(name)?;
    let value = value.as_str().unwrap_or_default();
    Invalid::unless(value.contains('(') || value.matches('%').count().is_multiple_of(2), || {
        format!("Envoy would reject the lone `%` in the value of {}; write `%%`", quote(name))
    })
}

/// Envoy uses RE2. This parser is stricter than RE2 about braces, escapes and brackets in a class, so those errors pass.
fn check_regex(pattern: &str) -> Result<(), Invalid> {
    let Err(error) = Parser::new().parse(pattern) else { return Ok(()) };
    let rest = &pattern[error.span().start.offset..];
    let is_rejected = match error.kind() {
        ErrorKind::GroupUnclosed | ErrorKind::GroupUnopened | ErrorKind::UnsupportedLookAround => true,
        ErrorKind::RepetitionMissing => !rest.starts_with('{'),
        ErrorKind::ClassUnclosed => !rest.contains(']'),
        // With more digits it is a character in octal.
        ErrorKind::UnsupportedBackreference => {
            !rest.starts_with("\\0") && !rest[2..].starts_with(|c: char| c.is_ascii_digit())
        }
        _ => false,
    };
    Invalid::unless(!is_rejected, || {
        format!("Envoy would reject the regular expression {}: {}", quote(pattern), error.kind())
    })
}
