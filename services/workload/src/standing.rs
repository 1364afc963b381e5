//! What the node's agent last said, also from before a restart, and from before NATS went back in time.

use pillion_runtime::Waker;
use pillion_schemas::kinds::node::NodeResult;
use pillion_schemas::{Fault, Reason, Stamp};

use crate::memory::{Standing, Time};
use crate::runner::Runner;

const NAME: &str = "node";

impl Runner {
    pub(crate) async fn node(&self, waker: &Waker) -> Result<Option<Standing>, Fault> {
        let _alone = self.one_at_a_time.lock(NAME).await;
        let stored = self.standing.settled(NAME).await?;
        let source = stored.as_ref().map(|stored| stored.source).unwrap_or_default();
        let heard = self.facts.borrow().as_deref().map(|facts| Standing { source, ..facts.into() });
        if heard.is_none() || heard == stored {
            return Ok(stored);
        }
        // An old status that has come back could stop every group, as with a drain that has since ended.
        let newest = match self.dated_standing().await {
            Ok(Some(dated)) if !is_outdated(dated.source, source, Time::now()) => Some(dated),
            Ok(Some(_)) => return Ok(stored),
            Err(fault) if fault.reason != Reason::NatsDenied && stored.is_some() => {
                waker.look_again_soon();
                return Ok(stored);
            }
            _ => heard,
        };
        self.standing.put(NAME, newest.as_ref()).await?;
        Ok(newest)
    }

    async fn dated_standing(&self) -> Result<Option<Standing>, Fault> {
        Ok(self.parts.node_status().await?.and_then(|status| {
            let facts = NodeResult::in_status(&status.body?)?;
            Some(Standing { source: Stamp::new(status.revision, status.at), ..Standing::from(&facts) })
        }))
    }
}

/// A time that is still to come is from a clock that has been set back since, and proves nothing.
fn is_outdated(status: Stamp, known: Stamp, now: Time) -> bool {
    status.precedes(known) && known.stored_at / 1000 <= now.0
}
