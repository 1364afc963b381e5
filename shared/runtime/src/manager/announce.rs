//! Answering service discovery, and saying there whether the stored statuses can be believed.

use std::convert::Infallible;
use std::time::Duration;

use futures::future::try_join_all;
use pillion_bus::{Announcement, Error, Provider};
use tokio::time::Instant;

use super::Manager;

/// A pass that hangs must not make every other resource look unattended, so the first round counts as over after this
/// long.
const FIRST_ROUND: Duration = Duration::from_secs(15);

impl Manager {
    /// Answers from when this returns, and for as long as the result is polled.
    pub(super) async fn announce(&self) -> Result<impl Future<Output = Result<Infallible, Error>>, Error> {
        let (mut changes, mut is_announced_as_synced) = (self.is_synced.subscribe(), false);
        let mut announced = self.announce_as(is_announced_as_synced).await?;
        Ok(async move {
            loop {
                is_announced_as_synced = !is_announced_as_synced;
                let _ = changes.wait_for(|is_synced| *is_synced == is_announced_as_synced).await.map(drop);
                // The new answer comes first, so that there is no moment with none.
                let outdated = std::mem::replace(&mut announced, self.announce_as(is_announced_as_synced).await?);
                try_join_all(outdated.into_iter().map(Announcement::withdraw)).await?;
            }
        })
    }

    async fn announce_as(&self, is_synced: bool) -> Result<Vec<Announcement>, Error> {
        let each = self.providers.iter().map(|provider| Provider { is_standing_by: !is_synced, ..provider.clone() });
        try_join_all(each.map(|provider| self.runtime.bus.announce(provider))).await
    }

    pub(super) async fn await_first_passes(&self) -> Result<Infallible, Error> {
        let deadline = Instant::now() + FIRST_ROUND;
        loop {
            tokio::time::sleep(Duration::from_millis(20)).await;
            if Instant::now() >= deadline || self.engines.iter().all(|engine| engine.has_synced()) {
                self.is_synced.send_replace(true);
                return std::future::pending().await;
            }
        }
    }
}
