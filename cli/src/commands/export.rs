//! `pillion export`.

use anyhow::ensure;
use pillion_bus::NatsArgs;
use pillion_client::Selection;
use pillion_client::operations::export::export;
use pillion_client::text::{count, words};
use pillion_ingress::export::{find_all, resources};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::entry::Entry;
use pillion_schemas::kinds::ingress::Ingress;
use pillion_schemas::{Key, Kind, kinds};
use pillion_sys::UsageError;
use serde_json::Value;

use crate::args::{ConsulSource, Origin, explained};
use crate::output::note;
use crate::output::resources::Syntax;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pillion export > fleet.yaml
  pillion export --from consul > entries.yaml")]
pub(crate) struct Export {
    #[command(flatten)]
    selection: Selection,
    /// What to turn into resources
    #[arg(long, env = "PILLION_FROM", value_name = "SOURCE", default_value = "nats")]
    from: Origin,
    /// How they are printed
    #[arg(short = 'o', long = "output", env = "PILLION_EXPORT_OUTPUT", value_name = "FORMAT", default_value = "yaml")]
    syntax: Syntax,
    #[command(flatten)]
    consul: ConsulSource,
}

impl Export {
    pub(crate) async fn run(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let (resources, missing) = match self.from {
            Origin::Nats => {
                let (resources, missing) = export(&super::connect(nats).await?, &self.selection).await?;
                note(format_args!("{} exported", count(resources.len(), "resource")));
                (resources, missing)
            }
            Origin::Consul if !self.selects_entries() => {
                return Err(UsageError(
                    "--from consul takes only the KIND `entry` or `ingress`, and no selector".into(),
                )
                .into());
            }
            Origin::Consul => (self.entries().await?, 0),
        };
        self.syntax.print(&resources)?;
        ensure!(missing == 0, "the export lacks {}", count(missing, "resource"));
        Ok(())
    }

    fn selects_entries(&self) -> bool {
        let Selection { kind, scope, labels, .. } = &self.selection;
        kind.as_ref().is_none_or(|kind| [Entry::NAME, Ingress::NAME].contains(&kind.as_str()))
            && scope.is_none()
            && labels.is_empty()
    }

    async fn entries(&self) -> anyhow::Result<Vec<Value>> {
        let (consul, datacenter) = self.consul.connect().await?;
        let found = find_all(&consul, &datacenter).await.map_err(explained)?;
        let has_acls = !matches!(consul.token_info().await, Ok(None));
        let caveat = match (found.is_filtered, has_acls) {
            (true, _) => "; there are more, which the token may not read",
            (false, true) => "; any that the token may not read are left out",
            (false, false) => "",
        };
        let place = found.entries.last().map_or(consul.tenancy().clone(), |entry| Tenancy::of(&entry.fields));
        let mut resources = resources(&datacenter, found.entries);
        resources.retain(|resource| self.selection.kind.as_ref().is_none_or(|kind| resource["kind"] == kind.as_str()));
        note(format_args!("{} found{place}{caveat}", count(resources.len(), "resource")));
        for resource in &resources {
            let [kind, name] = ["kind", "name"].map(|field| resource[field].as_str().unwrap_or_default());
            let key = Key::new(kind, datacenter.as_str(), name)?;
            if let Err(invalid) = (kinds::find(kind)?.validate)(&key, resource) {
                note(format_args!("{}: warning: correct this before applying it: {invalid}", words(&key)));
            }
            for (field, file) in resource["spec"]["secrets"].as_object().into_iter().flatten() {
                note(format_args!(
                    "{}: {field} is left out; the writer's --secrets-dir needs it as {file}",
                    words(&key)
                ));
            }
        }
        Ok(resources)
    }
}
