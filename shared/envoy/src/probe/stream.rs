//! One xDS stream over HTTP/2: gRPC's framing, the subscriptions, and the responses.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use h2::client::ResponseFuture;
use h2::{RecvStream, SendStream};
use http::HeaderMap;
use pillion_schemas::kinds::proxy::Xds;
use prost::{DecodeError, Message};

use super::XdsResources;
use crate::proto::{
    DeltaDiscoveryRequest, DeltaDiscoveryResponse, DiscoveryRequest, DiscoveryResponse, Node, ResourceType,
};

/// Each gRPC message follows a byte that says whether it is compressed, and four that give its length.
const FRAME_HEADER: usize = 5;

pub(super) enum FirstResponse {
    Configuration(ResponseStream),
    Status { code: u32, message: String },
    NotGrpc,
}

pub(super) struct ResponseStream {
    body: RecvStream,
    buffer: BytesMut,
}

pub(super) fn subscription(xds: Xds, node: &Node, resource_type: ResourceType) -> Bytes {
    let node = Some(node.encode_to_vec());
    match xds {
        Xds::V2 => frame(DiscoveryRequest { node, type_url: resource_type.v2_url(), ..Default::default() }),
        Xds::V3 => frame(DeltaDiscoveryRequest { node, type_url: resource_type.v3_url(), ..Default::default() }),
    }
}

/// Takes the resources of one response out of `awaited`, and builds the request that acknowledges the response.
fn acknowledge(xds: Xds, response: Bytes, awaited: &mut XdsResources) -> Result<Bytes, DecodeError> {
    if xds == Xds::V2 {
        let DiscoveryResponse { version_info, resources, type_url, nonce } = Message::decode(response)?;
        for resource in &resources {
            awaited.remove_served(&type_url, resource)?;
        }
        return Ok(frame(DiscoveryRequest { version_info, node: None, type_url, response_nonce: nonce }));
    }
    let DeltaDiscoveryResponse { resources, type_url, nonce, .. } = Message::decode(response)?;
    for resource in resources.iter().flat_map(|wrapper| &wrapper.resource) {
        awaited.remove_served(&type_url, resource)?;
    }
    Ok(frame(DeltaDiscoveryRequest { type_url, response_nonce: nonce, ..Default::default() }))
}

fn frame(message: impl Message) -> Bytes {
    let mut frame = vec![0];
    frame.put_u32(message.encoded_len() as u32);
    frame.extend(message.encode_to_vec());
    frame.into()
}

fn status_in(headers: &HeaderMap) -> Option<FirstResponse> {
    let code = headers.get("grpc-status")?.to_str().ok()?.parse().ok()?;
    let encoded = headers.get("grpc-message").map_or(&[][..], |message| message.as_bytes());
    Some(FirstResponse::Status { code, message: percent_encoding::percent_decode(encoded).decode_utf8_lossy().into() })
}

/// Waits for the first bytes of configuration, or for the end of the stream.
pub(super) async fn first_response(response: ResponseFuture) -> Result<FirstResponse, h2::Error> {
    let (head, body) = response.await?.into_parts();
    if !head.headers.get("content-type").is_some_and(|name| name.as_bytes().starts_with(b"application/grpc")) {
        return Ok(FirstResponse::NotGrpc);
    }
    if let Some(status) = status_in(&head.headers) {
        return Ok(status);
    }
    let mut stream = ResponseStream { body, buffer: BytesMut::new() };
    while stream.fill_buffer().await? {
        if !stream.buffer.is_empty() {
            return Ok(FirstResponse::Configuration(stream));
        }
    }
    Ok(stream.body.trailers().await?.as_ref().and_then(status_in).unwrap_or(FirstResponse::NotGrpc))
}

impl ResponseStream {
    /// Returns false at the end of the stream.
    async fn fill_buffer(&mut self) -> Result<bool, h2::Error> {
        let Some(data) = self.body.data().await.transpose()? else { return Ok(false) };
        self.buffer.extend_from_slice(&data);
        self.body.flow_control().release_capacity(data.len())?;
        Ok(true)
    }

    /// Takes the first gRPC message out of the buffer, once all of it is there.
    fn next_message(&mut self) -> Option<Bytes> {
        let end = FRAME_HEADER + self.buffer.get(1..FRAME_HEADER)?.get_u32() as usize;
        (self.buffer.len() >= end).then(|| self.buffer.split_to(end).split_off(FRAME_HEADER).freeze())
    }

    /// Takes what Consul serves out of `awaited`, until that is empty or the stream ends.
    pub(super) async fn wait_for(
        mut self,
        awaited: &mut XdsResources,
        xds: Xds,
        requests: &mut SendStream<Bytes>,
    ) -> Result<(), h2::Error> {
        while !awaited.is_empty() {
            if let Some(response) = self.next_message() {
                // Consul holds listeners back until the clusters and endpoints before them are acknowledged.
                let request = acknowledge(xds, response, awaited).map_err(|_| h2::Reason::PROTOCOL_ERROR)?;
                requests.send_data(request, false)?;
            } else if !self.fill_buffer().await? {
                break;
            }
        }
        Ok(())
    }
}
