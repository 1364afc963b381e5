//! Finds the line of a field. This parses the text again, so that a file with no errors pays nothing for it.

use std::fmt;
use std::ops::Range;
use std::sync::Mutex;

use pillion_schemas::kinds::fold_key;
use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_saphyr::Spanned;

use crate::{hcl, parse};

/// Finds lines in one text. It keeps the part that it parsed last, since a file's problems often come by the dozen.
#[derive(Default)]
pub(crate) struct Lines(Mutex<Parsed>);

#[derive(Default)]
struct Parsed {
    part: Range<usize>,
    documents: Vec<Spanned<Outline>>,
}

impl Lines {
    /// Finds the line of `path` (such as `spec.services[0].port`) in a document, or of the nearest field above it.
    pub(crate) fn find(&self, text: &str, document: usize, path: &str) -> Option<u64> {
        let steps = path.split(['.', '[', ']']).filter(|step| !step.is_empty());
        if hcl::starts_like_hcl(text) {
            return hcl::line_of(text, steps);
        }
        // One JSON document after another is not YAML, but each alone is.
        let (part, document) = json_document(text, document).map_or((0..text.len(), document), |part| (part, 0));
        let lines_before = text[..part.start].matches('\n').count() as u64;
        let mut parsed = self.0.lock().ok()?;
        if parsed.part != part {
            *parsed = Parsed { documents: parse::yaml(&text[part.clone()]).unwrap_or_default(), part };
        }
        let top = parsed.documents.get(document)?;
        let (mut line, mut outline) = (top.referenced.line(), &top.value);
        for step in steps {
            let wanted = fold_key(step);
            let Some(child) = outline.0.iter().find(|child| fold_key(&child.name) == wanted) else { break };
            (line, outline) = (child.line, &child.inner);
        }
        Some(lines_before + line)
    }
}

/// Finds where a document lies, if the text is JSON. Empty documents do not count, as in [`parse::documents`].
fn json_document(text: &str, document: usize) -> Option<Range<usize>> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Option<IgnoredAny>>();
    let mut ranges = Vec::new();
    let mut start = 0;
    while let Some(value) = values.next() {
        let end = values.byte_offset();
        if value.ok()?.is_some() {
            ranges.push(start..end);
        }
        start = end;
    }
    ranges.into_iter().nth(document)
}

/// An outline holds the names and lines of a value's fields. A list's items are named by their positions.
#[derive(Default)]
struct Outline(Vec<Child>);

struct Child {
    name: String,
    line: u64,
    inner: Outline,
}

impl<'de> Deserialize<'de> for Outline {
    fn deserialize<D: Deserializer<'de>>(reader: D) -> Result<Self, D::Error> {
        reader.deserialize_any(Self::default())
    }
}

macro_rules! leaves {
    ($($method:ident($($value:ty)?))*) => {$(
        fn $method<E>(self $(, _: $value)?) -> Result<Self, E> {
            Ok(self)
        }
    )*};
}

impl<'de> Visitor<'de> for Outline {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    leaves!(visit_unit() visit_none() visit_bool(bool) visit_i64(i64) visit_u64(u64) visit_f64(f64) visit_str(&str));

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element::<Spanned<Self>>()? {
            self.0.push(Child { name: self.0.len().to_string(), line: item.referenced.line(), inner: item.value });
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((key, inner)) = entries.next_entry::<Spanned<String>, Self>()? {
            self.0.push(Child { name: key.value, line: key.referenced.line(), inner });
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_key_is_found_among_many() {
        // To fold the long key once for each of the others would take minutes.
        let long = "z".repeat(400_000);
        let fields = |format: fn(usize) -> String| String::from_iter((0..20_000).map(format));
        let hcl = format!("{}{long} = 1", fields(|key| format!("k{key} = 1\n")));
        let yaml = format!("{}? {long}\n: 1", fields(|key| format!("k{key}: 1\n")));
        assert_eq!([hcl, yaml].map(|text| Lines::default().find(&text, 0, &long)), [Some(20_001); 2]);
    }

    #[test]
    fn each_document_is_found_whichever_was_asked_for_before() {
        for (text, second) in [("{\"a\": 1}\n{\n\"a\": 2}", 3), ("a: 1\n---\n\na: 2", 4)] {
            let lines = Lines::default();
            assert_eq!([0, 1, 1, 0].map(|document| lines.find(text, document, "a")), [1, second, second, 1].map(Some));
        }
    }
}
