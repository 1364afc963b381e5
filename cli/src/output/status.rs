//! Statuses, as a table or as lines.

use std::time::SystemTime;

use anstyle::Style;
use pillion_client::holders;
use pillion_client::text::{age, words};
use pillion_schemas::kinds::volume::Holder;
use pillion_schemas::text::one_line;
use pillion_schemas::{State, Status, Timestamp, rules_beyond};
use serde_json::Value;

use super::{Format, colour, note, painted_table, print, print_json};

pub(crate) fn print_all<'a>(statuses: impl IntoIterator<Item = &'a Status>, format: Format) -> anyhow::Result<()> {
    let statuses = Vec::from_iter(statuses);
    if format == Format::Json {
        return print_json(&statuses);
    }
    if statuses.is_empty() {
        return Ok(());
    }
    let now = Timestamp::from(SystemTime::now());
    let mut rows = vec![["KIND", "SCOPE", "NAME", "STATE", "SINCE", "DETAIL"].map(String::from)];
    for status in &statuses {
        let [kind, scope, name] = [&status.kind, &status.scope, &status.name].map(|text| one_line(text, 128));
        rows.push([kind, scope, name, status.state.to_string(), age(now.after(status.since)), detail(status)]);
    }
    print(painted_table(&rows, |row, column| match (row, rows[0][column].as_str()) {
        (1.., "STATE") => colour::of(statuses[row - 1].state),
        _ => Style::new(),
    }))?;
    statuses.into_iter().for_each(note_advice);
    Ok(())
}

fn note_advice(status: &Status) {
    let advise = |advice: String| note(format_args!("{}: {}", words(status.key()), one_line(&advice, 400)));
    if let Some(hint) = &status.hint {
        advise(format!("hint: {hint}"));
        rules_beyond(hint, status.policy.as_deref()).for_each(|rule| advise(format!("policy: {rule}")));
    }
    for warning in &status.warnings {
        advise(format!("warning: {}: {}", warning.reason, warning.message));
    }
}

pub(crate) fn line(status: &Status) -> String {
    format!("{}: {} {}", words(status.key()), status.state, detail(status)).trim_end().into()
}

fn describe_holder(Holder { node, claim, step, waiting }: &Holder) -> String {
    let waiting = waiting.as_ref().map_or(String::new(), |fault| format!(", waiting: {fault}"));
    one_line(&format!("{claim} on {node}: {}{waiting}", format!("{step:?}").to_lowercase()), 400)
}

fn detail(status: &Status) -> String {
    const HEADLINES: [&str; 6] = ["platform", "image", "path", "step", "claims", "modify_index"];
    let holders = holders(status);
    let text = match status.fault() {
        Some(fault) => fault,
        _ if status.state != State::Ready => String::new(),
        _ if status.result.get("status").is_some_and(|word| word == "draining") => "draining".into(),
        _ if status.result.get("connected").is_some_and(|connected| connected == false) => {
            let path = status.result.get("path").and_then(Value::as_str).unwrap_or_default();
            format!("{path} (no Envoy is connected)")
        }
        _ if status.result.contains_key("updated") => {
            let count = |field| status.result.get(field).unwrap_or_default();
            format!("nodes ready: {} of {}", count("ready"), count("nodes"))
        }
        _ if status.result.contains_key("tasks") => {
            let tasks = status.result["tasks"].as_object().into_iter().flatten();
            format!("tasks: {}", Vec::from_iter(tasks.map(|(name, _)| name.as_str())).join(", "))
        }
        _ if !holders.is_empty() => return Vec::from_iter(holders.iter().map(describe_holder)).join("; "),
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
