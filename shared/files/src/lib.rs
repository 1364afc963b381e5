//! Reads the YAML, JSON and HCL files that people give to pillion, and finds the line of a problem in them.
//!
//! Start at [`File`]. `parse` chooses the format and reads JSON and YAML, `hcl` reads Consul's HCL, and `lines` finds
//! the line of a field. `directory` finds the files below a directory, and `foreign` tells which are something else.
//! `total` bounds what many files may hold together.
#![doc(hidden)]

mod directory;
mod foreign;
mod hcl;
mod lines;
mod parse;
mod total;

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use pillion_schemas::Invalid;
use serde_json::Value;

pub use directory::{Found, search};
pub use total::Total;

const MAX_BYTES: u64 = 64 << 20;

/// A parsed file. It keeps its text, so that a problem found later can be given a line.
pub struct File {
    /// The name that messages give the file.
    pub path: PathBuf,
    text: String,
    documents: Vec<Value>,
    lines: lines::Lines,
}

/// An item is a document, or an element of a document that is a list.
pub struct Item<'a> {
    pub value: &'a Value,
    file: &'a File,
    document: usize,
    list_index: Option<usize>,
}

impl File {
    /// Reads a file, or standard input if the path is `-`. The error names the file.
    pub fn open(path: &Path) -> Result<Self, String> {
        Self::open_counted(path, &mut Total::default())
    }

    /// Does what [`Self::open`] does, and adds the file to `total`.
    pub fn open_counted(path: &Path, total: &mut Total) -> Result<Self, String> {
        let (path, bytes) = Self::read(path)?;
        Self::parse(path, &bytes, total)
    }

    /// Does what [`Self::open_counted`] does, but gives `None` for a file that fails and is plainly something else.
    pub fn open_unless_foreign(path: &Path, total: &mut Total) -> Result<Option<Self>, String> {
        let (path, bytes) = Self::read(path)?;
        match Self::parse(path, &bytes, total) {
            Err(_) if parse::text(&bytes).is_ok_and(|text| foreign::is_foreign_text(&text)) => Ok(None),
            parsed => parsed.map(Some),
        }
    }

    fn read(path: &Path) -> Result<(&Path, Vec<u8>), String> {
        let (path, bytes) = match path.to_str() {
            Some("-") => (Path::new("<stdin>"), read(io::stdin())),
            _ => (path, std::fs::File::open(path).and_then(read)),
        };
        Ok((path, bytes.map_err(|error| format!("{}: {error}", path.display()))?))
    }

    /// Parses `bytes`. The path only names them in messages, and tells their format if it has an extension.
    pub fn new(path: &Path, bytes: &[u8]) -> Result<Self, String> {
        Self::parse(path, bytes, &mut Total::default())
    }

    fn parse(path: &Path, bytes: &[u8], total: &mut Total) -> Result<Self, String> {
        let named = |problem| format!("{}: {problem}", path.display());
        let text = parse::text(bytes).map_err(named)?;
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let documents = total.add(&text, || parse::documents(&text, &extension)).map_err(named)?;
        Ok(Self { path: path.into(), text, documents, lines: Default::default() })
    }

    pub fn items(&self) -> impl Iterator<Item = Item<'_>> {
        self.documents.iter().enumerate().flat_map(move |(document, top)| {
            let item = |value, list_index| Item { value, file: self, document, list_index };
            match top {
                Value::Array(list) => list.iter().enumerate().map(|(index, value)| item(value, Some(index))).collect(),
                value => vec![item(value, None)],
            }
        })
    }
}

impl Item<'_> {
    /// Tells whether an item that is no config entry is plainly no resource either.
    pub fn is_foreign(&self) -> bool {
        foreign::is_foreign_item(self.value, self.list_index.is_some())
    }

    /// Formats a problem with this item as `FILE:LINE: PROBLEM`. This is slow, since it may parse the file again.
    pub fn locate(&self, invalid: &Invalid) -> String {
        let field = match self.list_index {
            Some(index) => format!("[{index}].{}", invalid.path()),
            None => invalid.path().into(),
        };
        let path = self.file.path.display();
        match self.file.lines.find(&self.file.text, self.document, &field) {
            Some(line) => format!("{path}:{line}: {invalid}"),
            None => format!("{path}: {invalid}"),
        }
    }
}

fn read(source: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(io::Error::other("it is over the limit of 64 MiB; split it"));
    }
    Ok(bytes)
}
