//! Container images, built in memory.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tar::{EntryType, Header};

/// The start of a program for `amd64`, `arm64` or `arm`.
pub fn elf(architecture: &str) -> Vec<u8> {
    let (class, machine) = match architecture {
        "amd64" => (2, 62),
        "arm64" => (2, 183),
        _ => (1, 40),
    };
    [&b"\x7fELF"[..], &[class, 1, 1], &[0; 9], &[2, 0, machine, 0], &[0; 44]].concat()
}

pub struct Layer(tar::Builder<Vec<u8>>);

impl Default for Layer {
    fn default() -> Self {
        Self(tar::Builder::new(Vec::new()))
    }
}

impl Layer {
    pub fn header(kind: EntryType, size: u64) -> Header {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(0o755);
        header.set_size(size);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        header
    }

    /// An executable file.
    pub fn file(mut self, path: &str, contents: impl AsRef<[u8]>) -> Self {
        let contents = contents.as_ref();
        self.0.append_data(&mut Self::header(EntryType::Regular, contents.len() as u64), path, contents).unwrap();
        self
    }

    /// Programs of this machine's, each with its path in the image, and the libraries that they load.
    pub fn programs(self, programs: &[(&str, &Path)]) -> Self {
        let linked = Command::new("ldd").args(programs.iter().map(|(_, original)| original)).output().unwrap().stdout;
        let linked = String::from_utf8(linked).unwrap();
        let libraries = linked.split_whitespace().filter(|word| word.starts_with('/') && !word.ends_with(':'));
        let files =
            BTreeMap::from_iter(libraries.map(|path| (&path[1..], path.as_ref())).chain(programs.iter().copied()));
        files.into_iter().fold(self, |layer, (path, from)| layer.file(path, std::fs::read(from).unwrap()))
    }

    pub fn link(mut self, kind: EntryType, path: &str, target: &str) -> Self {
        self.0.append_link(&mut Self::header(kind, 0), path, target).unwrap();
        self
    }

    pub fn plain(self) -> Vec<u8> {
        self.0.into_inner().unwrap()
    }

    pub fn gzip(self) -> Vec<u8> {
        gzip(&self.plain())
    }
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[derive(Clone)]
pub struct Image {
    /// What it claims to be, such as `linux/arm/v7`.
    pub platform: String,
    /// From the bottom up.
    pub layers: Vec<Vec<u8>>,
    pub config: Value,
}

impl Image {
    /// It starts `envoy` directly.
    pub fn of(platform: &str, layers: impl IntoIterator<Item = Vec<u8>>) -> Self {
        Self {
            platform: platform.into(),
            layers: layers.into_iter().collect(),
            config: json!({"Entrypoint": ["envoy"]}),
        }
    }

    /// Laid out like Envoy's own: a base for the claimed platform, `su-exec` and Envoy for `architecture`, and an entry script.
    pub fn standard(platform: &str, architecture: &str, version: &str) -> Self {
        let layers = [
            Layer::default().file("usr/bin/sh", elf(platform.split('/').nth(1).unwrap())).link(
                EntryType::Symlink,
                "bin",
                "usr/bin",
            ),
            Layer::default()
                .file("usr/local/bin/envoy", [elf(architecture), version.into()].concat())
                .file("usr/local/bin/su-exec", elf(architecture)),
            Layer::default().file("docker-entrypoint.sh", "#!/bin/sh\nexec su-exec envoy \"$@\"\n"),
        ];
        let config = json!({"Entrypoint": ["/docker-entrypoint.sh"], "Cmd": ["envoy", "-c", "/etc/envoy/envoy.yaml"]});
        Self { config, ..Self::of(platform, layers.map(Layer::gzip)) }
    }

    /// One that Docker can run on this machine. Its `envoy` is the shell, which waits for SIGTERM whatever the arguments.
    pub fn idler(platform: &str) -> Self {
        let layer = Layer::default()
            .programs(&[("usr/bin/envoy", "/bin/sh".as_ref()), ("usr/bin/sleep", "/bin/sleep".as_ref())]);
        let config = json!({"Entrypoint": ["envoy", "-c", "trap exit TERM; sleep 3600 & wait"]});
        Self { config, ..Self::of(platform, [layer.plain()]) }
    }

    pub fn label(&self) -> Value {
        ["os", "architecture", "variant"].into_iter().zip(self.platform.split('/')).collect()
    }
}
