//! `pillion history`.

use pillion_bus::NatsArgs;
use pillion_client::text::words;
use pillion_schemas::HistoryEntry;
use pillion_schemas::text::one_line;
use serde_json::{Value, json};

use crate::args::Resource;
use crate::output::{Format, Output, print, print_json, table};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pillion history proxy pi4 web
  pillion history rollout shop web -o json")]
pub(crate) struct History {
    #[command(flatten)]
    resource: Resource,
    #[command(flatten)]
    output: Output,
}

impl History {
    pub(crate) async fn run(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let key = self.resource.key();
        let entries = super::connect(nats).await?.history(&key.to_string()).await?.entries;
        anyhow::ensure!(!entries.is_empty(), "{} was not found", words(key));
        if self.output.format == Format::Json {
            return print_json(&Value::from_iter(entries.iter().map(object)));
        }
        let heading = ["GENERATION", "TIME", "AUTHOR", "OUTCOME", "SPEC"].map(String::from);
        print(table(&Vec::from_iter([heading].into_iter().chain(entries.iter().map(row)))))
    }
}

fn object(entry: &HistoryEntry) -> Value {
    let HistoryEntry { stamp, author, outcome, message, spec, labels } = entry;
    json!({
        "generation": stamp.generation, "time": stamp.time(), "author": author, "outcome": outcome,
        "message": message, "spec": spec, "labels": labels,
    })
}

fn row(entry: &HistoryEntry) -> [String; 5] {
    let or_dash = |text: Option<String>| text.map_or("-".into(), |text| one_line(&text, 200));
    [
        entry.stamp.generation.to_string(),
        or_dash(entry.stamp.time().map(String::from)),
        or_dash(entry.author.clone()),
        entry.outcome.to_string(),
        or_dash(entry.spec.as_ref().map(Value::to_string).or(entry.message.clone())),
    ]
}
