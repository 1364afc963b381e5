//! Saying what was published, or what would be.

use pillion_client::Message;
use pillion_client::operations::destruction::DataFate;
use pillion_client::text::words;
use pillion_schemas::{Change, Key};
use serde_json::{Value, json};

use super::{Format, note, print, print_json};

fn action(message: &Message) -> &'static str {
    match message.desired.change {
        Change::Apply(_) if message.is_unchanged() => "unchanged",
        Change::Apply(_) => "applied",
        _ if message.is_withdrawal() => "withdrawn",
        Change::Delete => "marked for deletion",
        Change::Orphan => "marked for orphaning",
    }
}

/// Returns the words to add to a line about the message, if it decides on a volume's data.
pub(crate) fn data_fate(message: &Message) -> String {
    message.data.as_ref().map_or(String::new(), |fate| format!("; {fate}"))
}

/// Adds `data` to the object for a message that decides on a volume's data.
pub(crate) fn with_data_fate(mut object: Value, fate: Option<&DataFate>) -> Value {
    if let Some(fate) = fate {
        object["data"] = if *fate == DataFate::Destroyed { "destroyed" } else { "left" }.into();
    }
    object
}

pub(crate) fn print_published(messages: &[Message], generations: &[u64], format: Format) -> anyhow::Result<()> {
    let published = messages.iter().zip(generations);
    let object = |(message, generation): (&Message, _)| {
        let Key { kind, scope, name } = &message.key;
        let object = json!({"kind": kind, "scope": scope, "name": name, "generation": generation, "sent": !message.is_unchanged()});
        with_data_fate(object, message.data.as_ref())
    };
    let line = |(message, generation): (&Message, _)| {
        format!("{} {} (generation {generation}){}", words(&message.key), action(message), data_fate(message))
    };
    match format {
        Format::Json => print_json(&Value::from_iter(published.map(object))),
        Format::Text if messages.is_empty() => Ok(()),
        Format::Text => print(Vec::from_iter(published.map(line)).join("\n")),
    }
}

pub(crate) fn print_dry_run(messages: &[Message], format: Format) -> anyhow::Result<()> {
    note("this is a dry run, so nothing is changed");
    let mut changed = messages.iter().filter(|message| !message.is_unchanged());
    let object = |message: &Message| {
        let Key { kind, scope, name } = &message.key;
        let object = json!({"kind": kind, "scope": scope, "name": name, "sent": false, "would_be": action(message)});
        with_data_fate(object, message.data.as_ref())
    };
    match format {
        Format::Json => print_json(&Value::from_iter(changed.map(object))),
        Format::Text => changed
            .try_for_each(|one| print(format_args!("{} would be {}{}", words(&one.key), action(one), data_fate(one)))),
    }
}
