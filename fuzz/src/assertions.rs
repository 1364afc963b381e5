//! Holds the assertion that most targets share.

use std::fmt::Display;

/// A message may list what the user can choose from, but it never repeats a large input.
const LONGEST_ERROR: usize = 16 << 10;

/// An error must fit on one line, so that no input can forge a line of a log.
pub(crate) fn assert_one_line(error: impl Display) {
    let text = error.to_string();
    assert!(text.len() <= LONGEST_ERROR, "an error of {} bytes: {text:.200}", text.len());
    assert!(!text.is_empty() && !text.contains(char::is_control), "{text:?}");
}
