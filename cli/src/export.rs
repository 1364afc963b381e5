//! `export`.

use anyhow::anyhow;
use pillion_consul::{Consul, ConsulArgs};
use pillion_runtime::WrongCall;
use pillion_schemas::kinds::ingress::{ENTRY_KIND, Ingress};
use pillion_schemas::{Fault, Key, Kind, Token, kinds};
use serde::Serialize;
use serde_json::Value;

use crate::output::{self, count, note, words};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Origin {
    /// The ingress-gateway entries that Consul has, with no NATS
    Consul,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Syntax {
    Yaml,
    Json,
}

#[derive(clap::Args)]
pub(crate) struct Export {
    /// What to turn into resources
    #[arg(long, env = "PILLION_FROM", value_name = "SOURCE")]
    from: Origin,
    /// How they are printed
    #[arg(short = 'o', long = "output", env = "PILLION_EXPORT_OUTPUT", value_name = "FORMAT", default_value = "yaml")]
    syntax: Syntax,
    /// With --from consul: the primary datacenter [default: ask the agent]
    #[arg(long, env = "PILLION_DATACENTER", value_name = "NAME")]
    datacenter: Option<Token>,
    #[command(flatten)]
    consul: ConsulArgs,
}

/// In the order in which people write them.
#[derive(Serialize)]
struct Document<'a> {
    kind: &'a Value,
    scope: &'a Value,
    name: &'a Value,
    #[serde(skip_serializing_if = "Value::is_null")]
    labels: &'a Value,
    spec: &'a Value,
}

impl Export {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let resources = match self.from {
            Origin::Consul => self.entries().await?,
        };
        let documents = resources.iter().map(|resource| {
            let [kind, scope, name, labels, spec] =
                ["kind", "scope", "name", "labels", "spec"].map(|field| &resource[field]);
            Document { kind, scope, name, labels, spec }
        });
        match self.syntax {
            Syntax::Json => output::print(serde_json::to_string_pretty(&documents.collect::<Vec<_>>())?),
            Syntax::Yaml => documents.into_iter().try_for_each(|document| {
                output::print(format_args!(
                    "---\n{}",
                    serde_saphyr::to_string(&document)?.strip_suffix('\n').unwrap_or_default()
                ))
            }),
        }
    }

    async fn entries(&self) -> anyhow::Result<Vec<Value>> {
        let consul = Consul::new(&self.consul).map_err(WrongCall)?;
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
        let listing = consul.config_entries(datacenter.as_str(), ENTRY_KIND, 0).await.map_err(explained)?;
        let has_acls = !matches!(consul.token_facts().await, Ok(None));
        let caveat = match (listing.is_filtered, has_acls) {
            (true, _) => "; there are more, which the token may not read",
            (false, true) => "; any that the token may not read are left out",
            (false, false) => "",
        };
        note(format_args!("{} found{caveat}", count(listing.entries.len(), "gateway")));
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
