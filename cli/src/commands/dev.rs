//! `pillion dev`: the whole system on loopback, in a directory that goes when it ends.

use std::path::PathBuf;

use pillion_bus::{NatsArgs, Stream};
use pillion_client::Message;
use pillion_local::dev::{DATACENTER, DevStack, NODE, PLUGIN};
use pillion_local::{Process, provision};

use crate::args::FileOptions;
use crate::output::{Format, note, print, status};

#[derive(clap::Args)]
#[command(
    after_help = "It serves the node `dev`, the datacenter `dc1` and the plugin `dir`. Nothing is kept when it ends.

Examples:
  pillion dev
  pillion dev examples/quickstart --once"
)]
pub(crate) struct Dev {
    /// A file or directory of resources to apply
    path: Option<PathBuf>,
    /// Stop once everything is ready; exit 1 if something is not
    #[arg(long, env = "PILLION_ONCE", value_parser = pillion_sys::boolean)]
    once: bool,
}

impl Dev {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let load = |path| FileOptions::default().load(&[path], &Default::default());
        let messages = self.path.clone().map_or(Ok(Vec::new()), load)?;
        let (nats, consul) = (provision::NATS.find()?, provision::CONSUL.find()?);
        let stop = pillion_sys::stop_signal()?;
        let mut stack = DevStack::new(&nats, &consul)?;
        let ended = tokio::select! {
            ended = self.serve(&mut stack, &messages) => ended,
            () = stop => if self.once { Err(anyhow::anyhow!("stopped before everything was ready")) } else { Ok(()) },
        };
        futures::future::join_all(stack.services.iter_mut().map(Process::stop)).await;
        ended
    }

    async fn serve(&self, stack: &mut DevStack, messages: &[Message]) -> anyhow::Result<()> {
        note("starting NATS and Consul");
        futures::try_join!(stack.nats.start(), stack.consul.start())?;
        let client = super::connect(&NatsArgs::for_url(&stack.nats.url())).await?;
        client.bus.ensure(Stream::Desired).await?;
        note(format_args!(
            "starting the services, for the node `{NODE}`, the datacenter `{DATACENTER}` and the plugin `{PLUGIN}`"
        ));
        stack.start_services().await?;

        let exports =
            format!("export NATS_URL={}\nexport CONSUL_HTTP_ADDR={}", stack.nats.url(), stack.consul.address());
        let logs = stack.scratch.path().display().to_string();
        let session = async {
            let settled = client.publish_for_wait(messages).await?.until_settled(None).await;
            // The statuses are read anew, because a volume's names its claims a moment after they are ready.
            let fleet = client.list_statuses([">"]).await?;
            let statuses = messages.iter().filter_map(|message| fleet.get(&message.key)?.status());
            let printed = status::print_all(statuses, Format::Text).and_then(|()| print(format_args!("\n{exports}")));
            if self.once {
                return settled.and(printed);
            }
            if let Err(error) = settled {
                note(format_args!("\n{error:#}"));
            }
            printed?;
            note(format_args!("\nLogs are in {logs}. Ctrl-C stops everything."));
            client.watch(">", &Default::default(), &fleet, |status| print(status::line(status))).await
        };
        tokio::select! {
            ended = session => ended,
            died = stack.supervise() => died,
        }
    }
}
