//! Answering service discovery, and saying there whether the stored statuses can be believed.

use std::convert::Infallible;
use std::time::Duration;

use futures::future::try_join_all;
use pillion_bus::{Announcement, Error, Provider};
use tokio::time::Instant;

use super::Manager;

/// A pass that hangs must not make every other resource look unattended.
const FIRST_ROUND: Duration = Duration::from_secs(15);

impl Manager {
    /// Answers from when this returns, and for as long as the result is polled.
    pub(super) async fn announce(&self) -> Result<impl Future<Output = Result<Infallible, Error>>, Error> {
        let (mut vouches, mut said) = (self.vouches.subscribe(), false);
        let mut announced = self.announce_as(said).await?;
        Ok(async move {
            loop {
                said = !said;
                let _ = vouches.wait_for(|vouches| *vouches == said).await.map(drop);
                // The new answer comes first, so that there is no moment with none.
                let outdated = std::mem::replace(&mut announced, self.announce_as(said).await?);
                try_join_all(outdated.into_iter().map(Announcement::withdraw)).await?;
            }
        })
    }

    async fn announce_as(&self, vouches: bool) -> Result<Vec<Announcement>, Error> {
        let each = self.providers.iter().map(|provider| Provider { is_standing_by: !vouches, ..provider.clone() });
        try_join_all(each.map(|provider| self.host.bus.announce(provider))).await
    }

    pub(super) async fn vouch(&self) -> Result<Infallible, Error> {
        let deadline = Instant::now() + FIRST_ROUND;
        loop {
            tokio::time::sleep(Duration::from_millis(20)).await;
            if Instant::now() >= deadline || self.engines.iter().all(|engine| engine.has_looked_at_all()) {
                self.vouches.send_replace(true);
                return std::future::pending().await;
            }
        }
    }
}
