//! How resources are named and counted in messages for people.

use std::fmt::Display;
use std::time::Duration;

use pillion_schemas::text::one_line;

/// Puts a number before a noun, as in `1 resource` and `2 resources`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Writes a resource's key as the command line takes it: `KIND SCOPE NAME`.
pub fn words(key: impl Display) -> String {
    one_line(&key.to_string().replacen('.', " ", 2), 300)
}

/// Rounds a time to one unit, as in `5m`.
pub fn age(age: Duration) -> String {
    match age.as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}
