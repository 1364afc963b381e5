//! The envelope of every private record: MessagePack with named fields, and a format version.

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use super::StoreError;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    value: T,
}

pub(crate) fn encode<T: Serialize>(value: &T) -> Result<Vec<u8>, StoreError> {
    rmp_serde::to_vec_named(&Versioned { format: FORMAT, value }).map_err(|error| StoreError::Format(error.to_string()))
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, StoreError> {
    let problem = match rmp_serde::from_slice::<Versioned<T>>(bytes) {
        Ok(Versioned { format: FORMAT, value }) => return Ok(value),
        Ok(_) => String::new(),
        Err(error) => error.to_string(),
    };
    Err(StoreError::Format(match rmp_serde::from_slice::<Versioned<IgnoredAny>>(bytes) {
        Ok(Versioned { format, .. }) if format != FORMAT => {
            format!("it has format {format}, and this version reads {FORMAT}")
        }
        _ => format!("it is damaged, or from a newer pillion ({problem})"),
    }))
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
}
