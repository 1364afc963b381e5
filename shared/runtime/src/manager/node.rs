//! Running on a node: passes go on from the state directory, whether or not NATS is there.

use std::convert::Infallible;
use std::time::Duration;

use pillion_bus::Error;
use tokio::sync::Notify;

use super::Manager;
use super::presence::Presence;

/// At start, stored specs wait at most this long for newer ones, so that NATS's absence delays repair only so much.
const HEAD_START: Duration = Duration::from_secs(2);

impl Manager {
    pub(super) async fn run_on_node(&self, task: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
        let caught_up = Notify::new();
        let repair = async {
            let _ = tokio::time::timeout(HEAD_START, caught_up.notified()).await;
            self.drive().await
        };
        let on_the_bus = async {
            let presence = Presence::establish(&self.runtime, &self.scope).await?;
            let announcing = self.announce().await?;
            let follow = self.retry_per_connection(async || -> Result<Infallible, Error> {
                let watches = self.catch_up().await?;
                caught_up.notify_one();
                self.engines.iter().for_each(|engine| engine.wake_all());
                self.follow(watches).await
            });
            tokio::select! {
                biased;
                never = follow => match never {},
                Err(error) = announcing => Err(error.into()),
                rival = presence.defend() => Err(rival),
                ended = task => ended,
            }
        };
        tokio::select! {
            biased;
            never = repair => match never {},
            ended = on_the_bus => ended,
        }
    }
}
