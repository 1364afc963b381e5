//! Has Consul send everything again, to an Envoy that has rejected something.
//!
//! Envoy applies a part of a response that it rejects, such as the removal of a listener, while both sides go on as if
//! it had applied none. Should that listener come back unchanged, Consul would never send it.

use bytes::Bytes;
use prost::Message;

use crate::grpc::{Frames, frame_of};
use crate::proto::DeltaDiscoveryRequest;

/// Rewrites the requests of a delta stream, so that Envoy claims to have no resource in its current version.
#[derive(Default)]
pub struct Resync(Frames);

impl Resync {
    /// Returns the requests that `data` completes, or `None` if one is longer than `limit`.
    pub fn rewrite(&mut self, data: &[u8], limit: usize) -> Option<Bytes> {
        self.0.push(data);
        let requests = std::iter::from_fn(|| self.0.next_message());
        let rewritten = Vec::from_iter(requests.map(|request| frame_of(&outdate(&request)))).concat();
        (self.0.pending() <= limit).then(|| rewritten.into())
    }
}

/// The names stay, so that Consul still removes what has gone. In protobuf, a later entry of a map replaces an earlier
/// one, so the request is only added to.
fn outdate(request: &[u8]) -> Vec<u8> {
    let mut versions = DeltaDiscoveryRequest::decode(request).unwrap_or_default().initial_resource_versions;
    versions.values_mut().for_each(|version| *version = "outdated".into());
    let more = DeltaDiscoveryRequest { initial_resource_versions: versions, ..Default::default() };
    [request, &more.encode_to_vec()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::grpc::frame;

    #[test]
    fn only_the_versions_change_wherever_the_bytes_are_cut() {
        let request = |version: &str| {
            let initial_resource_versions = [("db".into(), version.into())].into();
            DeltaDiscoveryRequest { type_url: "listeners".into(), initial_resource_versions, ..Default::default() }
        };
        let sent = [frame(request("1")), frame(request("2"))].concat();
        for cut in 0..sent.len() {
            let (mut resync, mut frames) = (Resync::default(), Frames::default());
            [&sent[..cut], &sent[cut..]].iter().for_each(|data| frames.push(&resync.rewrite(data, 100).unwrap()));
            let passed = std::iter::from_fn(|| frames.next_message());
            let decoded = passed.map(|message| DeltaDiscoveryRequest::decode(message).unwrap().encode_to_vec());
            assert_eq!(Vec::from_iter(decoded), [(); 2].map(|()| request("outdated").encode_to_vec()));
        }
        assert_eq!(Resync::default().rewrite(&sent[..9], 8), None);
    }
}
