//! The fuzz targets for the parsers that pillion wrote itself. A target fails by panicking.
//!
//! Start at [`target`]. `fuzz/run` drives the targets with libFuzzer, and the test below runs them on their seeds.

mod assertions;
mod documents;
mod environment;
mod images;
mod names;

pub fn target(name: &str) -> fn(&[u8]) {
    match name {
        "message" => documents::message,
        "file" => |bytes| documents::file("f", bytes),
        "hcl" => |bytes| documents::file("f.hcl", bytes),
        "name" => names::name,
        "layer" => images::layer,
        "image" => images::image,
        "certificate" => environment::certificate,
        "setting" => environment::setting,
        "host" => environment::host,
        _ => panic!("set FUZZ_TARGET to message, file, hcl, name, layer, image, certificate, setting or host"),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    #[test]
    fn the_seeds_pass_their_targets() {
        for name in ["message", "file", "name", "image", "setting", "host"] {
            for seed in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds").join(name)).unwrap() {
                super::target(name)(&fs::read(seed.unwrap().path()).unwrap());
            }
        }
    }
}
