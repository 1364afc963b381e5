//! `diff`.

use futures::StreamExt;
use pillion_bus::{Bus, Error, NatsArgs};
use pillion_ingress::preview::{self, Difference, Preview};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::ingress::Ingress;
use pillion_schemas::text::one_line;
use pillion_schemas::{Change, Desired, Key, Kind};
use serde_json::{Value, json};

use crate::apply::Declared;
use crate::colour;
use crate::fields;
use crate::files::{Resource, body_of};
use crate::fleet::{Entry, Fleet};
use crate::output::{self, Findings, Format, Output, note, words};

/// The exit code, since 1 says that there are changes.
pub(crate) const NOT_COMPARED: u8 = 3;

/// Keeps a question to the writer well within the size of a message.
const MOST_BESIDE: usize = 2000;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pillion diff -f web.yaml
  pillion diff -f . --prune -l repo=shop")]
pub(crate) struct Diff {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    declared: Declared,
}

struct Finding<'a> {
    key: &'a Key,
    /// What happens to its desired state.
    action: &'static str,
    /// NATS has lost its newest message, so `fields` may not be what changes.
    is_rewound: bool,
    fields: Vec<Difference>,
    consul: Preview,
}

impl<'a> Finding<'a> {
    fn new(resource: &'a Resource, fleet: &Fleet, consul: Preview) -> Self {
        let stored = fleet.get(&resource.key).and_then(Entry::desired).and_then(Result::ok);
        let before = stored.filter(|stored| matches!(stored.change, Change::Apply(_))).as_ref().map(body_of);
        let action = match (&resource.desired.change, &before) {
            _ if resource.is_stored() => "unchanged",
            (Change::Delete, _) => "delete",
            (Change::Orphan, _) => "orphan",
            (Change::Apply(_), None) => "create",
            (Change::Apply(_), Some(_)) => "update",
        };
        let fields = match resource.meaning() {
            Ok(after @ Desired { change: Change::Apply(_), .. }) => {
                fields::differences(&before.unwrap_or_default(), &body_of(&after))
            }
            _ => Vec::new(),
        };
        let is_rewound = fleet.get(&resource.key).is_some_and(Entry::is_rewound);
        Self { key: &resource.key, action, is_rewound, fields, consul }
    }
}

fn field_line(Difference { path, before, after }: &Difference) -> String {
    let path = one_line(path, 300);
    match (before, after) {
        (Value::Null, _) => colour::result(colour::GOOD, format_args!("+ {path}: {after}")),
        (_, Value::Null) => colour::result(colour::BAD, format_args!("- {path}: {before}")),
        _ => colour::result(colour::UNSETTLED, format_args!("~ {path}: {before} -> {after}")),
    }
}

impl Finding<'_> {
    fn text(&self) -> String {
        let mut lines = vec![format!("{}: {}", words(self.key), self.action)];
        if self.is_rewound {
            lines.push("  Rewound: NATS has lost its newest message, so it is sent again whatever is stored".into());
        }
        lines.extend(self.fields.iter().map(|field| format!("  {}", field_line(field))));
        for write in &self.consul.writes {
            lines.push(format!(
                "  in Consul, {} {} {}{}",
                format!("{:?}", write.action).to_lowercase(),
                write.kind,
                json!(write.name),
                Tenancy::new(write.partition.as_deref(), write.namespace.as_deref())
            ));
            lines.extend(write.fields.iter().map(|field| format!("    {}", field_line(field))));
        }
        lines.extend(
            self.consul.obstacle.iter().map(|fault| format!("  it would stall with {fault}\n  hint: {}", fault.hint())),
        );
        lines.join("\n")
    }

    fn json(&self) -> Value {
        let stall = self
            .consul
            .obstacle
            .as_ref()
            .map(|fault| json!({"reason": fault.reason, "message": fault.message(), "hint": fault.hint()}));
        json!({"kind": self.key.kind, "scope": self.key.scope, "name": self.key.name, "action": self.action, "rewound": self.is_rewound, "fields": self.fields, "consul": self.consul.writes, "stall": stall})
    }
}

async fn in_consul(bus: &Bus, resource: &Resource, changed: &[&Key]) -> anyhow::Result<Preview> {
    if resource.key.kind.as_str() != Ingress::NAME {
        return Ok(Preview::default());
    }
    let beside = changed.iter().filter(|key| key.scope == resource.key.scope && **key != &resource.key);
    let beside = beside.take(MOST_BESIDE).map(|key| key.name.to_string()).collect();
    match preview::ask(bus, &resource.key, &resource.body, beside).await {
        Err(error @ (Error::NoResponders | Error::Denied(_))) => {
            let why = if matches!(error, Error::NoResponders) {
                "no writer serves its scope".into()
            } else {
                error.to_string()
            };
            note(format_args!("{}: not compared with Consul: {why}", words(&resource.key)));
            Ok(Preview::default())
        }
        answer => Ok(answer?),
    }
}

impl Diff {
    pub(crate) async fn run(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let mut resources = self.declared.load()?;
        let bus = Bus::connect(nats, "pillion").await?;
        let (fleet, refusal) = self.declared.compare(&bus, &mut resources).await?;
        if let Some(refusal) = refusal {
            note(format_args!("warning: `apply` would send nothing, since {refusal}"));
        }
        let changed = resources.iter().filter(|resource| !resource.is_stored()).map(|resource| &resource.key);
        let changed: Vec<_> = changed.filter(|key| key.kind.as_str() == Ingress::NAME).collect();
        let mut previews =
            futures::stream::iter(&resources).map(|resource| in_consul(&bus, resource, &changed)).buffered(8);
        let mut findings = Vec::new();
        for resource in &resources {
            let consul = previews.next().await.transpose()?.unwrap_or_default();
            if !resource.is_stored() || !consul.writes.is_empty() || consul.obstacle.is_some() {
                findings.push(Finding::new(resource, &fleet, consul));
            }
        }
        let printed = match self.output.format {
            Format::Json => output::print(format_args!("{:#}", findings.iter().map(Finding::json).collect::<Value>())),
            Format::Text => findings.iter().try_for_each(|finding| output::print(finding.text())),
        };
        if findings.is_empty() { printed } else { Err(Findings.into()) }
    }
}
