//! `apply`.

use anyhow::{Context, bail};
use pillion_bus::{Bus, Error, NatsArgs, Stream};

use crate::changes;
use crate::files::{Files, Resource};
use crate::fleet::{self, Fleet};
use crate::labels::Selector;
use crate::prune::Prune;
use crate::send::Sending;
use crate::served::Served;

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
    /// The most that may be pruned [default: 3, or a third of what has the labels if that is more]
    #[arg(long, value_name = "N", requires = "prune")]
    max_prune: Option<usize>,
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
        if let Some((_, Some(refusal))) = &fleet {
            bail!("nothing was sent, since {refusal}");
        }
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
    /// Also gives why they must not be sent, if so.
    pub(crate) async fn compare(
        &self,
        bus: &Bus,
        resources: &mut Vec<Resource>,
    ) -> anyhow::Result<(Fleet, Option<String>)> {
        let fleet = match self.read(bus, resources).await {
            Err(Error::NoStream) => Fleet::default(),
            read => read.context("cannot read what is stored (`apply --force` does not need to)")?,
        };
        changes::compare(resources, &fleet, &self.selector)?;
        if !self.prune {
            return Ok((fleet, None));
        }
        fleet.note_lost_labels();
        let prune = Prune::new(resources, &fleet, &self.selector);
        let served = Served::ask(bus, prune.needs()).await?;
        let refusal = prune.refusal(&served, self.max_prune);
        resources.extend(prune.tombstones(&served));
        Ok((fleet, refusal))
    }

    async fn read(&self, bus: &Bus, resources: &[Resource]) -> Result<Fleet, Error> {
        // A stream that is only half made would take a consumer, and hand it its filler.
        bus.incarnation(Stream::Desired).await?;
        if self.prune {
            return Fleet::read(bus, ">").await;
        }
        let mut fleet = Fleet::default();
        for filter in fleet::filters(resources.iter().map(|resource| &resource.key)) {
            fleet.read_statuses(bus, &filter).await?;
            fleet.read_messages(bus, &filter).await?;
        }
        Ok(fleet)
    }
}
