//! Turning the bytes of a file that a person saved into text.

use std::io;
use std::path::Path;

/// Decodes UTF-8, or UTF-16 that starts with a byte order mark. The mark is not part of the result.
pub fn decode(bytes: &[u8]) -> io::Result<String> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let problem = if text.contains('\0') {
        // In UTF-16 every ASCII character has a zero byte, which UTF-8 reads as NUL.
        "it holds NUL characters, as DER or UTF-16 with no byte order mark does; save it as text in UTF-8".into()
    } else if is_malformed {
        format!("it is not valid {}; save it as UTF-8", encoding.name())
    } else {
        return Ok(text.into_owned());
    };
    Err(io::Error::new(io::ErrorKind::InvalidData, problem))
}

/// Does what [`decode`] does, but replaces what is malformed. It is for a file whose comments may be in any encoding,
/// and whose other lines are ASCII.
pub fn decode_lossy(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.into_owned()
}

/// Reads a whole file with [`decode`].
pub fn read(path: impl AsRef<Path>) -> io::Result<String> {
    decode(&std::fs::read(path)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_byte_order_mark_chooses_the_encoding() {
        for bytes in [&b"a\xc3\xa9"[..], b"\xef\xbb\xbfa\xc3\xa9", b"\xff\xfea\0\xe9\0", b"\xfe\xff\0a\0\xe9"] {
            assert_eq!(decode(bytes).unwrap(), "aé");
        }
    }

    #[test]
    fn malformed_bytes_are_refused_with_the_fix() {
        assert_eq!(decode(b"a\xe9").unwrap_err().to_string(), "it is not valid UTF-8; save it as UTF-8");
        assert_eq!(decode(b"\xff\xfea").unwrap_err().to_string(), "it is not valid UTF-16LE; save it as UTF-8");
    }

    #[test]
    fn nul_is_refused_so_that_it_ends_up_in_no_secret() {
        assert!(decode(b"a\0b\0").unwrap_err().to_string().contains("UTF-16 with no byte order mark"));
    }
}
