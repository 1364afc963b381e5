//! A size in bytes, written with its unit.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Invalid;

/// A size with its unit, such as `16MiB` or `10GB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "Value", into = "String")]
#[schemars(with = "String")]
pub struct Size(pub i64);

impl TryFrom<Value> for Size {
    type Error = Invalid;

    /// A bare number is refused, since whoever writes `10` hardly means bytes.
    fn try_from(value: Value) -> Result<Self, Invalid> {
        // An error may repeat the text.
        let is_plain = |text: &&str| text.len() <= 64 && !text.contains(char::is_control);
        let text = value.as_str().map(str::trim).filter(is_plain).filter(|text| text.ends_with(char::is_alphabetic));
        let bytes = text.and_then(|text| i64::try_from(parse_size::parse_size(text).ok()?).ok());
        text.filter(|_| bytes.is_some()).map_or(Ok(()), check_unambiguous)?;
        let size = bytes.filter(|bytes| *bytes > 0).map(Self);
        size.ok_or_else(|| Invalid::new("expected a size above 0 with its unit, such as 16MiB or 10GB"))
    }
}

/// Refuses what other programs, or people in other countries, read as another size.
fn check_unambiguous(text: &str) -> Result<(), Invalid> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let (unit, number) = (text[number.len()..].to_uppercase(), number.trim_end());
    Invalid::unless(unit.len() > 1 || unit == "B", || {
        format!(
            "the unit of {text} is ambiguous; write {number}{unit}B for powers of 1000, or {number}{unit}iB for powers of 1024"
        )
    })?;
    let is_grouped = |(whole, rest): (&str, &str)| (1..=3).contains(&whole.len()) && whole != "0" && rest.len() == 3;
    Invalid::unless(!number.split_once('.').is_some_and(is_grouped), || {
        format!(
            "the point in {text} is ambiguous, since it may separate thousands; write a whole number, with a smaller unit if need be"
        )
    })
}

impl fmt::Display for Size {
    /// Uses the largest unit that loses nothing.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [
            (1 << 40, "TiB"),
            (1_000_000_000_000, "TB"),
            (1 << 30, "GiB"),
            (1_000_000_000, "GB"),
            (1 << 20, "MiB"),
            (1_000_000, "MB"),
            (1 << 10, "KiB"),
        ];
        let (factor, unit) = units.into_iter().find(|(factor, _)| self.0 % factor == 0).unwrap_or((1, "B"));
        write!(f, "{}{unit}", self.0 / factor)
    }
}

impl From<Size> for String {
    fn from(size: Size) -> Self {
        size.to_string()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_size_that_can_be_read_in_two_ways_is_refused() {
        let problem = |text: &str| Size::try_from(json!(text)).unwrap_err().to_string();
        assert!(problem("50m").contains("write 50MB for powers of 1000, or 50MiB"));
        assert!(problem("2 G").contains("ambiguous") && problem("1.000MB").contains("may separate thousands"));
        assert_eq!(Size::try_from(json!("0.125GiB")).ok(), Some(Size(128 << 20)));
    }

    #[test]
    fn a_size_needs_its_unit_and_has_one_spelling() {
        let read = |value: Value| Size::try_from(value).ok().map(String::from);
        for (given, spelt) in [("16Mi", "16MiB"), ("10 gb", "10GB"), ("1.5GiB", "1536MiB"), ("1001B", "1001B")] {
            assert_eq!(read(json!(given)).as_deref(), Some(spelt));
        }
        for refused in [json!(10), json!("10"), json!("0GB"), json!("-1GB"), json!("9EiB"), json!("ten")] {
            assert_eq!(read(refused), None);
        }
    }

    #[test]
    fn an_error_is_one_short_line() {
        for text in ["1\nG".into(), "0".repeat(1000) + "1G"] {
            assert!(Size::try_from(json!(text)).unwrap_err().to_string().starts_with("expected a size"));
        }
    }
}
