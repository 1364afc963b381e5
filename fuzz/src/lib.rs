//! The fuzz targets for the parsers that pillion wrote itself. A target fails by panicking.
//!
//! Start at `TARGETS`. `fuzz/run` drives the targets with libFuzzer, and the test below runs them on their seeds.

mod assertions;
mod documents;
mod entries;
mod environment;
mod images;
mod names;
mod secrets;
mod streams;

pub type Target = fn(&[u8]);

/// `fuzz/run` has these names too.
const TARGETS: &[(&str, Target)] = &[
    ("message", documents::message),
    ("file", |bytes| documents::file("f", bytes)),
    ("hcl", |bytes| documents::file("f.hcl", bytes)),
    ("definition", documents::definition),
    ("import", entries::import),
    ("entry", entries::entry),
    ("name", names::name),
    ("layer", images::layer),
    ("image", images::image),
    ("certificate", environment::certificate),
    ("setting", environment::setting),
    ("host", environment::host),
    ("workload", environment::workload),
    ("credentials", secrets::credentials),
    ("bootstrap", secrets::bootstrap),
    ("answer", secrets::answer),
    ("nats", streams::nats),
    ("xds", streams::xds),
];

pub fn target(name: &str) -> Target {
    let names = Vec::from_iter(TARGETS.iter().map(|(name, _)| *name));
    let found = TARGETS.iter().find(|(known, _)| *known == name);
    found.unwrap_or_else(|| panic!("set FUZZ_TARGET to one of {}", names.join(", "))).1
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    #[test]
    fn the_seeds_pass_their_targets() {
        let all = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds")).unwrap().map(Result::unwrap);
        for directory in all.filter(|entry| entry.path().is_dir()) {
            let target = super::target(directory.file_name().to_str().unwrap());
            for seed in fs::read_dir(directory.path()).unwrap() {
                target(&fs::read(seed.unwrap().path()).unwrap());
            }
        }
    }
}
