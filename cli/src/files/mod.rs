//! Resource files: finding them, and checking every one before anything is sent.

mod lines;
mod parse;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use pillion_runtime::WrongCall;
use pillion_schemas::{Invalid, Key, decode, kinds};
use serde::Deserialize;
use serde_json::Value;

use crate::output::{self, count, words};

const MAX_FILE_BYTES: u64 = 64 << 20;
const MAX_PROBLEMS: usize = 20;

#[derive(clap::Args)]
pub(crate) struct Files {
    /// A YAML or JSON file, a directory of them, or - for standard input. It can be repeated
    #[arg(short = 'f', long = "filename", value_name = "PATH", required = true)]
    pub(crate) paths: Vec<PathBuf>,
}

#[derive(clap::Args)]
pub(crate) struct Validate {
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    output: output::Output,
}

impl Validate {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        let resources = load(&self.files.paths)?;
        let lines =
            |line: fn(&Resource) -> String, separator| resources.iter().map(line).collect::<Vec<_>>().join(separator);
        output::print(match self.output.format {
            output::Format::Text => lines(|resource| format!("{} is valid", words(&resource.key)), "\n"),
            output::Format::Json => format!("[\n{}\n]", lines(|resource| resource.body.clone(), ",\n")),
        })
    }
}

/// A valid message and its address.
pub(crate) struct Resource {
    pub(crate) key: Key,
    pub(crate) body: String,
}

/// Orders resources so that each comes after those that it refers to.
pub(crate) fn rank(key: &Key) -> Option<usize> {
    kinds::ALL.iter().position(|kind| kind.name == key.kind.as_str())
}

/// Every resource in `paths`, or everything that is wrong with them.
pub(crate) fn load(paths: &[PathBuf]) -> Result<Vec<Resource>, WrongCall> {
    let mut loader = Loader::default();
    paths.iter().for_each(|path| loader.visit(path));
    let Loader { mut resources, mut problems, total, .. } = loader;
    if total > problems.len() {
        problems.push(format!("and {} more", total - problems.len()));
    }
    match (total, resources.is_empty()) {
        (0, false) => {
            resources.sort_by_key(|resource| rank(&resource.key));
            Ok(resources)
        }
        (0, true) => {
            Err(WrongCall("no resources were found; a directory is searched for .yaml, .yml and .json files".into()))
        }
        (1, _) => Err(WrongCall(problems.concat())),
        _ => Err(WrongCall(format!("{}:\n  {}", count(total, "problem"), problems.join("\n  ")))),
    }
}

#[derive(Default)]
struct Loader {
    resources: Vec<Resource>,
    /// The file that each resource came from.
    origins: HashMap<Key, PathBuf>,
    problems: Vec<String>,
    total: usize,
}

impl Loader {
    /// The text is made only if it will be shown, since finding a line means parsing again.
    fn complain(&mut self, problem: impl FnOnce() -> String) {
        self.total += 1;
        if self.problems.len() < MAX_PROBLEMS {
            self.problems.push(problem());
        }
    }

    fn visit(&mut self, path: &Path) {
        let visited = match path.to_str() {
            Some("-") => read(io::stdin()).map(|bytes| self.add_file("<stdin>".as_ref(), &bytes)),
            _ if path.is_dir() => children(path).map(|children| children.iter().for_each(|child| self.visit(child))),
            _ => File::open(path).and_then(read).map(|bytes| self.add_file(path, &bytes)),
        };
        if let Err(error) = visited {
            self.complain(|| format!("{}: {error}", path.display()));
        }
    }

    fn add_file(&mut self, path: &Path, bytes: &[u8]) {
        let is_json = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
        let (text, documents) =
            match parse::text(bytes).and_then(|text| parse::documents(&text, is_json).map(|all| (text, all))) {
                Ok(parsed) => parsed,
                Err(problem) => return self.complain(|| format!("{}: {problem}", path.display())),
            };
        for (index, document) in documents.iter().enumerate() {
            let items = document.as_array().map_or(std::slice::from_ref(document), Vec::as_slice);
            for (position, item) in items.iter().enumerate() {
                if let Err(invalid) = self.add_resource(path, item) {
                    self.complain(|| {
                        let inside = if document.is_array() {
                            format!("[{position}].{}", invalid.path())
                        } else {
                            invalid.path().into()
                        };
                        let line = lines::find(&text, index, &inside).map_or(String::new(), |line| format!(":{line}"));
                        format!("{}{line}: {invalid}", path.display())
                    });
                }
            }
        }
    }

    fn add_resource(&mut self, path: &Path, item: &Value) -> Result<(), Invalid> {
        #[derive(Deserialize)]
        struct Address {
            kind: String,
            scope: String,
            name: String,
        }
        let Address { kind, scope, name } = decode::typed(item)?;
        let validate = kinds::find(&kind).map_err(|e| e.within("kind"))?.validate;
        let (key, body) = (Key::new(&kind, &scope, &name)?, item.to_string());
        // From the very bytes that will be sent, so that the service's limits apply.
        validate(&key, &decode::tree(body.as_bytes())?)?;
        if let Some(first) = self.origins.insert(key.clone(), path.into()) {
            return Err(Invalid::new(format!("{} is already declared in {}", words(&key), first.display())));
        }
        self.resources.push(Resource { key, body });
        Ok(())
    }
}

fn read(source: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match source.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 {
        ..=MAX_FILE_BYTES => Ok(bytes),
        _ => Err(io::Error::other("it is over the limit of 64 MiB; split it")),
    }
}

/// What a directory holds that is worth visiting, in order. Links to directories are not followed, as they can loop.
fn children(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(directory)? {
        let (entry, is_resource) =
            (entry?, |extension: &str| ["yaml", "yml", "json"].contains(&extension.to_lowercase().as_str()));
        let path = entry.path();
        let wanted = entry.file_type()?.is_dir()
            || (!path.is_dir() && path.extension().and_then(|e| e.to_str()).is_some_and(is_resource));
        if wanted && !entry.file_name().as_encoded_bytes().starts_with(b".") {
            found.push(path);
        }
    }
    found.sort();
    Ok(found)
}
