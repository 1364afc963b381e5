//! Colour, for a terminal whose user has not set `NO_COLOR`.

use std::fmt::Display;
use std::io;
use std::sync::LazyLock;

use anstream::{AutoStream, ColorChoice};
use anstyle::{AnsiColor, Style};
use pillion_schemas::State;

pub(crate) const GOOD: Style = AnsiColor::Green.on_default();
pub(crate) const UNSETTLED: Style = AnsiColor::Yellow.on_default();
pub(crate) const BAD: Style = AnsiColor::Red.on_default();

pub(crate) fn of(state: State) -> Style {
    match state {
        State::Ready => GOOD,
        State::Stalled | State::Rejected => BAD,
        State::Deleted => Style::new(),
        _ => UNSETTLED,
    }
}

static RESULTS: LazyLock<ColorChoice> = LazyLock::new(|| AutoStream::choice(&io::stdout()));
static NOTES: LazyLock<ColorChoice> = LazyLock::new(|| AutoStream::choice(&io::stderr()));

/// For standard output.
pub(crate) fn result(style: Style, text: impl Display) -> String {
    paint(*RESULTS, style, text)
}

/// For standard error.
pub(crate) fn note(style: Style, text: impl Display) -> String {
    paint(*NOTES, style, text)
}

fn paint(choice: ColorChoice, style: Style, text: impl Display) -> String {
    if choice == ColorChoice::Never { text.to_string() } else { format!("{style}{text}{style:#}") }
}

/// The control sequences that `result` may write.
pub(crate) fn in_results() -> Vec<String> {
    sequences(*RESULTS)
}

/// The control sequences that `note` may write.
pub(crate) fn in_notes() -> Vec<String> {
    sequences(*NOTES)
}

fn sequences(choice: ColorChoice) -> Vec<String> {
    if choice == ColorChoice::Never {
        return Vec::new();
    }
    let styles = [GOOD, UNSETTLED, BAD, Style::new().bold()];
    styles.iter().map(ToString::to_string).chain([format!("{GOOD:#}")]).collect()
}
