//! `export`.

use anyhow::{anyhow, bail, ensure};
use pillion_bus::{Bus, NatsArgs};
use pillion_consul::{Consul, ConsulArgs, TenancyArgs};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::ingress::{ENTRY_KIND, Ingress};
use pillion_schemas::kinds::workload::PART_OF;
use pillion_schemas::{Fault, Key, Kind, Segment, State, decode, kinds};
use pillion_sys::UsageError;
use serde::Serialize;
use serde_json::Value;

use crate::escape;
use crate::fleet::Fleet;
use crate::output::{self, count, note, words};
use crate::selection::Selection;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Origin {
    /// The desired state that NATS holds
    Nats,
    /// The ingress-gateway entries that Consul has, with no NATS
    Consul,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Syntax {
    Yaml,
    Json,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pillion export > fleet.yaml
  pillion export --from consul > gateways.yaml")]
pub(crate) struct Export {
    #[command(flatten)]
    selection: Selection,
    /// What to turn into resources
    #[arg(long, env = "PILLION_FROM", value_name = "SOURCE", default_value = "nats")]
    from: Origin,
    /// How they are printed
    #[arg(short = 'o', long = "output", env = "PILLION_EXPORT_OUTPUT", value_name = "FORMAT", default_value = "yaml")]
    syntax: Syntax,
    /// With --from consul: the primary datacenter [default: ask the agent]
    #[arg(long, env = "PILLION_DATACENTER", value_name = "NAME")]
    datacenter: Option<Segment>,
    #[command(flatten)]
    consul: ConsulArgs,
    #[command(flatten)]
    tenancy: TenancyArgs,
}

/// In the order in which people write them.
#[derive(Serialize)]
struct Document<'a> {
    kind: &'a Value,
    scope: &'a Value,
    name: &'a Value,
    #[serde(skip_serializing_if = "Value::is_null")]
    labels: &'a Value,
    #[serde(skip_serializing_if = "Value::is_null")]
    spec: &'a Value,
    #[serde(skip_serializing_if = "Value::is_null")]
    deleted: &'a Value,
    #[serde(skip_serializing_if = "Value::is_null")]
    orphan: &'a Value,
}

impl Export {
    pub(crate) async fn run(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let (resources, missing) = match self.from {
            Origin::Nats => self.messages(&Bus::connect(nats, "pillion").await?).await?,
            Origin::Consul if self.selection.kind.is_some() || !self.selection.labels.is_empty() => {
                return Err(UsageError("--from consul takes no KIND and no selector".into()).into());
            }
            Origin::Consul => (self.entries().await?, 0),
        };
        self.print(&resources)?;
        ensure!(missing == 0, "the export lacks {}", count(missing, "resource"));
        Ok(())
    }

    /// As they were sent, with tombstones that are not finished. Also counts those that cannot be had.
    async fn messages(&self, bus: &Bus) -> anyhow::Result<(Vec<Value>, usize)> {
        let fleet = Fleet::read(bus, &self.selection.filter()).await?;
        if let Some(key) = self.selection.key().filter(|key| fleet.get(key).is_none()) {
            bail!("{} was not found", words(key));
        }
        let (mut resources, mut missing) = (Vec::new(), 0);
        for (key, entry) in fleet.in_order() {
            // A runner publishes its parts again by itself. From a file, one could come back with no workload to end it.
            let labels = entry.labels();
            if entry.is_over() || labels.contains_key(PART_OF) || !self.selection.labels.matches(&labels) {
                continue;
            }
            let why = match (&entry.message, entry.desired()) {
                _ if entry.is_rewound() => "it is Rewound: NATS has lost its newest message".into(),
                (_, Some(Err(invalid))) => format!("its last message is invalid: {invalid}"),
                _ if entry.is_in(State::Rejected) => {
                    "its last message was rejected, and the spec in force is not in NATS".into()
                }
                (Some(message), _) => {
                    let mut resource = decode::tree(&message.id.body)?;
                    for (field, text) in
                        [("kind", key.kind.as_str()), ("scope", key.scope.as_str()), ("name", key.name.as_str())]
                    {
                        resource[field] = text.into();
                    }
                    resources.push(resource);
                    continue;
                }
                _ if entry.is_lost() => "NATS has lost its spec".into(),
                // A node that was never sent a spec.
                _ => continue,
            };
            note(format_args!("{}: left out, since {why}; apply it again", words(&key)));
            missing += 1;
        }
        // An emptied NATS must not pass for a backup.
        ensure!(resources.len() + missing > 0, "there is nothing to export");
        note(format_args!("{} exported", count(resources.len(), "resource")));
        Ok((resources, missing))
    }

    fn print(&self, resources: &[Value]) -> anyhow::Result<()> {
        let documents = resources.iter().map(|resource| {
            let [kind, scope, name, labels, spec, deleted, orphan] =
                ["kind", "scope", "name", "labels", "spec", "deleted", "orphan"].map(|field| &resource[field]);
            Document { kind, scope, name, labels, spec, deleted, orphan }
        });
        match self.syntax {
            Syntax::Json => output::print(serde_json::to_string_pretty(&documents.collect::<Vec<_>>())?),
            Syntax::Yaml => documents.into_iter().try_for_each(|document| {
                let mut yaml = serde_saphyr::to_string(&document)?;
                // Only double quotes take an escape. JSON has them throughout, and is YAML too.
                if escape::is_needed(&yaml) {
                    yaml = escape::for_yaml(&serde_json::to_string_pretty(&document)?).into();
                }
                output::print(format_args!("---\n{}", yaml.strip_suffix('\n').unwrap_or(&yaml)))
            }),
        }
    }

    async fn entries(&self) -> anyhow::Result<Vec<Value>> {
        let consul = Consul::new(&self.consul).map_err(UsageError)?.within(&self.tenancy.tenancy());
        let explained = |fault: Fault| anyhow!("{fault}\nhint: {}", fault.hint());
        let datacenter = match &self.datacenter {
            Some(given) => given.clone(),
            None => consul
                .agent()
                .await
                .map_err(|fault| anyhow!("{:#}\nor give --datacenter", explained(fault)))?
                .primary_datacenter
                .parse()?,
        };
        let listing = consul.config_entries(datacenter.as_str(), ENTRY_KIND).await.map_err(explained)?;
        let has_acls = !matches!(consul.token_facts().await, Ok(None));
        let caveat = match (listing.is_filtered, has_acls) {
            (true, _) => "; there are more, which the token may not read",
            (false, true) => "; any that the token may not read are left out",
            (false, false) => "",
        };
        let place = listing.entries.first().map_or(consul.tenancy().clone(), |entry| Tenancy::of(&entry.fields));
        note(format_args!("{} found{place}{caveat}", count(listing.entries.len(), "gateway")));
        let resources = pillion_ingress::export::resources(&datacenter, listing.entries);
        for resource in &resources {
            let key = Key::new(Ingress::NAME, datacenter.as_str(), resource["name"].as_str().unwrap_or_default())?;
            if let Err(invalid) = (kinds::find(Ingress::NAME)?.validate)(&key, resource) {
                note(format_args!("{}: warning: correct this before applying it: {invalid}", words(&key)));
            }
        }
        Ok(resources)
    }
}
