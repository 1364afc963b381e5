//! `services`, and what to say when one is missing.

use std::collections::BTreeMap;
use std::time::Duration;

use pillion_bus::{Bus, NatsArgs, Provider};
use pillion_schemas::kinds::claim::plugin_of;
use pillion_schemas::text::one_line;
use pillion_schemas::{Key, kinds};
use serde_json::json;

use crate::output::{self, Format, Output, note};

/// How long services get to answer. There is no list of those that should.
pub(crate) const PATIENCE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(after_help = "Example:
  pillion services -o json")]
pub(crate) struct Services {
    #[command(flatten)]
    output: Output,
}

/// The cause and the fix.
pub(crate) fn nobody_serves(key: &Key) -> (String, String) {
    let command =
        kinds::find(key.kind.as_str()).map_or("", |kind| kind.served_by).replace("{scope}", key.scope.as_str());
    match plugin_of(key).filter(|_| command.contains("PLUGIN")) {
        Some(plugin) => (
            format!("no service serves {} for the plugin `{plugin}`", key.kind),
            format!("check the name, or run `{}`", command.replace("PLUGIN", plugin.as_str())),
        ),
        None => (
            format!("no service serves {} in the scope `{}`", key.kind, key.scope),
            format!("check the scope, or run `{command}`"),
        ),
    }
}

impl Services {
    pub(crate) async fn run(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let answers = Bus::connect(nats, "pillion").await?.providers(PATIENCE, |_| false).await?;
        let mut processes = BTreeMap::<_, Vec<_>>::new();
        for Provider { service, version, instance, kind, scope, name_prefix, .. } in answers {
            processes.entry((service, instance, version)).or_default().push((kind, scope, name_prefix));
        }
        processes.values_mut().for_each(|served| served.sort());
        if self.output.format == Format::Json {
            let process = |((service, instance, version), served): (_, Vec<_>)| {
                let served = served
                    .into_iter()
                    .map(|(kind, scope, prefix)| json!({"kind": kind, "scope": scope, "name_prefix": prefix}));
                json!({"service": service, "version": version, "instance": instance, "serves": served.collect::<Vec<_>>()})
            };
            return output::print(format_args!(
                "{:#}",
                processes.into_iter().map(process).collect::<serde_json::Value>()
            ));
        }
        if processes.is_empty() {
            note("no service answers");
            return Ok(());
        }
        let mut rows = vec![["SERVICE", "VERSION", "INSTANCE", "SERVES"].map(String::from)];
        for ((service, instance, version), served) in processes {
            let served = served.iter().map(|(kind, scope, prefix)| match prefix {
                Some(prefix) => format!("{kind} {scope} {prefix}.*"),
                None => format!("{kind} {scope}"),
            });
            rows.push(
                [service, version, instance, served.collect::<Vec<_>>().join(", ")].map(|cell| one_line(&cell, 300)),
            );
        }
        output::print(output::table(&rows))
    }
}
