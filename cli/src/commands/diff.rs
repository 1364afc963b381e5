//! `pillion diff`.

use std::collections::HashMap;

use futures::StreamExt;
use pillion_bus::{Bus, Error, NatsArgs};
use pillion_client::operations::apply::{ApplyOptions, Comparison};
use pillion_client::operations::destruction::DataFate;
use pillion_client::text::words;
use pillion_client::{Fleet, Message, StoredResource, body_of};
use pillion_consul_config::Difference;
use pillion_ingress::preview::{Batch, Preview, Sent, is_served_by_the_writer};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::text::one_line;
use pillion_schemas::{Change, Key, Segment};
use serde_json::{Value, json};

use crate::args::Files;
use crate::output::colour::{self, STDOUT};
use crate::output::messages::with_data_fate;
use crate::output::{Findings, Format, Output, fault_json, fields, note, print, print_json};

/// A failure exits with this code, since 1 says that there are changes.
pub(crate) const NOT_COMPARED: u8 = 3;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pillion diff -f web.yaml
  pillion diff -f . --prune -l repo=shop")]
pub(crate) struct Diff {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    options: ApplyOptions,
    #[command(flatten)]
    files: Files,
}

struct ResourceDiff<'a> {
    key: &'a Key,
    action: &'static str,
    data: Option<&'a DataFate>,
    /// NATS has lost the resource's newest message, so `fields` may not be what changes.
    is_rewound: bool,
    fields: Vec<Difference>,
    consul: Preview,
}

impl<'a> ResourceDiff<'a> {
    fn new(message: &'a Message, fleet: &Fleet, consul: Preview) -> Self {
        let stored = fleet.get(&message.key).and_then(StoredResource::desired).and_then(Result::ok);
        let before = stored.filter(|stored| matches!(stored.change, Change::Apply(_))).as_ref().map(body_of);
        let action = match (&message.desired.change, &before) {
            _ if message.is_unchanged() => "unchanged",
            (Change::Delete, _) => "delete",
            (Change::Orphan, _) => "orphan",
            (Change::Apply(_), None) => "create",
            (Change::Apply(_), Some(_)) => "update",
        };
        let fields = match message.is_tombstone() {
            true => Vec::new(),
            false => fields::differences(&before.unwrap_or_default(), &body_of(&message.desired)),
        };
        let is_rewound = fleet.get(&message.key).is_some_and(StoredResource::is_rewound);
        Self { key: &message.key, action, data: message.data.as_ref(), is_rewound, fields, consul }
    }

    fn text(&self) -> String {
        let mut lines = vec![format!("{}: {}", words(self.key), self.action)];
        lines.extend(self.data.map(|fate| format!("  {fate}")));
        if self.is_rewound {
            lines.push("  Rewound: NATS has lost its newest message, so it is sent again whatever is stored".into());
        }
        lines.extend(self.fields.iter().map(|field| format!("  {}", field_line(field))));
        for write in &self.consul.writes {
            let action = format!("{:?}", write.action).to_lowercase();
            let tenancy = Tenancy::new(write.partition.as_deref(), write.namespace.as_deref());
            lines.push(format!("  in Consul, {action} {} {}{tenancy}", write.kind, json!(write.name)));
            lines.extend(write.fields.iter().map(|field| format!("    {}", field_line(field))));
        }
        lines.extend(
            self.consul.obstacle.iter().map(|fault| format!("  it would stall with {fault}\n  hint: {}", fault.hint())),
        );
        lines.join("\n")
    }

    fn json(&self) -> Value {
        let stall = self.consul.obstacle.as_ref().map(fault_json);
        let object = json!({"kind": self.key.kind, "scope": self.key.scope, "name": self.key.name, "action": self.action, "rewound": self.is_rewound, "fields": self.fields, "consul": self.consul.writes, "stall": stall});
        with_data_fate(object, self.data)
    }
}

fn field_line(Difference { path, before, after }: &Difference) -> String {
    let path = one_line(path, 300);
    match (before, after) {
        (Value::Null, _) => STDOUT.paint(colour::GOOD, format_args!("+ {path}: {after}")),
        (_, Value::Null) => STDOUT.paint(colour::BAD, format_args!("- {path}: {before}")),
        _ => STDOUT.paint(colour::UNSETTLED, format_args!("~ {path}: {before} -> {after}")),
    }
}

fn sent(key: &Key, body: &str) -> Sent {
    Sent { key: key.to_string(), body: body.into() }
}

fn stored(key: &Key, fleet: &Fleet) -> Option<Sent> {
    Some(sent(key, &body_of(&fleet.get(key)?.desired()?.ok()?).to_string()))
}

/// Groups the messages for entries by their scopes.
fn batches<'a>(messages: &'a [Message], fleet: &Fleet) -> HashMap<&'a Segment, Batch> {
    let mut batches = HashMap::<_, Batch>::new();
    for message @ Message { key, body, .. } in messages.iter().filter(|one| is_served_by_the_writer(&one.key)) {
        let batch = batches.entry(&key.scope).or_default();
        batch.add(sent(key, body), stored(key, fleet).as_ref(), !message.is_unchanged());
    }
    batches
}

async fn in_consul(bus: &Bus, message: &Message, fleet: &Fleet, batch: Option<&Batch>) -> anyhow::Result<Preview> {
    let key = &message.key;
    let Some(batch) = batch.filter(|_| is_served_by_the_writer(key)) else { return Ok(Preview::default()) };
    let why = match batch.ask(bus, key.scope.as_str(), sent(key, &message.body), stored(key, fleet).as_ref()).await {
        Err(Error::NoResponders) => "no writer serves its scope".into(),
        Err(denied @ Error::Denied(_)) => denied.to_string(),
        answer => return Ok(answer?),
    };
    note(format_args!("{}: not compared with Consul: {why}", words(&message.key)));
    Ok(Preview::default())
}

impl Diff {
    pub(crate) async fn run(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let mut messages = self.files.load(&self.options)?;
        let client = super::connect(nats).await?;
        let Comparison { fleet, refusal } = self.options.compare(&client, &mut messages).await?;
        if let Some(refusal) = refusal {
            note(format_args!("warning: `apply` would send nothing, since {refusal}"));
        }
        let batches = batches(&messages, &fleet);
        let previews = messages.iter().map(|one| in_consul(&client.bus, one, &fleet, batches.get(&one.key.scope)));
        let mut previews = futures::stream::iter(previews).buffered(8);
        let mut diffs = Vec::new();
        for message in &messages {
            let consul = previews.next().await.transpose()?.unwrap_or_default();
            if !message.is_unchanged() || !consul.writes.is_empty() || consul.obstacle.is_some() {
                diffs.push(ResourceDiff::new(message, &fleet, consul));
            }
        }
        let printed = match self.output.format {
            Format::Json => print_json(&Value::from_iter(diffs.iter().map(ResourceDiff::json))),
            Format::Text => diffs.iter().try_for_each(|diff| print(diff.text())),
        };
        if diffs.is_empty() { printed } else { Err(Findings.into()) }
    }
}
