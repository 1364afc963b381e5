//! Calls between services: MessagePack with named fields, under `pillion.rpc.`.

use std::time::Duration;

use async_nats::{Message, Request, StatusCode, Subscriber};
use bytes::Bytes;
use futures::StreamExt;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Bus, Error};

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
        let reply = self.request(subject(address), Request::new().payload(body.into()), timeout).await?;
        rmp_serde::from_slice(&reply.payload).map_err(Error::other)
    }

    /// Tells whoever listens that it is worth looking again. It may be lost.
    pub async fn nudge(&self, address: &str) {
        self.tell(address, &()).await;
    }

    /// Like [`Self::call`], with no answer and no promise that it arrives.
    pub async fn tell(&self, address: &str, message: &impl Serialize) {
        if let (Ok(_), Ok(body)) = (self.current_session(), rmp_serde::to_vec_named(message)) {
            let _ = self.client.publish(subject(address), body.into()).await;
        }
    }

    /// Asks all who listen, and takes answers until none has come for `quiet`.
    pub async fn gather<R: DeserializeOwned>(&self, address: &str, quiet: Duration) -> Result<Vec<R>, Error> {
        let (session, inbox) = (self.current_session()?, self.client.new_inbox());
        let mut replies = self.client.subscribe(inbox.clone()).await.map_err(Error::other)?;
        self.client.publish_with_reply(subject(address), inbox, Bytes::new()).await.map_err(Error::other)?;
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

    /// Receives calls and nudges, across reconnects.
    pub async fn listen(&self, address: &str) -> Result<Calls, Error> {
        let incoming = self.client.subscribe(subject(address)).await.map_err(Error::other)?;
        Ok(Calls { bus: self.clone(), incoming })
    }
}

pub struct Calls {
    bus: Bus,
    incoming: Subscriber,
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
    /// The last token of the address, for a listener with a wildcard there.
    pub fn last_token(&self) -> &str {
        self.message.subject.rsplit('.').next().unwrap_or_default()
    }

    pub fn request<T: DeserializeOwned>(&self) -> Result<T, Error> {
        rmp_serde::from_slice(&self.message.payload).map_err(Error::other)
    }

    /// A reply that is lost shows at the caller, as a timeout.
    pub async fn reply(self, answer: &impl Serialize) {
        if let (Some(to), Ok(body)) = (self.message.reply, rmp_serde::to_vec_named(answer)) {
            let _ = self.bus.client.publish(to, body.into()).await;
        }
    }
}
