//! Calls between services, which are MessagePack with named fields under `pillion.rpc.`, and asking who is there.

use std::time::Duration;

use async_nats::{Message, StatusCode};
use bytes::Bytes;
use futures::StreamExt;
use futures::stream::BoxStream;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::provider::PING;
use crate::{Bus, Error, Provider};

/// This is the last segment but one of the address on which a standby probes the holder of a lease.
pub const PROBE: &str = "probe";

pub(crate) fn subject(address: &str) -> String {
    format!("pillion.rpc.{address}")
}

impl Bus {
    pub async fn call<R: DeserializeOwned>(
        &self,
        address: &str,
        request: &impl Serialize,
        timeout: Duration,
    ) -> Result<R, Error> {
        let body = rmp_serde::to_vec_named(request).map_err(Error::other)?;
        let reply = self.request(subject(address), body.into(), timeout).await?;
        rmp_serde::from_slice(&reply).map_err(Error::other)
    }

    /// Tells whoever listens that it is worth looking again. It may be lost.
    pub async fn nudge(&self, address: &str) {
        self.tell(address, &()).await;
    }

    /// Sends a message that gets no answer, and may be lost.
    pub async fn tell(&self, address: &str, message: &impl Serialize) {
        if let (Ok(_), Ok(body)) = (self.current_session(), rmp_serde::to_vec_named(message)) {
            let _ = self.publish(subject(address), None, body.into()).await;
        }
    }

    /// Asks all who listen, and takes answers until none has come for `quiet`.
    pub async fn gather<R: DeserializeOwned>(&self, address: &str, quiet: Duration) -> Result<Vec<R>, Error> {
        let session = self.current_session()?;
        let mut replies = self.broadcast(subject(address)).await?;
        let mut answers = Vec::new();
        while let Ok(Some(reply)) = tokio::time::timeout(quiet, replies.next()).await
            && reply.status != Some(StatusCode::NO_RESPONDERS)
        {
            answers.extend(rmp_serde::from_slice(&reply.payload).ok());
        }
        if let Some(denial) = session.denial(&subject(address)) {
            return Err(Error::Denied(denial));
        }
        if self.current_session()?.number == session.number { Ok(answers) } else { Err(Error::Disconnected) }
    }

    /// Lists the services that answer within `timeout`. It ends early once `is_enough` has said so of an answer.
    pub async fn providers(
        &self,
        timeout: Duration,
        mut is_enough: impl FnMut(&Provider) -> bool,
    ) -> Result<Vec<Provider>, Error> {
        let mut session = self.current_session()?;
        let pongs = self.broadcast(PING.into()).await?;
        let mut pongs = std::pin::pin!(pongs.take_until(tokio::time::sleep(timeout)));
        let mut all = Vec::new();
        loop {
            // Silence says nothing if it was our own connection that broke, or if we may not ask.
            let pong = tokio::select! {
                biased;
                why = session.unanswerable(PING) => return Err(why),
                pong = pongs.next() => pong,
            };
            let Some(pong) = pong else { return Ok(all) };
            let Some(provider) = Provider::from_pong(&pong.payload) else { continue };
            let is_last = is_enough(&provider);
            all.push(provider);
            if is_last {
                return Ok(all);
            }
        }
    }

    async fn broadcast(&self, subject: String) -> Result<BoxStream<'static, Message>, Error> {
        let inbox = self.new_inbox();
        let replies = self.subscribe(inbox.clone()).await?;
        self.publish(subject, Some(inbox), Bytes::new()).await?;
        Ok(replies)
    }

    /// Receives calls and nudges, across reconnects.
    pub async fn listen(&self, address: &str) -> Result<Calls, Error> {
        let incoming = self.subscribe(subject(address)).await?;
        Ok(Calls { bus: self.clone(), incoming })
    }
}

pub struct Calls {
    bus: Bus,
    incoming: BoxStream<'static, Message>,
}

impl Calls {
    pub async fn next(&mut self) -> Call {
        match self.incoming.next().await {
            Some(message) => Call { bus: self.bus.clone(), message },
            None => std::future::pending().await,
        }
    }
}

pub struct Call {
    bus: Bus,
    message: Message,
}

impl Call {
    /// Returns the last segment of the address, for a listener with a wildcard there.
    pub fn last_token(&self) -> &str {
        self.message.subject.rsplit('.').next().unwrap_or_default()
    }

    pub fn request<T: DeserializeOwned>(&self) -> Result<T, Error> {
        rmp_serde::from_slice(&self.message.payload).map_err(Error::other)
    }

    /// A reply that is lost shows at the caller, as a timeout.
    pub async fn reply(self, answer: &impl Serialize) {
        if let (Some(to), Ok(body)) = (self.message.reply, rmp_serde::to_vec_named(answer)) {
            let _ = self.bus.publish(to.into_string(), None, body.into()).await;
        }
    }
}
