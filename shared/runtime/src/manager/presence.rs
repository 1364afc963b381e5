//! Keeping a node to one service of each kind.

use std::time::{Duration, SystemTime};

use anyhow::anyhow;
use pillion_bus::{Calls, Error};
use serde::{Deserialize, Serialize};

use crate::{Runtime, names};

/// A rival's connection can outlive its machine, and then takes a question without answering.
const TIMEOUT: Duration = Duration::from_secs(1);

/// Of two contenders for a node, the lesser stays. Both see the same order, whatever their clocks say.
#[derive(PartialEq, PartialOrd, Serialize, Deserialize)]
struct Contender {
    since: SystemTime,
    instance: String,
}

pub(super) struct Presence<'a> {
    runtime: &'a Runtime,
    node: &'a str,
    me: Contender,
    questions: Calls,
}

impl Runtime {
    /// Says whether this service answers on `node`. An error means that the question could not be asked.
    pub async fn is_present(&self, service: &str, node: &str) -> Result<bool, Error> {
        match self.bus.call::<Contender>(&names::presence(service, node), &None::<Contender>, TIMEOUT).await {
            Err(Error::NoResponders | Error::Timeout) => Ok(false),
            answer => answer.map(|_| true),
        }
    }
}

fn taken(runtime: &Runtime, node: &str, rival: &Contender) -> anyhow::Error {
    anyhow!(
        "another pillion-{} ({}) already serves the node `{node}`; stop it, or set another --node",
        runtime.name,
        rival.instance
    )
}

impl<'a> Presence<'a> {
    /// Waits for NATS, and fails if anyone answers for the node.
    pub(super) async fn establish(runtime: &'a Runtime, node: &'a str) -> anyhow::Result<Self> {
        loop {
            runtime.bus.session().await;
            match runtime.bus.call(&names::presence(runtime.name, node), &None::<Contender>, TIMEOUT).await {
                Ok(rival) => return Err(taken(runtime, node, &rival)),
                Err(Error::Disconnected) => {}
                Err(_) => break,
            }
        }
        let me = Contender { since: runtime.clock.now(), instance: runtime.instance.to_string() };
        Ok(Self { runtime, node, me, questions: runtime.bus.listen(&names::presence(runtime.name, node)).await? })
    }

    /// Answers newcomers, and asks again on each connection: a rival may have started at the same
    /// moment, or while this one was cut off. Ends if this one has to give way.
    pub(super) async fn defend(self) -> anyhow::Error {
        let Self { runtime, node, me, mut questions } = self;
        let answer = async {
            loop {
                let question = questions.next().await;
                match question.request::<Option<Contender>>().unwrap_or_default() {
                    Some(asker) if asker < me => return asker,
                    Some(asker) if asker == me => {}
                    _ => question.reply(&me).await,
                }
            }
        };
        let ask = async {
            loop {
                let mut session = runtime.bus.session().await;
                if let Ok(elder) = runtime.bus.call(&names::presence(runtime.name, node), &Some(&me), TIMEOUT).await {
                    return elder;
                }
                session.ended().await;
            }
        };
        tokio::select! {
            biased;
            rival = answer => taken(runtime, node, &rival),
            rival = ask => taken(runtime, node, &rival),
        }
    }
}
