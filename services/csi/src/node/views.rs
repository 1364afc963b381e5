//! Translates the node's paths for a plugin that sees them elsewhere, as one in a container of Nomad's does.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use pillion_schemas::Segment;

#[derive(Clone)]
pub(crate) struct PluginPath {
    pub(super) plugin: Segment,
    pub(super) on_node: PathBuf,
    in_plugin: PathBuf,
}

impl FromStr for PluginPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = text.split_once('=').and_then(|(id, paths)| Some((id, paths.rsplit_once(':')?)));
        let parts = parts.filter(|(_, (on_node, in_plugin))| on_node.starts_with('/') && in_plugin.starts_with('/'));
        let (id, (on_node, in_plugin)) = parts.ok_or("expected ID=/DIR:/PLUGIN_DIR, with absolute paths")?;
        let plugin = id.parse().map_err(|invalid| format!("the id {invalid}"))?;
        Ok(Self { plugin, on_node: on_node.into(), in_plugin: in_plugin.into() })
    }
}

/// The deepest directory that holds the path decides. A path in none of them is the same for both.
pub(super) fn as_plugin_sees(mappings: &[PluginPath], path: &str) -> String {
    let within = mappings.iter().filter_map(|it| Some((it, Path::new(path).strip_prefix(&it.on_node).ok()?)));
    match within.min_by_key(|(_, rest)| rest.as_os_str().len()) {
        Some((mapping, rest)) => mapping.in_plugin.join(rest).display().to_string(),
        None => path.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_deepest_whole_directory_decides() {
        let mappings = ["p=/opt/csi:/local/csi", "p=/opt/csi/staging/:/s"].map(|text| text.parse().unwrap());
        let seen = ["/opt/csi/a", "/opt/csi/staging/b", "/opt/csi-2/c"].map(|path| as_plugin_sees(&mappings, path));
        assert_eq!(seen, ["/local/csi/a", "/s/b", "/opt/csi-2/c"]);
    }
}
