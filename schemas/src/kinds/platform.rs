//! Platforms, under the names that container images use.

use crate::Invalid;
use crate::key::checked_string;
use crate::text::quote;

checked_string!(
    /// `os/architecture`, or `os/architecture/variant`.
    Platform,
    |text| {
        let part = |part: &str| (1..=16).contains(&part.len()) && part.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit());
        Invalid::unless(matches!(text.split('/').count(), 2 | 3) && text.split('/').all(part), || {
            format!("{} is not a platform such as `linux/arm64` or `linux/arm/v7`", quote(text))
        })?;
        let architecture = text.split('/').nth(1).unwrap_or_default();
        let usual = [("aarch64", "arm64"), ("armv7l", "arm/v7"), ("armv6l", "arm/v6"), ("armhf", "arm/v7"), ("i386", "386"), ("i686", "386"), ("x64", "amd64")];
        match usual.into_iter().find(|(name, _)| *name == architecture) {
            Some((_, name)) => Err(Invalid::new(format!("images call {} `linux/{name}`", quote(text)))),
            None => Ok(()),
        }
    }
);

impl Platform {
    /// [`Self::architecture_of_elf`] needs this many bytes of a file.
    pub const ELF_HEADER: usize = 20;

    /// Names the architecture that a program is built for, or `unknown` for a rare one. Returns `None` if it is not ELF.
    pub fn architecture_of_elf(header: &[u8]) -> Option<&'static str> {
        let [0x7f, b'E', b'L', b'F', class, order, .., low, high] = *header.first_chunk::<{ Self::ELF_HEADER }>()?
        else {
            return None;
        };
        let (wide, little) = (class == 2, order == 1);
        let machine = if little { u16::from_le_bytes([low, high]) } else { u16::from_be_bytes([low, high]) };
        Some(match (machine, wide, little) {
            (62, true, true) => "amd64",
            (183, true, true) => "arm64",
            (40, false, true) => "arm",
            (3, false, true) => "386",
            (21, true, true) => "ppc64le",
            (22, true, false) => "s390x",
            (243, true, true) => "riscv64",
            (258, true, true) => "loong64",
            _ => "unknown",
        })
    }
}
