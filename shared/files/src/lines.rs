//! The line on which a field stands. Worked out only when there is an error to place.

use std::fmt;
use std::ops::Range;

use pillion_schemas::kinds::fold_key;
use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_saphyr::Spanned;

/// The line of `path` (such as `spec.services[0].port`) in a document, or of the nearest field above it.
pub(super) fn find(text: &str, document: usize, path: &str) -> Option<u64> {
    let steps = path.split(['.', '[', ']']).filter(|step| !step.is_empty());
    if crate::hcl::starts_like_it(text) {
        return crate::hcl::line_of(text, steps);
    }
    // One JSON document after another is not YAML, but each alone is.
    let (lines_before, text, document) = match json_document(text, document) {
        Some(range) => (text[..range.start].matches('\n').count() as u64, &text[range], 0),
        None => (0, text, document),
    };
    let documents: Vec<Spanned<Outline>> = super::parse::yaml(text).ok()?;
    let top = documents.get(document)?;
    let (mut line, mut outline) = (top.referenced.line(), &top.value);
    for step in steps {
        let Some(child) = outline.0.iter().find(|child| fold_key(&child.name) == fold_key(step)) else { break };
        (line, outline) = (child.line, &child.inner);
    }
    Some(lines_before + line)
}

/// Where a document lies, if the text is JSON. As elsewhere, empty ones do not count.
fn json_document(text: &str, document: usize) -> Option<Range<usize>> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Option<IgnoredAny>>();
    let (mut ranges, mut start) = (Vec::new(), 0);
    while let Some(value) = values.next() {
        let range = std::mem::replace(&mut start, values.byte_offset())..values.byte_offset();
        ranges.extend(value.ok()?.map(|_| range));
    }
    ranges.into_iter().nth(document)
}

/// A value's shape, with a list's items named by their positions.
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
