//! From the messages in files and what is stored, to the messages that `apply` publishes and `diff` shows.

use anyhow::{Context, bail};
use pillion_bus::{Error, Stream};
use pillion_schemas::State;
use pillion_sys::UsageError;

use super::destruction::foresee;
use super::prune::Prune;
use crate::fleet::filters;
use crate::liveness::PINGS;
use crate::message::Precondition;
use crate::text::words;
use crate::{Client, Fleet, LabelSelector, Message, StoredResource};

/// `apply` and `diff` share these flags, so that the one shows what the other does.
#[derive(Default, clap::Args)]
pub struct ApplyOptions {
    /// Also delete what has the selector's labels and is not in the files
    #[arg(long, requires = "pairs")]
    pub prune: bool,
    /// The most that may be pruned [default: 3, or a third of what has the labels if that is more]
    #[arg(long, value_name = "N", requires = "prune")]
    max_prune: Option<usize>,
    #[command(flatten)]
    pub selector: LabelSelector,
}

pub struct Comparison {
    pub fleet: Fleet,
    /// If this is set, pruning looks like a mistake, and nothing may be published.
    pub refusal: Option<String>,
}

impl ApplyOptions {
    /// Refuses a resource that lacks the selector's labels, since it could never be pruned.
    pub fn check_labels(&self, messages: &[Message]) -> Result<(), UsageError> {
        let selector = &self.selector;
        let mut specs = messages.iter().filter(|message| !message.is_tombstone());
        let Some(message) = specs.find(|message| !selector.matches(&message.desired.labels)) else { return Ok(()) };
        Err(UsageError(format!("{} lacks the labels {selector}; add them to its `labels`", words(&message.key))))
    }

    /// Makes each message conditional on what is stored, or marks it as unchanged, and adds the tombstones to prune.
    pub async fn compare(&self, client: &Client, messages: &mut Vec<Message>) -> anyhow::Result<Comparison> {
        let fleet = match self.read(client, messages).await {
            Err(Error::NoStream) => Fleet::default(),
            read => read.context("cannot read what is stored (`apply --force` does not need to)")?,
        };
        for message in messages.iter_mut() {
            match fleet.get(&message.key) {
                None => message.precondition = Precondition::Generation(0),
                Some(stored) if is_unchanged(message, stored) => message.mark_unchanged(stored),
                Some(stored) => {
                    self.refuse_takeover(stored)?;
                    message.precondition = Precondition::Generation(stored.generation());
                }
            }
        }
        let mut refusal = None;
        if self.prune {
            client.note_lost_labels(&fleet);
            let prune = Prune::new(messages, &fleet, &self.selector);
            let liveness = client.ping(PINGS, prune.dependents()).await?;
            refusal = prune.refusal(&liveness, self.max_prune);
            messages.extend(prune.tombstones(&liveness));
        }
        foresee(client, messages, &fleet).await?;
        Ok(Comparison { fleet, refusal })
    }

    async fn read(&self, client: &Client, messages: &[Message]) -> Result<Fleet, Error> {
        // A stream that is only half made would take a consumer, and hand it its filler message.
        client.bus.incarnation(Stream::Desired).await?;
        if self.prune {
            return client.list([">"]).await;
        }
        client.list(filters(messages.iter().map(|message| &message.key))).await
    }

    fn refuse_takeover(&self, stored: &StoredResource) -> anyhow::Result<()> {
        let theirs = stored.labels();
        if theirs.is_empty() || self.selector.matches(&theirs) || stored.is_gone() {
            return Ok(());
        }
        let fix = "rename yours, or apply it without -l to take it over";
        bail!("{} is labelled {}, so nothing was sent; {fix}", words(&stored.key), LabelSelector::of(theirs))
    }
}

/// A message that its service has rejected, or takes for outdated, is judged anew only when it is published anew.
fn is_unchanged(message: &Message, stored: &StoredResource) -> bool {
    let has_same_bytes = stored.message.as_ref().is_some_and(|last| *last.body == *message.body.as_bytes());
    let is_same = has_same_bytes || matches!(stored.desired(), Some(Ok(desired)) if desired == message.desired);
    is_same && !stored.is_in(State::Rejected) && !stored.is_rewound()
}
