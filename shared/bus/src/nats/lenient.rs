//! A second, lenient connection, for a stored message that the client library cannot read.
//!
//! The server stores any header, but the library drops the connection on one that is malformed, such as a name with a
//! space. Every new snapshot would meet that message again. So a read of desired state that has died with its
//! connection is next made on a connection of its own, which forgives such things. That takes no further permission.

use std::collections::HashMap;
use std::io;

use async_nats::{Message, ServerAddr};
use bytes::BytesMut;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use super::frame::Frame;
use super::{Nats, TIMEOUT};
use crate::{Error, NatsArgs, Stream};

/// The reads that have begun and not ended well, each with the number of the connection on which it began.
#[derive(Default)]
pub(super) struct UnfinishedReads(Mutex<HashMap<String, u64>>);

impl Nats {
    /// Notes that a read of `what` begins, and opens a lenient connection if the last such read died.
    pub(super) async fn begin_read(&self, stream: Stream, what: &str) -> Result<Option<LenientConnection>, Error> {
        let now = self.current_session()?.number;
        if stream != Stream::Desired || *self.unfinished.0.lock().entry(what.into()).or_insert(now) == now {
            return Ok(None);
        }
        let mut failure = io::Error::from(io::ErrorKind::TimedOut);
        let pool = tokio::time::timeout(TIMEOUT, self.client.server_pool()).await.map_err(|_| Error::Disconnected)?;
        for server in pool.map_err(Error::other)? {
            match tokio::time::timeout(TIMEOUT, LenientConnection::open(&self.args, &server.addr)).await {
                Ok(Ok(lenient)) => return Ok(Some(lenient)),
                Ok(Err(error)) => failure = error,
                Err(_) => {}
            }
        }
        // It may have been an ordinary disconnect, so the usual way gets another try.
        self.end_read(stream, what, None);
        Err(Error::other(format_args!("cannot open a second connection, to get past a malformed header: {failure}")))
    }

    /// The next read goes the usual way, unless this one has met a malformed message.
    pub(super) fn end_read(&self, stream: Stream, what: &str, lenient: Option<&LenientConnection>) {
        if stream == Stream::Desired && !lenient.is_some_and(|lenient| lenient.met_malformed) {
            self.unfinished.0.lock().remove(what);
        }
    }
}

trait Socket: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Socket for T {}

/// A connection that has one subscription, and skips the headers that it cannot read.
pub(super) struct LenientConnection {
    socket: Box<dyn Socket>,
    buffer: BytesMut,
    met_malformed: bool,
}

impl LenientConnection {
    async fn open(args: &NatsArgs, server: &ServerAddr) -> io::Result<Self> {
        let socket = TcpStream::connect((server.host(), server.port())).await?;
        socket.set_nodelay(true)?;
        let mut lenient = Self { socket: Box::new(socket), buffer: BytesMut::new(), met_malformed: false };
        if args.tlsfirst {
            lenient = lenient.with_tls(args, server, true).await?;
        }
        let Frame::Info(info) = lenient.frame().await? else { return Err(io::Error::other("it is no NATS server")) };
        if !args.tlsfirst {
            lenient = lenient.with_tls(args, server, info.tls_required).await?;
        }
        let greeting = args.greeting(&info.nonce).map_err(io::Error::other)?;
        lenient.send(&format!("CONNECT {greeting}\r\nPING\r\n")).await?;
        while !matches!(lenient.frame().await?, Frame::Pong) {}
        Ok(lenient)
    }

    async fn with_tls(mut self, args: &NatsArgs, server: &ServerAddr, server_wants_it: bool) -> io::Result<Self> {
        if let Some(tls) = args.tls(server_wants_it).map_err(io::Error::other)? {
            let name = server.host().to_owned().try_into().map_err(io::Error::other)?;
            self.socket = Box::new(tls.connect(name, self.socket).await?);
        }
        Ok(self)
    }

    pub(super) async fn subscribe(&mut self, inbox: &str) -> Result<(), Error> {
        self.send(&format!("SUB {inbox} 1\r\n")).await.map_err(Error::other)
    }

    pub(super) async fn request(&mut self, subject: &str, inbox: &str) -> Result<Message, Error> {
        self.subscribe(inbox).await?;
        self.send(&format!("PUB {subject} {inbox} 0\r\n\r\n")).await.map_err(Error::other)?;
        tokio::time::timeout(TIMEOUT, self.next()).await.map_err(|_| Error::Timeout)?
    }

    pub(super) async fn next(&mut self) -> Result<Message, Error> {
        loop {
            if let Frame::Message { message, is_malformed } = self.frame().await.map_err(Error::other)? {
                self.met_malformed |= is_malformed;
                return Ok(*message);
            }
        }
    }

    async fn frame(&mut self) -> io::Result<Frame> {
        loop {
            match Frame::take(&mut self.buffer)? {
                Some(Frame::Ping) => self.send("PONG\r\n").await?,
                Some(frame) => return Ok(frame),
                None => {
                    self.buffer.reserve(1 << 16);
                    if self.socket.read_buf(&mut self.buffer).await? == 0 {
                        return Err(io::Error::other("the server closed the connection"));
                    }
                }
            }
        }
    }

    async fn send(&mut self, text: &str) -> io::Result<()> {
        self.socket.write_all(text.as_bytes()).await?;
        self.socket.flush().await
    }
}
