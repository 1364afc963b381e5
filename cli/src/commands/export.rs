//! `pillion export`.

use anyhow::{anyhow, ensure};
use pillion_bus::NatsArgs;
use pillion_client::Selection;
use pillion_client::operations::export::export;
use pillion_client::text::{count, words};
use pillion_consul::{Consul, ConsulArgs, TenancyArgs};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::ingress::{ENTRY_KIND, Ingress};
use pillion_schemas::{Fault, Key, Kind, Segment, kinds};
use pillion_sys::UsageError;
use serde::Serialize;
use serde_json::Value;

use crate::output::{self, escape, note};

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

/// A document has a resource's fields in the order in which people write them.
struct Document<'a>(&'a Value);

impl Serialize for Document<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let fields = ["kind", "scope", "name", "labels", "spec", "deleted", "orphan"].map(|name| (name, &self.0[name]));
        serializer.collect_map(fields.into_iter().filter(|(_, value)| !value.is_null()))
    }
}

impl Export {
    pub(crate) async fn run(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let (resources, missing) = match self.from {
            Origin::Nats => {
                let (resources, missing) = export(&super::connect(nats).await?, &self.selection).await?;
                note(format_args!("{} exported", count(resources.len(), "resource")));
                (resources, missing)
            }
            Origin::Consul if self.selection.kind.is_some() || !self.selection.labels.is_empty() => {
                return Err(UsageError("--from consul takes no KIND and no selector".into()).into());
            }
            Origin::Consul => (self.entries().await?, 0),
        };
        self.print(&resources)?;
        ensure!(missing == 0, "the export lacks {}", count(missing, "resource"));
        Ok(())
    }

    fn print(&self, resources: &[Value]) -> anyhow::Result<()> {
        let documents = resources.iter().map(Document);
        match self.syntax {
            Syntax::Json => output::print_json(&Vec::from_iter(documents)),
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
        let agent_failed = |fault| anyhow!("{:#}\nor give --datacenter", explained(fault));
        let datacenter = match &self.datacenter {
            Some(given) => given.clone(),
            None => consul.agent().await.map_err(agent_failed)?.primary_datacenter.parse()?,
        };
        let listing = consul.config_entries(datacenter.as_str(), ENTRY_KIND).await.map_err(explained)?;
        let has_acls = !matches!(consul.token_info().await, Ok(None));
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
