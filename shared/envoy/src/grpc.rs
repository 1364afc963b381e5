//! The parts of gRPC that the probe and the relay need: its calls, its framing and its statuses.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use h2::RecvStream;
use h2::client::ResponseFuture;
use http::{HeaderMap, HeaderValue, Response};
use prost::Message;

pub(crate) const PERMISSION_DENIED: u32 = 7;
pub(crate) const RESOURCE_EXHAUSTED: u32 = 8;
pub(crate) const UNIMPLEMENTED: u32 = 12;
pub(crate) const UNAVAILABLE: u32 = 14;
pub(crate) const UNAUTHENTICATED: u32 = 16;

pub(crate) const CONTENT_TYPE: &str = "application/grpc";

/// Each message follows a byte that says whether it is compressed, and four that give its length.
const FRAME_HEADER: usize = 5;

pub(crate) enum FirstResponse {
    /// The server has begun to send messages. These are their first bytes, and the stream of the rest.
    Data(Bytes, RecvStream),
    Status {
        code: u32,
        message: String,
    },
    NotGrpc,
}

/// Waits for the first bytes of a message, or for the end of the stream.
pub(crate) async fn first_response(response: ResponseFuture) -> Result<FirstResponse, h2::Error> {
    let (head, mut body) = response.await?.into_parts();
    if !head.headers.get("content-type").is_some_and(|name| name.as_bytes().starts_with(CONTENT_TYPE.as_bytes())) {
        return Ok(FirstResponse::NotGrpc);
    }
    if let Some(status) = status_in(&head.headers) {
        return Ok(status);
    }
    while let Some(data) = receive(&mut body).await? {
        if !data.is_empty() {
            return Ok(FirstResponse::Data(data, body));
        }
    }
    Ok(body.trailers().await?.as_ref().and_then(status_in).unwrap_or(FirstResponse::NotGrpc))
}

/// Takes the next bytes of a stream, and lets the sender send as many more.
pub(crate) async fn receive(body: &mut RecvStream) -> Result<Option<Bytes>, h2::Error> {
    let Some(data) = body.data().await.transpose()? else { return Ok(None) };
    body.flow_control().release_capacity(data.len())?;
    Ok(Some(data))
}

fn status_in(headers: &HeaderMap) -> Option<FirstResponse> {
    let code = headers.get("grpc-status")?.to_str().ok()?.parse().ok()?;
    let encoded = headers.get("grpc-message").map_or(&[][..], |message| message.as_bytes());
    Some(FirstResponse::Status { code, message: percent_encoding::percent_decode(encoded).decode_utf8_lossy().into() })
}

pub(crate) fn response_head() -> Response<()> {
    let mut head = Response::new(());
    head.headers_mut().insert("content-type", HeaderValue::from_static(CONTENT_TYPE));
    head
}

/// Builds the headers that end a call. The `message` must need no escaping.
pub(crate) fn status(code: u32, message: &'static str) -> HeaderMap {
    let mut headers = HeaderMap::new();
    headers.insert("grpc-status", code.into());
    headers.insert("grpc-message", HeaderValue::from_static(message));
    headers
}

pub(crate) fn frame(message: impl Message) -> Bytes {
    frame_of(&message.encode_to_vec())
}

pub(crate) fn frame_of(encoded: &[u8]) -> Bytes {
    let mut frame = vec![0];
    frame.put_u32(encoded.len() as u32);
    frame.extend(encoded);
    frame.into()
}

/// Cuts the bytes of a stream into its messages.
#[derive(Default)]
pub struct Frames(BytesMut);

impl Frames {
    pub fn push(&mut self, data: &[u8]) {
        self.0.extend_from_slice(data);
    }

    /// Counts the bytes that are not yet a whole message.
    pub(crate) fn pending(&self) -> usize {
        self.0.len()
    }

    /// Takes the first message out, once all of it is there.
    pub fn next_message(&mut self) -> Option<Bytes> {
        let end = FRAME_HEADER + self.0.get(1..FRAME_HEADER)?.get_u32() as usize;
        if self.0.len() < end {
            return None;
        }
        // The last message takes the buffer along, so an idle stream holds none.
        let mut message = if self.0.len() == end { std::mem::take(&mut self.0) } else { self.0.split_to(end) };
        Some(message.split_off(FRAME_HEADER).freeze())
    }
}
