//! `apply`.

use anyhow::Context;
use pillion_bus::{Bus, Error, NatsArgs, Stream};
use pillion_schemas::Kind;
use pillion_schemas::kinds::claim::Claim;
use pillion_schemas::kinds::volume::Volume;

use crate::changes;
use crate::files::{Files, Resource};
use crate::fleet::{self, Fleet};
use crate::labels::Selector;
use crate::send::Sending;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pillion apply -f web.yaml --wait
  pillion apply -f . --prune -l repo=shop --timeout 2m")]
pub(crate) struct Apply {
    /// Send every resource, changed or not, without reading what is stored
    #[arg(long, conflicts_with_all = ["prune", "pairs"])]
    force: bool,
    #[command(flatten)]
    sending: Sending,
    #[command(flatten)]
    declared: Declared,
}

/// What `apply` and `diff` share, so that the one shows what the other does.
#[derive(clap::Args)]
pub(crate) struct Declared {
    /// Also delete what has the selector's labels and is not in the files
    #[arg(long, requires = "pairs")]
    prune: bool,
    #[command(flatten)]
    selector: Selector,
    #[command(flatten)]
    files: Files,
}

impl Apply {
    pub(crate) async fn run(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let mut resources = self.declared.load()?;
        let bus = Bus::connect(nats, "pillion").await?;
        let fleet = if self.force { None } else { Some(self.declared.compare(&bus, &mut resources).await?) };
        let sent = self.sending.run(&bus, &resources).await;
        // The process ends here, and does so sooner if these are not freed piece by piece.
        std::mem::forget((resources, fleet));
        sent
    }
}

impl Declared {
    pub(crate) fn load(&self) -> anyhow::Result<Vec<Resource>> {
        let resources = self.files.load(&self.selector, self.prune)?;
        changes::check_labels(&resources, &self.selector)?;
        Ok(resources)
    }

    /// Says of each resource what it replaces, and adds the tombstones of those to prune.
    pub(crate) async fn compare(&self, bus: &Bus, resources: &mut Vec<Resource>) -> anyhow::Result<Fleet> {
        let fleet = match self.read(bus, resources).await {
            Err(Error::NoStream) => Fleet::default(),
            read => read.context("cannot read what is stored (`apply --force` does not need to)")?,
        };
        changes::compare(resources, &fleet, &self.selector)?;
        if self.prune {
            resources.extend(changes::prune(resources, &fleet, &self.selector));
        }
        Ok(fleet)
    }

    async fn read(&self, bus: &Bus, resources: &[Resource]) -> Result<Fleet, Error> {
        // A stream that is only half made would take a consumer, and hand it its filler.
        bus.incarnation(Stream::Desired).await?;
        if self.prune {
            return Fleet::read(bus, ">").await;
        }
        let mut fleet = Fleet::default();
        for filter in fleet::filters(resources.iter().map(|resource| &resource.key)) {
            // Only these kinds' services refuse messages that are valid.
            let can_be_refused = [Claim::NAME, Volume::NAME].contains(&filter.split('.').next().unwrap_or_default());
            if can_be_refused || !self.selector.is_empty() {
                fleet.read_statuses(bus, &filter).await?;
            }
            fleet.read_messages(bus, &filter).await?;
        }
        Ok(fleet)
    }
}
