//! Editing an encoded protobuf message. Decoding it into a type would lose every field that the type leaves out.

use anyhow::ensure;
use prost::encoding::{self, DecodeContext, WireType};

/// Replaces each embedded message in the field `from` with what `rewrite` makes of it, in the field `to`.
/// All other fields are kept as they are.
pub(super) fn replace_field(
    message: &[u8],
    from: u32,
    to: u32,
    rewrite: impl Fn(&[u8]) -> anyhow::Result<Vec<u8>>,
) -> anyhow::Result<Vec<u8>> {
    let mut edited = Vec::new();
    let mut rest = message;
    while !rest.is_empty() {
        let field = rest;
        let (number, wire_type) = encoding::decode_key(&mut rest)?;
        if number == from {
            ensure!(wire_type == WireType::LengthDelimited, "field {from} is not a message");
            let mut value = Vec::new();
            encoding::bytes::merge(wire_type, &mut value, &mut rest, DecodeContext::default())?;
            encoding::bytes::encode(to, &rewrite(&value)?, &mut edited);
        } else {
            encoding::skip_field(wire_type, number, &mut rest, DecodeContext::default())?;
            edited.extend_from_slice(&field[..field.len() - rest.len()]);
        }
    }
    Ok(edited)
}
