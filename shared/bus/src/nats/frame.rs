//! What a NATS server sends, read so that no stored message is an error. No I/O.

use std::io;

use async_nats::{HeaderMap, HeaderName, HeaderValue, Message, ServerInfo};
use bytes::BytesMut;

pub enum Frame {
    Info(Box<ServerInfo>),
    /// A message keeps those of its headers that can be read.
    Message {
        message: Box<Message>,
        is_malformed: bool,
    },
    Ping,
    Pong,
    Other,
}

impl Frame {
    /// Takes the first frame, if all of it is there.
    pub fn take(buffer: &mut BytesMut) -> io::Result<Option<Self>> {
        let Some(start) = buffer.windows(2).position(|pair| pair == b"\r\n").map(|end| end + 2) else {
            return Ok(None);
        };
        let line = String::from_utf8_lossy(&buffer[..start - 2]).into_owned();
        let size = |text: &str| text.parse::<u32>().map(|size| size as usize).map_err(io::Error::other);
        let words = Vec::from_iter(line.split(' ').filter(|word| !word.is_empty()));
        let (subject, reply, head, total) = match &words[..] {
            ["MSG", subject, _, reply @ .., total] => (*subject, reply.first(), 0, size(total)?),
            ["HMSG", subject, _, reply @ .., head, total] => (*subject, reply.first(), size(head)?, size(total)?),
            _ => {
                bytes::Buf::advance(buffer, start);
                return Self::without_body(&line).map(Some);
            }
        };
        if buffer.len() < start + total + 2 {
            return Ok(None);
        }
        let mut payload = buffer.split_to(start + total + 2).freeze().slice(start..start + total);
        let head = payload.split_to(head.min(total));
        let head = String::from_utf8_lossy(&head);
        let mut lines = head.lines().filter(|line| !line.is_empty());
        let version = lines.next().map_or(Some(""), |line| line.strip_prefix("NATS/1.0"));
        let code = version.and_then(|rest| rest.split_whitespace().next());
        let status = code.and_then(|code| code.parse().ok());
        let mut is_malformed =
            version.is_none() || code.is_some() != status.is_some() || !line.is_ascii() || !head.is_ascii();
        let mut headers = HeaderMap::new();
        for line in lines {
            match line.split_once(':').and_then(|(name, value)| Some((name.parse::<HeaderName>().ok()?, value))) {
                Some((name, value)) => headers.append(name, HeaderValue::from_lossy(value.trim())),
                None => is_malformed = true,
            }
        }
        let (subject, reply, headers) = (subject.into(), reply.map(|reply| (*reply).into()), Some(headers));
        let message = Message { subject, reply, payload, headers, status, description: None, length: total };
        Ok(Some(Self::Message { message: message.into(), is_malformed }))
    }

    fn without_body(line: &str) -> io::Result<Self> {
        match line.split_once(' ').unwrap_or((line, "")) {
            ("INFO", json) => Ok(Self::Info(serde_json::from_str(json)?)),
            ("PING", _) => Ok(Self::Ping),
            ("PONG", _) => Ok(Self::Pong),
            ("-ERR", complaint) => Err(io::Error::other(complaint)),
            _ => Ok(Self::Other),
        }
    }
}
