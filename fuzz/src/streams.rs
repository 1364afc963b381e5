//! Fuzzes the bytes on a connection to NATS, to Consul's xDS server, or from Envoy.

use bytes::BytesMut;
use pillion_bus::fuzzing::{Frame, Position};
use pillion_envoy::XdsResources;
use pillion_envoy::fuzzing::{Frames, Resync, acknowledge};
use pillion_schemas::kinds::proxy::Xds;

/// Cuts the input into at most eight reads.
fn reads(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.chunks(bytes.len() / 8 + 1)
}

/// The input is what a NATS server sends. Where the reads end makes no difference.
pub(crate) fn nats(bytes: &[u8]) {
    assert_eq!(payloads(reads(bytes)), payloads([bytes].into_iter()));
}

fn payloads<'a>(reads: impl Iterator<Item = &'a [u8]>) -> Vec<Vec<u8>> {
    let (mut buffer, mut all) = (BytesMut::new(), Vec::new());
    for read in reads {
        buffer.extend_from_slice(read);
        loop {
            match Frame::take(&mut buffer) {
                Ok(Some(Frame::Message { message, .. })) => {
                    Position::parse(message.reply.as_deref().unwrap_or_default());
                    all.push(message.payload.into());
                }
                Ok(Some(_)) => {}
                Ok(None) => break,
                Err(_) => return all,
            }
        }
    }
    all
}

/// The input is gRPC's frames, which are read both as Consul's responses and as Envoy's requests.
pub(crate) fn xds(bytes: &[u8]) {
    let mut awaited = XdsResources { listener_ports: [1, 2].into(), clusters: ["a".into()].into() };
    let (mut given, mut resync, mut passed) = (Frames::default(), Resync::default(), Frames::default());
    for read in reads(bytes) {
        given.push(read);
        passed.push(&resync.rewrite(read, usize::MAX).unwrap());
        while let Some(message) = given.next_message() {
            // The relay only adds to a request.
            assert!(passed.next_message().unwrap().starts_with(&message));
            for xds in [Xds::V2, Xds::V3] {
                let _ = acknowledge(xds, message.clone(), &mut awaited);
            }
        }
    }
    assert_eq!(passed.next_message(), None);
}
