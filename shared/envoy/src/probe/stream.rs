//! One xDS stream, from its first request until it has shown what was to be seen.

use bytes::{Bytes, BytesMut};
use h2::client::ResponseFuture;
use h2::{RecvStream, SendStream};
use http::HeaderMap;
use pillion_schemas::kinds::proxy::Xds;

use super::messages::{self, XdsResources};

pub(super) enum Answer {
    Configuration(RecvStream, BytesMut),
    /// A gRPC status, and its words.
    Status(u32, String),
    NotGrpc,
}

fn status_in(headers: &HeaderMap) -> Option<Answer> {
    let words = headers.get("grpc-message").map_or(&[][..], |words| words.as_bytes());
    let words = percent_encoding::percent_decode(words).decode_utf8_lossy().into_owned();
    Some(Answer::Status(headers.get("grpc-status")?.to_str().ok()?.parse().ok()?, words))
}

/// Waits for the first bytes of configuration, or for the stream's end.
pub(super) async fn first_answer(response: ResponseFuture) -> Result<Answer, h2::Error> {
    let (head, mut body) = response.await?.into_parts();
    if !head.headers.get("content-type").is_some_and(|name| name.as_bytes().starts_with(b"application/grpc")) {
        return Ok(Answer::NotGrpc);
    }
    if let Some(status) = status_in(&head.headers) {
        return Ok(status);
    }
    while let Some(data) = next_data(&mut body).await? {
        if !data.is_empty() {
            return Ok(Answer::Configuration(body, data.into()));
        }
    }
    Ok(body.trailers().await?.as_ref().and_then(status_in).unwrap_or(Answer::NotGrpc))
}

async fn next_data(body: &mut RecvStream) -> Result<Option<Bytes>, h2::Error> {
    let Some(data) = body.data().await.transpose()? else { return Ok(None) };
    body.flow_control().release_capacity(data.len())?;
    Ok(Some(data))
}

/// Reads on, and takes out of `awaited` what comes, until it is empty or the stream ends.
pub(super) async fn wait_for(
    awaited: &mut XdsResources,
    xds: Xds,
    (mut body, mut received): (RecvStream, BytesMut),
    requests: &mut SendStream<Bytes>,
) -> Result<(), h2::Error> {
    while !awaited.is_empty() {
        if let Some(message) = messages::next_message(&mut received) {
            // Consul holds listeners back until the clusters and endpoints before them are acknowledged.
            let acknowledgement = awaited.tick_off(xds, message).map_err(|_| h2::Reason::PROTOCOL_ERROR)?;
            requests.send_data(acknowledgement, false)?;
        } else {
            let Some(data) = next_data(&mut body).await? else { break };
            received.extend_from_slice(&data);
        }
    }
    Ok(())
}
