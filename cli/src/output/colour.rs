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

pub(crate) static STDOUT: LazyLock<Painter> = LazyLock::new(|| Painter(AutoStream::choice(&io::stdout())));
pub(crate) static STDERR: LazyLock<Painter> = LazyLock::new(|| Painter(AutoStream::choice(&io::stderr())));

pub(crate) struct Painter(ColorChoice);

impl Painter {
    pub(crate) fn paint(&self, style: Style, text: impl Display) -> String {
        if self.0 == ColorChoice::Never { text.to_string() } else { format!("{style}{text}{style:#}") }
    }

    /// Returns the control sequences that `paint` may write, which must not be escaped.
    pub(super) fn sequences(&self) -> Vec<String> {
        if self.0 == ColorChoice::Never {
            return Vec::new();
        }
        let styles = [GOOD, UNSETTLED, BAD, Style::new().bold()];
        styles.iter().map(ToString::to_string).chain([format!("{GOOD:#}")]).collect()
    }
}
