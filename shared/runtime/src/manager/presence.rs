//! Keeping a node to one service of each kind.

use std::time::{Duration, SystemTime};

use anyhow::anyhow;
use pillion_bus::{Calls, Error};
use serde::{Deserialize, Serialize};

use crate::{Runtime, names};

/// A rival's connection can outlive its machine, and then takes a question without answering.
const TIMEOUT: Duration = Duration::from_secs(1);

/// Of two, the lesser stays. Both see the same order, whatever their clocks say.
#[derive(PartialEq, PartialOrd, Serialize, Deserialize)]
struct Claimant {
    since: SystemTime,
    instance: String,
}

pub(super) struct Presence<'a> {
    host: &'a Runtime,
    node: &'a str,
    me: Claimant,
    questions: Calls,
}

impl Runtime {
    /// Whether this service answers on `node`. An error means that the question could not be asked.
    pub async fn is_present(&self, service: &str, node: &str) -> Result<bool, Error> {
        match self.bus.call::<Claimant>(&names::presence(service, node), &None::<Claimant>, TIMEOUT).await {
            Err(Error::NoResponders | Error::Timeout) => Ok(false),
            answer => answer.map(|_| true),
        }
    }
}

fn taken(host: &Runtime, node: &str, rival: &Claimant) -> anyhow::Error {
    anyhow!(
        "another pillion-{} ({}) already serves the node `{node}`; stop it, or set another --node",
        host.name,
        rival.instance
    )
}

impl<'a> Presence<'a> {
    /// Waits for NATS, and fails if anyone answers for the node.
    pub(super) async fn establish(host: &'a Runtime, node: &'a str) -> anyhow::Result<Self> {
        loop {
            host.bus.session().await;
            match host.bus.call(&names::presence(host.name, node), &None::<Claimant>, TIMEOUT).await {
                Ok(rival) => return Err(taken(host, node, &rival)),
                Err(Error::Disconnected) => {}
                Err(_) => break,
            }
        }
        let me = Claimant { since: SystemTime::now(), instance: host.instance.to_string() };
        Ok(Self { host, node, me, questions: host.bus.listen(&names::presence(host.name, node)).await? })
    }

    /// Answers newcomers, and asks again on each connection: a rival may have started at the same
    /// moment, or while this one was cut off. Ends if this one has to give way.
    pub(super) async fn defend(self) -> anyhow::Error {
        let Self { host, node, me, mut questions } = self;
        let answer = async {
            loop {
                let question = questions.next().await;
                match question.request::<Option<Claimant>>().unwrap_or_default() {
                    Some(asker) if asker < me => return asker,
                    Some(asker) if asker == me => {}
                    _ => question.reply(&me).await,
                }
            }
        };
        let ask = async {
            loop {
                let mut session = host.bus.session().await;
                if let Ok(elder) = host.bus.call(&names::presence(host.name, node), &Some(&me), TIMEOUT).await {
                    return elder;
                }
                session.ended().await;
            }
        };
        tokio::select! {
            rival = answer => taken(host, node, &rival),
            rival = ask => taken(host, node, &rival),
        }
    }
}
