//! The probe's side of one xDS stream: its subscriptions, and what it does with the responses.

use bytes::Bytes;
use h2::{RecvStream, SendStream};
use pillion_schemas::kinds::proxy::Xds;
use prost::{DecodeError, Message};

use super::XdsResources;
use crate::grpc::{Frames, frame, receive};
use crate::proto::{
    DeltaDiscoveryRequest, DeltaDiscoveryResponse, DiscoveryRequest, DiscoveryResponse, Node, ResourceType,
};

pub(super) fn subscription(xds: Xds, node: &Node, resource_type: ResourceType) -> Bytes {
    let node = Some(node.encode_to_vec());
    match xds {
        Xds::V2 => frame(DiscoveryRequest { node, type_url: resource_type.v2_url(), ..Default::default() }),
        Xds::V3 => frame(DeltaDiscoveryRequest { node, type_url: resource_type.v3_url(), ..Default::default() }),
    }
}

/// Takes the resources of one response out of `awaited`, and builds the request that acknowledges the response.
pub fn acknowledge(xds: Xds, response: Bytes, awaited: &mut XdsResources) -> Result<Bytes, DecodeError> {
    if xds == Xds::V2 {
        let DiscoveryResponse { version_info, resources, type_url, nonce } = Message::decode(response)?;
        for resource in &resources {
            awaited.remove_served(&type_url, resource)?;
        }
        return Ok(frame(DiscoveryRequest { version_info, type_url, response_nonce: nonce, ..Default::default() }));
    }
    let DeltaDiscoveryResponse { resources, type_url, nonce, .. } = Message::decode(response)?;
    for resource in resources.iter().flat_map(|wrapper| &wrapper.resource) {
        awaited.remove_served(&type_url, resource)?;
    }
    Ok(frame(DeltaDiscoveryRequest { type_url, response_nonce: nonce, ..Default::default() }))
}

/// Takes what Consul serves out of `awaited`, until that is empty or the stream ends. The stream began with `first`.
pub(super) async fn wait_for(
    awaited: &mut XdsResources,
    xds: Xds,
    (first, mut responses): (Bytes, RecvStream),
    requests: &mut SendStream<Bytes>,
) -> Result<(), h2::Error> {
    let mut frames = Frames::default();
    frames.push(&first);
    while !awaited.is_empty() {
        if let Some(response) = frames.next_message() {
            // Consul holds listeners back until the clusters and endpoints before them are acknowledged.
            let request = acknowledge(xds, response, awaited).map_err(|_| h2::Reason::PROTOCOL_ERROR)?;
            requests.send_data(request, false)?;
        } else if let Some(data) = receive(&mut responses).await? {
            frames.push(&data);
        } else {
            break;
        }
    }
    Ok(())
}
