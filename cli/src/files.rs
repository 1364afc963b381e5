//! Resource files: finding them, and checking every one before anything is sent.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use pillion_files::File;
use pillion_runtime::WrongCall;
use pillion_schemas::{Invalid, Key, decode, kinds};
use serde::Deserialize;
use serde_json::Value;

use crate::output::{self, count, words};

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
    /// The generation that it may replace, and no other; 0 for none. With `None`, it replaces any.
    pub(crate) replaces: Option<u64>,
}

impl Resource {
    pub(crate) fn tombstone(key: Key, replaces: Option<u64>) -> Self {
        Self { key, body: r#"{"deleted":true}"#.into(), replaces }
    }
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
        let visited = if path.is_dir() {
            let children = children(path).map_err(|error| format!("{}: {error}", path.display()));
            children.map(|children| children.iter().for_each(|child| self.visit(child)))
        } else {
            File::open(path).map(|file| self.add_file(&file))
        };
        if let Err(problem) = visited {
            self.complain(|| problem);
        }
    }

    fn add_file(&mut self, file: &File) {
        for item in file.items() {
            if let Err(invalid) = self.add_resource(&file.path, item.value) {
                self.complain(|| item.place(&invalid));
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
        self.resources.push(Resource { key, body, replaces: None });
        Ok(())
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
