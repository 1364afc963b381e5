//! Running on a node: passes go on from the state directory, whether or not NATS is there.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::bail;
use pillion_bus::Error;
use tokio::sync::Notify;

use super::Unit;

/// How long stored specs wait for newer ones at start, so that NATS's absence delays repair only so much.
const HEAD_START: Duration = Duration::from_secs(2);
/// A rival's connection can outlive its machine, and then takes a question without answering.
const RIVAL_TIMEOUT: Duration = Duration::from_secs(1);

impl Unit {
    pub(super) async fn run_on_node(&self, duty: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
        let caught_up = Notify::new();
        let repair = async {
            let _ = tokio::time::timeout(HEAD_START, caught_up.notified()).await;
            self.drive().await
        };
        let on_the_bus = async {
            let address = format!("{}.{}.who", self.host.name, self.scope);
            self.refuse_a_rival(&address).await?;
            let mut questions = self.host.bus.listen(&address).await?;
            let _announcements = self.announce().await?;
            let answer = async {
                loop {
                    questions.next().await.reply(&&*self.host.instance).await;
                }
            };
            let follow = self.keep_trying(async || -> Result<Infallible, Error> {
                let watches = self.catch_up().await?;
                caught_up.notify_one();
                self.engines.iter().for_each(|engine| engine.wake_all());
                self.follow(watches).await
            });
            tokio::select! {
                never = follow => match never {},
                ended = answer => ended,
                ended = duty => ended,
            }
        };
        tokio::select! {
            never = repair => match never {},
            ended = on_the_bus => ended,
        }
    }

    async fn refuse_a_rival(&self, address: &str) -> anyhow::Result<()> {
        loop {
            self.host.bus.session().await;
            match self.host.bus.call::<String>(address, &(), RIVAL_TIMEOUT).await {
                Ok(rival) => bail!(
                    "another pillion-{} ({rival}) already serves the node `{}`; stop it, or set another --node",
                    self.host.name,
                    self.scope
                ),
                Err(Error::Disconnected) => {}
                Err(_) => return Ok(()),
            }
        }
    }
}
