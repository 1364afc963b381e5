//! Holds the assertion that most targets share.

use std::fmt::Display;

/// An error must fit on one line, so that no input can forge a line of a log.
pub(crate) fn assert_one_line(error: impl Display) {
    let text = error.to_string();
    assert!(!text.is_empty() && !text.contains(char::is_control), "{text:?}");
}
