//! Bounds the memory that files take together. A parsed value can take a hundred times the bytes of its text.

use serde_json::Value;

const MAX_BYTES: usize = 64 << 20;
/// A map takes about 700 bytes however few its fields are, so these take a gigabyte or two.
const MAX_VALUES: usize = 1_500_000;

/// How much the files that have been read hold together.
#[derive(Clone, Copy, Default)]
pub struct Total {
    is_limited: bool,
    bytes: usize,
    values: usize,
}

impl Total {
    pub fn new(is_limited: bool) -> Self {
        Self { is_limited, ..Self::default() }
    }

    pub fn is_over(&self) -> bool {
        self.is_limited && (self.bytes > MAX_BYTES || self.values > MAX_VALUES)
    }

    /// Adds a file. One that looks too large is refused before `parse` has taken the memory for it.
    pub(crate) fn add(
        &mut self,
        text: &str,
        parse: impl FnOnce() -> Result<Vec<Value>, String>,
    ) -> Result<Vec<Value>, String> {
        let before = self.values;
        self.bytes += text.len();
        self.values = before + estimate_values(text);
        self.check()?;
        self.values = before;
        let documents = parse()?;
        // Only now does it show what aliases have repeated.
        self.values += documents.iter().map(count_values).sum::<usize>();
        self.bytes += documents.iter().map(count_bytes).sum::<usize>().saturating_sub(text.len());
        self.check().map(|()| documents)
    }

    fn check(&self) -> Result<(), String> {
        let problem =
            "with this file, the input is over the limit of 64 MiB, or of 1.5 million fields and list items, in all";
        if self.is_over() { Err(format!("{problem}; give fewer at a time, or add --allow-large")) } else { Ok(()) }
    }
}

/// Goes by punctuation, in any of the formats. In JSON a field has one mark of each sort, so the two are not added.
fn estimate_values(text: &str) -> usize {
    let (mut fields, mut items, mut previous) = (0, 0, b' ');
    for byte in text.bytes() {
        match byte {
            b':' | b'=' => fields += 1,
            b',' | b'[' | b'{' => items += 1,
            b' ' | b'\r' | b'\n' if previous == b'-' => items += 1,
            _ => {}
        }
        previous = byte;
    }
    usize::max(fields, items)
}

fn count_values(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(count_values).sum::<usize>(),
        Value::Object(fields) => 1 + fields.values().map(count_values).sum::<usize>(),
        _ => 1,
    }
}

fn count_bytes(value: &Value) -> usize {
    match value {
        Value::Array(items) => items.iter().map(count_bytes).sum(),
        Value::Object(fields) => fields.iter().map(|(key, value)| key.len() + count_bytes(value)).sum(),
        Value::String(text) => text.len(),
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_add_up_across_files_even_where_the_text_does_not_show_them() {
        let mut total = Total::new(true);
        let mut add = || total.add("*alias", || Ok(vec![vec![0; MAX_VALUES / 2].into()])).is_ok();
        assert_eq!([add(), add()], [true, false]);
    }

    #[test]
    fn so_do_the_bytes_that_aliases_repeat() {
        let mut total = Total::new(true);
        let mut add = || total.add("*alias", || Ok(vec!["a".repeat(MAX_BYTES / 2 + 1).into()])).is_ok();
        assert_eq!([add(), add()], [true, false]);
    }
}
