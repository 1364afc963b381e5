//! How resources are named and counted in messages for people.

use std::fmt::Display;

use pillion_schemas::text::one_line;

/// Puts a number before a noun, as in `1 resource` and `2 resources`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Writes a resource's key as the command line takes it: `KIND SCOPE NAME`.
pub fn words(key: impl Display) -> String {
    one_line(&key.to_string().replacen('.', " ", 2), 300)
}
