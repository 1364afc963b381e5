//! Results go to standard output, and everything else to standard error.

use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::time::{Duration, SystemTime};

use anstyle::Style;
use pillion_schemas::kinds::volume::Holder;
use pillion_schemas::text::one_line;
use pillion_schemas::{State, Status, Timestamp};
use serde_json::Value;

use crate::{colour, escape};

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

/// Whoever was reading has had enough, as `head` does. It is no failure.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub(crate) struct PipeClosed;

/// What was printed says it all, and the exit code is 1.
#[derive(Debug, thiserror::Error)]
#[error("there are findings")]
pub(crate) struct Findings;

pub(crate) fn print(text: impl Display) -> anyhow::Result<()> {
    let line = format!("{text}\n");
    match std::io::stdout().lock().write_all(escape::for_json(&line, &colour::in_results()).as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(PipeClosed.into()),
        written => Ok(written?),
    }
}

pub(crate) fn note(text: impl Display) {
    let _ = writeln!(std::io::stderr(), "{}", escape::for_json(&text.to_string(), &colour::in_notes()));
}

/// `1 resource`, `2 resources`.
pub(crate) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A resource's address, as the command line takes it.
pub(crate) fn words(key: impl Display) -> String {
    one_line(&key.to_string().replacen('.', " ", 2), 300)
}

pub(crate) fn table<const N: usize>(rows: &[[String; N]]) -> String {
    painted_table(rows, |_, _| Style::new())
}

/// `style` takes a row's number and a column's.
fn painted_table<const N: usize>(rows: &[[String; N]], style: impl Fn(usize, usize) -> Style) -> String {
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |(number, row): (usize, &[String; N])| {
        // Not `{:width$}`, which panics on a width over 65,535.
        let padding = |column: usize| " ".repeat(widths[column] - row[column].chars().count());
        let cell = |column| colour::result(style(number, column), &row[column]) + &padding(column);
        let cells: [String; N] = std::array::from_fn(cell);
        cells.join("  ").trim_end().to_owned()
    };
    rows.iter().enumerate().map(line).collect::<Vec<_>>().join("\n")
}

pub(crate) fn statuses(statuses: &[&Status], format: Format) -> anyhow::Result<()> {
    if format == Format::Json {
        return print(serde_json::to_string_pretty(statuses)?);
    }
    let now = Timestamp::from(SystemTime::now());
    rows(statuses.iter().map(|status| Row::of(status, now)).collect())
}

/// What the table shows of a status.
struct Row {
    cells: [String; 6],
    state: State,
    notes: Vec<String>,
}

impl Row {
    fn of(status: &Status, now: Timestamp) -> Self {
        let [kind, scope, name] = [&status.kind, &status.scope, &status.name].map(|text| one_line(text, 128));
        let warnings =
            status.warnings.iter().map(|warning| format!("warning: {}: {}", warning.reason, warning.message));
        let rules = status.hint.iter().flat_map(|hint| pillion_schemas::rules_beyond(hint, status.policy.as_deref()));
        let hints = status.hint.iter().map(|hint| format!("hint: {hint}"));
        let advice = hints.chain(rules.map(|rule| format!("policy: {rule}"))).chain(warnings);
        Self {
            cells: [kind, scope, name, status.state.to_string(), age(now.after(status.since)), detail(status)],
            state: status.state,
            notes: advice.map(|advice| format!("{}: {}", words(status.key()), one_line(&advice, 400))).collect(),
        }
    }
}

fn rows(mut rows: Vec<Row>) -> anyhow::Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    let mut cells = vec![["KIND", "SCOPE", "NAME", "STATE", "SINCE", "DETAIL"].map(String::from)];
    cells.extend(rows.iter_mut().map(|row| std::mem::take(&mut row.cells)));
    print(painted_table(&cells, |row, column| match (row, cells[0][column].as_str()) {
        (1.., "STATE") => colour::of(rows[row - 1].state),
        _ => Style::new(),
    }))?;
    rows.iter().flat_map(|row| &row.notes).for_each(note);
    Ok(())
}

/// One status on one line.
pub(crate) fn line(status: &Status) -> String {
    format!("{}: {} {}", words(status.key()), status.state, detail(status)).trim_end().into()
}

/// Those of a volume.
pub(crate) fn holders(status: &Status) -> Vec<Holder> {
    status.result.get("holders").and_then(|all| serde_json::from_value(all.clone()).ok()).unwrap_or_default()
}

fn holding(Holder { node, claim, step, waiting }: &Holder) -> String {
    let waiting = waiting.as_ref().map_or(String::new(), |fault| format!(", waiting: {fault}"));
    one_line(&format!("{claim} on {node}: {}{waiting}", format!("{step:?}").to_lowercase()), 400)
}

fn detail(status: &Status) -> String {
    const HEADLINES: [&str; 6] = ["platform", "image", "path", "step", "claims", "modify_index"];
    let text = match (&status.reason, &status.message) {
        (Some(reason), Some(message)) => format!("{reason}: {message}"),
        _ if status.state != State::Ready => String::new(),
        _ if status.result.get("status").is_some_and(|word| word == "draining") => "draining".into(),
        _ if status.result.contains_key("tasks") => {
            let tasks = status.result["tasks"].as_object().into_iter().flatten();
            format!("tasks: {}", Vec::from_iter(tasks.map(|(name, _)| name.as_str())).join(", "))
        }
        _ if !holders(status).is_empty() => return holders(status).iter().map(holding).collect::<Vec<_>>().join("; "),
        _ => match HEADLINES.iter().find_map(|field| status.result.get_key_value(*field)) {
            Some((_, Value::String(text))) => text.clone(),
            Some((field, Value::Array(items))) if items.is_empty() => format!("no {field}"),
            Some((field, Value::Array(items))) => {
                format!("{field}: {}", items.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(", "))
            }
            Some((field, value)) => format!("{field}: {value}"),
            None => String::new(),
        },
    };
    one_line(&text, 400)
}

fn age(age: Duration) -> String {
    match age.as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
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
