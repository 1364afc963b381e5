//! Names the directories in which a node stages and publishes volumes, so that either side can recognise a mount.

/// Volume ids are opaque and may hold slashes, and a plugin need not take a path over 128 bytes.
pub(crate) fn short_hash(text: &str) -> String {
    pillion_sys::sha256(text.as_bytes())[..24].into()
}

/// A claim's target ends with this, so that a claim which is pointed at another volume never gets an old mount's path.
pub(crate) fn target_suffix(volume_id: &str) -> String {
    format!("-{}", &short_hash(volume_id)[..8])
}

/// A claim's target begins with this. A claim's name has a dot and a hash has none, so the two cannot collide.
pub(crate) fn target_stem(claim: &str) -> String {
    if claim.len() <= 40 { claim.into() } else { short_hash(claim) }
}

pub(crate) fn is_target_of(claim: &str, path: &str) -> bool {
    path.rsplit_once('-').is_some_and(|(start, suffix)| {
        start.ends_with(&format!("/claims/{}", target_stem(claim))) && !suffix.contains('/')
    })
}

/// Checks whether a mount under a node's root is one of the volume's targets, or is at or below its staging path.
pub(crate) fn belongs_to_volume(volume_id: &str, path: &str) -> bool {
    path.contains(&format!("/staging/{}", short_hash(volume_id))) || path.ends_with(&target_suffix(volume_id))
}
