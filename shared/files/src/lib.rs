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

use parse::{Document, Keep};

const MAX_BYTES: u64 = 64 << 20;

/// A file, and what was kept of each of its items.
pub struct File<T = Value> {
    /// For messages.
    pub path: PathBuf,
    text: String,
    items: Vec<(Position, T)>,
}

#[derive(Clone, Copy)]
struct Position {
    document: usize,
    in_list: Option<usize>,
}

/// A document, or an item of a document that is a list.
pub struct Item<'a, T> {
    pub value: T,
    pub origin: Origin<'a>,
}

pub struct Origin<'a> {
    pub path: &'a Path,
    text: &'a str,
    position: Position,
}

impl File {
    /// Reads a file, or for `-`, standard input. The error names the file.
    pub fn open(path: &Path) -> Result<Self, String> {
        Self::open_with(path, |item| item)
    }

    /// `path` only names the contents, and tells their format if it has an extension.
    pub fn new(path: &Path, bytes: &[u8]) -> Result<Self, String> {
        Self::parse(path, bytes, &|item| item)
    }
}

impl<T: Send> File<T> {
    /// Keeps only what `keep` makes of each item. It may run on several cores, and twice for an item.
    pub fn open_with(path: &Path, keep: impl Fn(Value) -> T + Sync) -> Result<Self, String> {
        let (path, bytes) = match path.to_str() {
            Some("-") => (Path::new("<stdin>"), read(io::stdin())),
            _ => (path, std::fs::File::open(path).and_then(read)),
        };
        Self::parse(path, &bytes.map_err(|error| format!("{}: {error}", path.display()))?, &keep)
    }

    fn parse(path: &Path, bytes: &[u8], keep: Keep<'_, T>) -> Result<Self, String> {
        let named = |problem| format!("{}: {problem}", path.display());
        let text = parse::text(bytes).map_err(named)?;
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let mut items = Vec::new();
        for (document, parsed) in parse::documents(&text, &extension, keep).map_err(named)?.into_iter().enumerate() {
            let at = |in_list| Position { document, in_list };
            match parsed {
                Document::One(item) => items.push((at(None), item)),
                Document::List(list) => items.extend((0..).map(|index| at(Some(index))).zip(list)),
            }
        }
        Ok(Self { path: path.into(), text, items })
    }

    pub fn items(&self) -> impl Iterator<Item = Item<'_, &T>> {
        let origin = |position| Origin { path: &self.path, text: &self.text, position };
        self.items.iter().map(move |(position, value)| Item { value, origin: origin(*position) })
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Item<'_, T>> {
        let (path, text) = (&self.path, &self.text);
        self.items.drain(..).map(move |(position, value)| Item { value, origin: Origin { path, text, position } })
    }
}

impl Origin<'_> {
    /// The problem, with its file and line. It parses the file again.
    pub fn place(&self, invalid: &Invalid) -> String {
        let Position { document, in_list } = self.position;
        let path = in_list.map_or_else(|| invalid.path().into(), |at| format!("[{at}].{}", invalid.path()));
        let line = lines::find(self.text, document, &path).map_or(String::new(), |line| format!(":{line}"));
        format!("{}{line}: {invalid}", self.path.display())
    }
}

fn read(source: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match source.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 {
        ..=MAX_BYTES => Ok(bytes),
        _ => Err(io::Error::other("it is over the limit of 64 MiB; split it")),
    }
}
