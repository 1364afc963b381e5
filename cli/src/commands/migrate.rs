//! `pillion migrate`.

use anyhow::{Context, bail};
use pillion_bus::{Error, NatsArgs};
use pillion_client::text::count;
use pillion_ingress::migrate::{self, Migration};
use pillion_schemas::kinds::ingress::Ingress;
use pillion_schemas::text::{one_line, quote};
use pillion_schemas::{Key, Kind, Segment};

use crate::args::{ConsulSource, Origin, explained};
use crate::output::resources::Syntax;
use crate::output::{Findings, note, print};

#[derive(clap::Subcommand)]
pub(crate) enum Migrate {
    /// Print the API gateway and routes that do what an ingress does; exit 1 if something has no equivalent
    Ingress(MigrateIngress),
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pillion migrate ingress edge > edge-api.yaml
  pillion migrate ingress edge --from consul -o json")]
pub(crate) struct MigrateIngress {
    /// The name of an `ingress`, or of an ingress-gateway entry
    name: String,
    /// Who reads the entries: the writer, asked through NATS, or this command
    #[arg(long, env = "PILLION_FROM", value_name = "SOURCE", default_value = "nats")]
    from: Origin,
    /// How the resources are printed
    #[arg(short = 'o', long = "output", env = "PILLION_EXPORT_OUTPUT", value_name = "FORMAT", default_value = "yaml")]
    syntax: Syntax,
    #[command(flatten)]
    consul: ConsulSource,
}

impl MigrateIngress {
    pub(crate) async fn run(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let planned = match self.from {
            Origin::Nats => self.ask_the_writer(nats).await?,
            Origin::Consul => {
                let (consul, datacenter) = self.consul.connect().await?;
                migrate::plan(&consul, &datacenter, &self.name).await.map_err(explained)?
            }
        };
        let Migration { resources, gaps } = planned.with_context(|| {
            format!("Consul has no ingress gateway {} that the token may read; apply it first", quote(&self.name))
        })?;
        for gap in &gaps {
            note(format_args!("not migrated: {gap}"));
            // Whoever reads only the file sees it too.
            if matches!(self.syntax, Syntax::Yaml) {
                print(format_args!("# Not migrated: {}", one_line(gap, 500)))?;
            }
        }
        self.syntax.print(&resources)?;
        note(format_args!(
            "{} printed, and {} not migrated",
            count(resources.len(), "resource"),
            count(gaps.len(), "thing")
        ));
        if gaps.is_empty() { Ok(()) } else { Err(Findings.into()) }
    }

    async fn ask_the_writer(&self, nats: &NatsArgs) -> anyhow::Result<Option<Migration>> {
        let client = super::connect(nats).await?;
        let scope = match &self.consul.datacenter {
            Some(given) => given.clone(),
            None => {
                let fleet = client.list([format!("{}.>", Ingress::NAME)]).await?;
                let live = fleet.in_order().into_iter().filter(|(_, stored)| !stored.is_gone());
                self.scope_among(live.map(|(key, _)| key))?
            }
        };
        match migrate::ask(&client.bus, scope.as_str(), &self.name).await {
            Err(Error::NoResponders) => bail!("no writer serves `{scope}`; start one, or use --from consul"),
            answer => answer?.map_err(explained),
        }
    }

    fn scope_among(&self, keys: impl Iterator<Item = Key>) -> anyhow::Result<Segment> {
        let scopes = Vec::from_iter(keys.filter(|key| key.name.as_str() == self.name).map(|key| key.scope));
        match &scopes[..] {
            [only] => Ok(only.clone()),
            [] => bail!("there is no ingress {}; for an entry of that name, give --datacenter", quote(&self.name)),
            _ => bail!("several datacenters have an ingress {}; give --datacenter", quote(&self.name)),
        }
    }
}
