//! `pillion services`.

use std::collections::BTreeMap;

use pillion_bus::{NatsArgs, Provider};
use pillion_client::PING_TIMEOUT;
use pillion_schemas::text::one_line;
use serde_json::{Value, json};

use crate::output::{self, Format, Output, note};

#[derive(clap::Args)]
#[command(after_help = "Example:
  pillion services -o json")]
pub(crate) struct Services {
    #[command(flatten)]
    output: Output,
}

impl Services {
    pub(crate) async fn run(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let answers = super::connect(nats).await?.bus.providers(PING_TIMEOUT, |_| false).await?;
        let mut processes = BTreeMap::<_, Vec<_>>::new();
        for Provider { service, version, instance, kind, scope, name_prefix, .. } in answers {
            processes.entry((service, instance, version)).or_default().push((kind, scope, name_prefix));
        }
        processes.values_mut().for_each(|served| served.sort());
        if self.output.format == Format::Json {
            let object = |(kind, scope, prefix)| json!({"kind": kind, "scope": scope, "name_prefix": prefix});
            let process = |((service, instance, version), served): (_, Vec<_>)| {
                let serves = Value::from_iter(served.into_iter().map(object));
                json!({"service": service, "version": version, "instance": instance, "serves": serves})
            };
            return output::print_json(&Value::from_iter(processes.into_iter().map(process)));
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
            let served = Vec::from_iter(served).join(", ");
            rows.push([service, version, instance, served].map(|cell| one_line(&cell, 300)));
        }
        output::print(output::table(&rows))
    }
}
