//! Files as people save them: YAML, JSON and Consul's HCL, in UTF-8 or UTF-16.
#![doc(hidden)]

mod hcl;
mod lines;
mod parallel;
mod parse;
mod plain;

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use pillion_schemas::Invalid;
use serde_json::Value;

const MAX_BYTES: u64 = 64 << 20;

pub struct File {
    /// For messages.
    pub path: PathBuf,
    text: String,
    documents: Vec<Value>,
}

/// A document, or an item of a document that is a list.
pub struct Item<'a> {
    pub value: &'a Value,
    pub file: &'a File,
    document: usize,
    position: Option<usize>,
}

impl File {
    /// Reads a file, or for `-`, standard input. The error names the file.
    pub fn open(path: &Path) -> Result<Self, String> {
        let (path, bytes) = match path.to_str() {
            Some("-") => (Path::new("<stdin>"), read(io::stdin())),
            _ => (path, std::fs::File::open(path).and_then(read)),
        };
        Self::new(path, &bytes.map_err(|error| format!("{}: {error}", path.display()))?)
    }

    /// `path` only names the contents, and tells their format if it has an extension.
    pub fn new(path: &Path, bytes: &[u8]) -> Result<Self, String> {
        let parsed = parse::text(bytes).and_then(|text| {
            let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
            Ok(Self { path: path.into(), documents: parse::documents(&text, &extension)?, text })
        });
        parsed.map_err(|problem| format!("{}: {problem}", path.display()))
    }

    pub fn items(&self) -> impl Iterator<Item = Item<'_>> {
        self.documents.iter().enumerate().flat_map(move |(document, whole)| {
            let items = whole.as_array().map_or(std::slice::from_ref(whole), Vec::as_slice).iter().enumerate();
            items.map(move |(at, value)| Item { value, file: self, document, position: whole.is_array().then_some(at) })
        })
    }

    /// Each item with what `check` says of it. A large file's items are checked on several cores.
    pub fn checked<R: Send>(&self, check: impl Fn(&Value) -> R + Sync) -> impl Iterator<Item = (Item<'_>, R)> {
        let values: Vec<_> = self.items().map(|item| item.value).collect();
        let shares: Vec<_> = values.chunks(values.len() / parallel::shares(values.len(), 200) + 1).collect();
        let results = parallel::each(&shares, |share| Vec::from_iter(share.iter().copied().map(&check)));
        self.items().zip(results.into_iter().flatten())
    }
}

impl Item<'_> {
    /// The problem, with its file and line. It parses the file again.
    pub fn place(&self, invalid: &Invalid) -> String {
        let path = self.position.map_or_else(|| invalid.path().into(), |at| format!("[{at}].{}", invalid.path()));
        let line = lines::find(&self.file.text, self.document, &path).map_or(String::new(), |line| format!(":{line}"));
        format!("{}{line}: {invalid}", self.file.path.display())
    }
}

fn read(source: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match source.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 {
        ..=MAX_BYTES => Ok(bytes),
        _ => Err(io::Error::other("it is over the limit of 64 MiB; split it")),
    }
}
