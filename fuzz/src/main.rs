//! One program for all targets, of which `FUZZ_TARGET` names one. A find is a panic, a hang or a gigabyte of memory.
#![no_main]

mod documents;
mod images;
mod names;
mod surroundings;

/// Compiles in parsers from their source, since their own crates keep them private.
macro_rules! borrow {
    ($($name:ident = $path:literal,)*) => {$(
        #[allow(dead_code)]
        #[path = $path]
        mod $name;
    )*};
}

borrow! {
    auth = "../../shared/oci/src/auth.rs",
    certificate = "../../shared/tls/src/certificate.rs",
    envoy_settings = "../../shared/envoy/src/bootstrap/settings.rs",
    expiry = "../../shared/tls/src/expiry.rs",
    hcl = "../../shared/files/src/hcl/mod.rs",
    layer = "../../shared/oci/src/layer.rs",
    manifest = "../../shared/oci/src/manifest.rs",
    mounts = "../../shared/runtime/src/mounts.rs",
    networks = "../../services/node/src/host/networks.rs",
    parallel = "../../shared/files/src/parallel.rs",
    parse = "../../shared/files/src/parse.rs",
    plain = "../../shared/files/src/plain.rs",
    programs = "../../shared/oci/src/programs.rs",
    rootfs = "../../shared/oci/src/rootfs.rs",
}

use std::fmt::Display;
use std::sync::LazyLock;

use images::{Error, Verdict};

static TARGET: LazyLock<fn(&[u8])> = LazyLock::new(|| match std::env::var("FUZZ_TARGET").as_deref() {
    Ok("message") => documents::message,
    Ok("file") => |bytes| documents::file("f", bytes),
    Ok("hcl") => |bytes| documents::file("f.hcl", bytes),
    Ok("yaml") => documents::yaml,
    Ok("name") => names::name,
    Ok("layer") => images::layer,
    Ok("image") => images::image,
    Ok("certificate") => surroundings::certificate,
    Ok("setting") => surroundings::setting,
    Ok("host") => surroundings::host,
    _ => panic!("set FUZZ_TARGET to message, file, hcl, yaml, name, layer, image, certificate, setting or host"),
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| TARGET(bytes));

fn assert_one_line(error: impl Display) {
    let text = error.to_string();
    assert!(!text.is_empty() && !text.contains(char::is_control), "{text:?}");
}
