//! From untrusted bytes to typed values, in two stages: a bounded tree, then the type.

mod tree;
mod typed;

use std::fmt;

use serde::de::DeserializeSeed;
use serde_json::Value;

pub use tree::Tree;
pub use typed::typed;

/// A message may have this many bytes.
pub const MAX_BYTES: usize = 256 * 1024;
/// A message may have this many levels of lists and maps.
pub const MAX_DEPTH: usize = 32;

/// Why a message or file is refused. It never repeats a value that could be a secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Invalid {
    path: String,
    problem: String,
}

impl Invalid {
    pub fn new(problem: impl Into<String>) -> Self {
        Self { path: String::new(), problem: problem.into() }
    }

    pub fn unless(valid: bool, problem: impl FnOnce() -> String) -> Result<(), Self> {
        if valid { Ok(()) } else { Err(Self::new(problem())) }
    }

    /// Places the problem inside `field`.
    pub fn within(mut self, field: impl fmt::Display) -> Self {
        self.path = if self.path.is_empty() { field.to_string() } else { format!("{field}.{}", self.path) };
        self
    }

    /// Undoes [`Self::within`], if the problem is inside `field`.
    pub fn out_of(mut self, field: &str) -> Self {
        self.path = self.path.strip_prefix(field).unwrap_or(&self.path).trim_start_matches('.').into();
        self
    }

    /// Says where the problem lies, such as `spec.services[0].Port`. The path is empty for the whole message.
    pub fn path(&self) -> &str {
        &self.path
    }
}

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.path.is_empty() {
            write!(f, "{}: ", crate::text::one_line(&self.path, 120))?;
        }
        f.write_str(&self.problem)
    }
}

impl std::error::Error for Invalid {}

/// Reads a JSON or MessagePack body. The first byte tells them apart.
pub fn tree(body: &[u8]) -> Result<Value, Invalid> {
    Invalid::unless(body.len() <= MAX_BYTES, || {
        format!("the message is {} bytes, over the limit of 256 KiB", body.len())
    })?;
    let text = body.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(body).trim_ascii_start();
    match (body.first(), text.first()) {
        (Some(0x80..=0x8f | 0xde | 0xdf), _) => message_pack(body),
        (_, Some(b'{')) => json(text),
        (_, None) => Err(Invalid::new(r#"the message is empty; to delete, send {"deleted": true}"#)),
        _ => Err(Invalid::new("the message is neither a JSON object nor a MessagePack map")),
    }
}

/// Refuses a message that is still at hand as a tree, if [`tree`] would refuse its bytes.
pub fn check_limits(body: &[u8], value: &Value) -> Result<(), Invalid> {
    fn depth(value: &Value) -> usize {
        match value {
            Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
            Value::Object(map) => 1 + map.values().map(depth).max().unwrap_or(0),
            _ => 0,
        }
    }
    if body.len() <= MAX_BYTES && depth(value) <= MAX_DEPTH { Ok(()) } else { tree(body).map(drop) }
}

fn json(body: &[u8]) -> Result<Value, Invalid> {
    let mut reader = serde_json::Deserializer::from_slice(body);
    let value = tree::Level::TOP.deserialize(&mut reader).and_then(|value| reader.end().map(|()| value));
    value.map_err(|error| Invalid::new(format!("bad JSON: {error}")))
}

fn message_pack(mut body: &[u8]) -> Result<Value, Invalid> {
    use rmp_serde::decode::Error;
    let value = tree::Level::TOP.deserialize(&mut rmp_serde::Deserializer::new(&mut body));
    let problem = match value {
        Ok(value) if body.is_empty() => return Ok(value),
        Ok(_) => format!("{} bytes follow the end of the map", body.len()),
        Err(Error::InvalidMarkerRead(_) | Error::InvalidDataRead(_)) => "it is cut short".into(),
        Err(error) => error.to_string(),
    };
    Err(Invalid::new(format!("bad MessagePack: {problem}")))
}
