//! The envelope of every private record: MessagePack with named fields, a format version and a checksum.

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use super::StoreError;

const FORMAT: u32 = 1;
/// The last field begins with its name and the mark of a 64-bit number. The number covers every byte before this.
const SUM: &[u8] = b"\xa3sum\xcf";
/// A record that has no checksum begins like this. One with three fields must not pass for that if [`SUM`] is damaged.
const TWO_FIELDS: &[u8] = b"\x82";

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    value: T,
}

pub(crate) fn encode<T: Serialize>(value: &T) -> Result<Vec<u8>, StoreError> {
    let mut bytes = rmp_serde::to_vec_named(&Versioned { format: FORMAT, value })
        .map_err(|error| StoreError::Format(error.to_string()))?;
    // The first byte counts the fields.
    bytes[0] += 1;
    let sum = pillion_schemas::digest(&bytes);
    bytes.extend(SUM.iter().chain(&sum.to_be_bytes()));
    Ok(bytes)
}

/// Records of the first release have no checksum, so only damage to their shape shows.
pub(super) fn is_intact(bytes: &[u8]) -> bool {
    match bytes.split_last_chunk().and_then(|(rest, sum)| Some((rest.strip_suffix(SUM)?, sum))) {
        Some((covered, sum)) => pillion_schemas::digest(covered) == u64::from_be_bytes(*sum),
        None => bytes.starts_with(TWO_FIELDS) && rmp_serde::from_slice::<Versioned<IgnoredAny>>(bytes).is_ok(),
    }
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, StoreError> {
    let problem = match rmp_serde::from_slice::<Versioned<T>>(bytes) {
        Ok(Versioned { format: FORMAT, value }) => return Ok(value),
        Ok(_) => String::new(),
        Err(error) => error.to_string(),
    };
    let has_sum = bytes.split_last_chunk::<8>().is_some_and(|(rest, _)| rest.ends_with(SUM));
    Err(match rmp_serde::from_slice::<Versioned<IgnoredAny>>(bytes) {
        Ok(Versioned { format, .. }) if format != FORMAT => {
            StoreError::Format(format!("it has format {format}, and this version reads {FORMAT}"))
        }
        _ if has_sum => StoreError::Format(format!("it is from a newer pillion ({problem})")),
        _ => StoreError::Damaged,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_format_is_named_and_not_guessed_at() {
        let newer = rmp_serde::to_vec_named(&Versioned { format: 2, value: 7 }).unwrap();
        assert_eq!(decode::<u8>(&newer).unwrap_err().to_string(), "it has format 2, and this version reads 1");
        assert_eq!(decode::<u8>(&encode(&7).unwrap()).unwrap(), 7);
        assert!(decode::<u8>(b"").is_err());
    }

    #[test]
    fn every_flipped_bit_and_every_cut_shows() {
        let whole = encode(&("port", 8080_u16)).unwrap();
        assert!(is_intact(&whole) && (0..whole.len()).all(|length| !is_intact(&whole[..length])));
        for bit in 0..whole.len() * 8 {
            let mut flipped = whole.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(!is_intact(&flipped), "bit {bit}");
        }
    }
}
