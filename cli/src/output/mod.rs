//! Printing. Results go to standard output and everything else to standard error, both safe for a terminal.

pub(crate) mod audit;
pub(crate) mod colour;
pub(crate) mod escape;
pub(crate) mod fields;
pub(crate) mod messages;
pub(crate) mod overview;
pub(crate) mod resources;
pub(crate) mod status;

use std::fmt::Display;
use std::io::{ErrorKind, Write};

use anstyle::Style;
use pillion_schemas::Fault;
use serde_json::{Value, json};

use colour::{STDERR, STDOUT};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Format {
    Text,
    Json,
}

#[derive(clap::Args)]
pub(crate) struct Output {
    /// How results are printed
    #[arg(short = 'o', long = "output", env = "PILLION_OUTPUT", value_name = "FORMAT", default_value = "text")]
    pub(crate) format: Format,
}

/// The reader has had enough, as happens with `head`. That is no failure.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub(crate) struct PipeClosed;

/// What was printed says it all, and the exit code is 1.
#[derive(Debug, thiserror::Error)]
#[error("there are findings")]
pub(crate) struct Findings;

pub(crate) fn print(text: impl Display) -> anyhow::Result<()> {
    let line = format!("{text}\n");
    match std::io::stdout().lock().write_all(escape::for_json(&line, &STDOUT.sequences()).as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(PipeClosed.into()),
        written => Ok(written?),
    }
}

pub(crate) fn note(text: impl Display) {
    let _ = writeln!(std::io::stderr(), "{}", escape::for_json(&text.to_string(), &STDERR.sequences()));
}

pub(crate) fn print_json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    print(serde_json::to_string_pretty(value)?)
}

pub(crate) fn fault_json(fault: &Fault) -> Value {
    json!({"reason": fault.reason, "message": fault.message(), "hint": fault.hint()})
}

pub(crate) fn table<const N: usize>(rows: &[[String; N]]) -> String {
    painted_table(rows, |_, _| Style::new())
}

/// `style` takes a row's number and a column's.
fn painted_table<const N: usize>(rows: &[[String; N]], style: impl Fn(usize, usize) -> Style) -> String {
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |(number, row): (usize, &[String; N])| {
        // The padding is made here because `{:width$}` panics on a width over 65,535.
        let padding = |column: usize| " ".repeat(widths[column] - row[column].chars().count());
        let cell = |column| STDOUT.paint(style(number, column), &row[column]) + &padding(column);
        let cells: [String; N] = std::array::from_fn(cell);
        cells.join("  ").trim_end().to_owned()
    };
    rows.iter().enumerate().map(line).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_may_be_of_any_width() {
        let rows = [["é".repeat(70_000), "a".into()], ["b".into(), "c".into()]];
        assert!(table(&rows).ends_with(&format!("é  a\nb{}c", " ".repeat(70_001))));
    }
}
