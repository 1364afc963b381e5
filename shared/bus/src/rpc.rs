//! Calls between services: MessagePack with named fields, under `pillion.rpc.`.

use std::time::Duration;

use async_nats::{Message, Request, Subscriber};
use bytes::Bytes;
use futures::StreamExt;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Bus, Error};

fn subject(address: &str) -> String {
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
        if self.current_session().is_ok() {
            let _ = self.client.publish(subject(address), Bytes::new()).await;
        }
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
