//! Fuzzes what a registry sends.

use std::sync::Arc;

use pillion_oci::fuzzing::*;
use tar::{EntryType, Header};

/// The input is a tar, plain or compressed. Checksums are put right, or hardly any changed header would be read.
pub(crate) fn layer(bytes: &[u8]) {
    let mut bytes = bytes.to_vec();
    for block in bytes.as_chunks_mut::<512>().0.iter_mut().filter(|block| block[257..].starts_with(b"ustar")) {
        let mut header = Header::from_byte_slice(block).clone();
        header.set_cksum();
        *block = *header.as_bytes();
    }
    assert!(list(&bytes[..]).map_or(0, |listing| listing.weight()) <= MAX_WEIGHT);
}

/// The input is a manifest or a configuration, and then layers from the top down, with an empty line after each.
pub(crate) fn image(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let (document, layers) = text.split_once("\n\n").unwrap_or((&text, ""));
    let node = ImagePlatform::from(&"linux/arm64".parse().unwrap());
    if let Ok(Manifest::Index { manifests }) = serde_json::from_str(document) {
        assert!(node.choose(&manifests).len() <= 4 && !describe_platforms(&manifests).is_empty());
    }
    let Ok(Configuration { platform, config: Some(launch) }) = serde_json::from_str(document) else { return };
    assert!(platform.runs(&platform));
    let layers: Vec<_> = layers.split("\n\n").take(8).filter_map(layer_from_lines).map(Arc::new).collect();
    for judge in [judge_envoy as Judge, judge_entry_point] {
        let from = |layers, whole| judge(&Rootfs::new(layers, whole), &launch, &platform.architecture);
        let verdict = match from(&layers, true) {
            Ok(verdict) => Some(verdict),
            Err(Undecided::Unreadable(_)) => None,
            Err(Undecided::TooManySteps) => continue,
            Err(Undecided::ReadMore) => panic!("it asks for a layer below the last"),
        };
        // Stopping early must not change the verdict. It is allowed to only by what is in an sbin, which is not awaited.
        for read in (0..layers.len()).filter(|_| !text.contains("sbin")) {
            assert!(from(&layers[..read], false).ok().is_none_or(|early| Some(early) == verdict));
        }
    }
}

/// Each line is a tar's letter for a type, a path, a space, and a link's target or a file's contents.
fn layer_from_lines(lines: &str) -> Option<Listing> {
    let mut tar = tar::Builder::new(Vec::new());
    for line in lines.lines() {
        let (path, rest) = line.get(1..)?.split_once(' ')?;
        let mut header = Header::new_gnu();
        header.set_entry_type(EntryType::new(line.as_bytes()[0]));
        header.set_mode(if rest.is_empty() { 0o644 } else { 0o755 });
        header.set_size(rest.len() as u64);
        let fields = header.as_old_mut();
        fields.name.iter_mut().zip(path.bytes()).for_each(|(place, byte)| *place = byte);
        fields.linkname.iter_mut().zip(rest.bytes()).for_each(|(place, byte)| *place = byte);
        header.set_cksum();
        tar.append(&header, rest.as_bytes()).ok()?;
    }
    list(&tar.into_inner().ok()?[..]).ok()
}
