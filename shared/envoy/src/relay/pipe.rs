//! Copies the bytes of one HTTP/2 stream to another. It reads no more until the last bytes have been taken.

use std::collections::VecDeque;
use std::future::poll_fn;

use bytes::Bytes;
use h2::{RecvStream, SendStream};

use crate::grpc::receive;

pub(super) enum Broken {
    Source,
    Sink,
}

pub(super) struct Pipe {
    pub(super) source: RecvStream,
    /// These are sent before anything more is read.
    pub(super) unsent: VecDeque<Bytes>,
}

impl Pipe {
    /// Copies until the source ends. All that it reads goes through `filter`, which can refuse it. It may be dropped
    /// and called again, and then loses nothing.
    pub(super) async fn copy_to(
        &mut self,
        sink: &mut SendStream<Bytes>,
        mut filter: impl FnMut(Bytes) -> Option<Bytes>,
    ) -> Result<(), Broken> {
        loop {
            while let Some(next) = self.unsent.front_mut() {
                send_some(sink, next).await.ok_or(Broken::Sink)?;
                if next.is_empty() {
                    self.unsent.pop_front();
                }
            }
            let Some(data) = receive(&mut self.source).await.map_err(|_| Broken::Source)? else { return Ok(()) };
            self.unsent.extend(Some(filter(data).ok_or(Broken::Source)?).filter(|data| !data.is_empty()));
        }
    }
}

/// Takes from `data` as much as the sink has room for.
async fn send_some(sink: &mut SendStream<Bytes>, data: &mut Bytes) -> Option<()> {
    sink.reserve_capacity(data.len());
    while sink.capacity() == 0 {
        poll_fn(|context| sink.poll_capacity(context)).await?.ok()?;
    }
    let taken = data.split_to(sink.capacity().min(data.len()));
    sink.send_data(taken, false).ok()
}
