//! Saying what was published, or what would be.

use pillion_client::Message;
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

pub(crate) fn print_published(messages: &[Message], generations: &[u64], format: Format) -> anyhow::Result<()> {
    let published = messages.iter().zip(generations);
    let object = |(message, generation): (&Message, _)| {
        let Key { kind, scope, name } = &message.key;
        json!({"kind": kind, "scope": scope, "name": name, "generation": generation, "sent": !message.is_unchanged()})
    };
    let line = |(message, generation): (&Message, _)| {
        format!("{} {} (generation {generation})", words(&message.key), action(message))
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
        json!({"kind": kind, "scope": scope, "name": name, "sent": false, "would_be": action(message)})
    };
    match format {
        Format::Json => print_json(&Value::from_iter(changed.map(object))),
        Format::Text => changed.try_for_each(|one| print(format_args!("{} would be {}", words(&one.key), action(one)))),
    }
}
