//! Resource files: finding them, and checking every one before anything is sent.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use pillion_files::File;
use pillion_schemas::kinds::Checked;
use pillion_schemas::{Change, Desired, Invalid, Key, Warning, decode, kinds};
use pillion_sys::UsageError;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::entry_files::EntryArgs;
use crate::fleet::{Entry, WITHDRAWN};
use crate::labels::Selector;
use crate::output::{self, count, note, words};
use crate::send::Over;
use crate::tree::{Exclusions, Found};

const MAX_PROBLEMS: usize = 20;

#[derive(clap::Args)]
pub(crate) struct Files {
    /// A YAML, JSON or HCL file, a directory of them, or - for standard input. It can be repeated
    #[arg(short = 'f', long = "filename", value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    reading: Reading,
}

/// How files are found and taken.
#[derive(Clone, Default, clap::Args)]
pub(crate) struct Reading {
    #[command(flatten)]
    exclusions: Exclusions,
    #[command(flatten)]
    entries: EntryArgs,
}

impl Files {
    pub(crate) fn load(&self, selector: &Selector, is_pruning: bool) -> Result<Vec<Resource>, UsageError> {
        load(&self.paths, &self.reading, selector, is_pruning)
    }
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pillion validate -f web.yaml
  pillion validate -f . -o json")]
pub(crate) struct Validate {
    #[command(flatten)]
    output: output::Output,
    #[command(flatten)]
    files: Files,
}

impl Validate {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        let resources = self.files.load(&Selector::default(), false)?;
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
    /// What the body says, less the spec: holding that for 10,000 resources is slow, and it is seldom needed.
    pub(crate) desired: Desired<()>,
    pub(crate) over: Over,
}

impl Resource {
    pub(crate) fn new(key: Key, desired: Desired<Value>, over: Over) -> Self {
        Self { key, body: body_of(&desired).to_string(), desired: without_spec(desired), over }
    }

    /// All that the body says, as its service will read it.
    pub(crate) fn meaning(&self) -> Result<Desired<Value>, Invalid> {
        meaning(&self.key, self.body.as_bytes())
    }

    /// A tombstone for what was read. It keeps the labels, so that selectors find it even if no service ever answers.
    pub(crate) fn ending(key: Key, change: Change<Value>, stored: Option<&Entry>) -> Self {
        let labels = stored.map(Entry::labels).unwrap_or_default();
        Self::new(key, Desired { change, labels }, Over::Only(stored.map_or(0, Entry::generation)))
    }

    /// A tombstone that nobody waits for, since no service has ever answered the resource and none serves it.
    pub(crate) fn withdrawal(key: Key, change: Change<Value>, stored: &Entry) -> Self {
        let labels = [(WITHDRAWN.into(), "true".into())].into();
        Self::new(key, Desired { change, labels }, Over::Only(stored.generation()))
    }

    pub(crate) fn is_withdrawal(&self) -> bool {
        !matches!(self.desired.change, Change::Apply(())) && self.desired.labels.contains_key(WITHDRAWN)
    }

    pub(crate) fn is_stored(&self) -> bool {
        matches!(self.over, Over::Itself(_))
    }
}

pub(crate) fn meaning(key: &Key, body: &[u8]) -> Result<Desired<Value>, Invalid> {
    Ok((kinds::find(key.kind.as_str())?.validate)(key, &decode::tree(body)?)?.desired)
}

fn without_spec(Desired { change, labels }: Desired<Value>) -> Desired<()> {
    let change = match change {
        Change::Apply(_) => Change::Apply(()),
        Change::Delete => Change::Delete,
        Change::Orphan => Change::Orphan,
    };
    Desired { change, labels }
}

pub(crate) fn body_of(Desired { change, labels }: &Desired<Value>) -> Value {
    let mut body = match change {
        Change::Apply(spec) => json!({"spec": spec}),
        Change::Delete => json!({"deleted": true}),
        Change::Orphan => json!({"deleted": true, "orphan": true}),
    };
    if !labels.is_empty() {
        body["labels"] = json!(labels);
    }
    body
}

/// Orders resources so that each comes after those that it refers to.
pub(crate) fn rank(key: &Key) -> Option<usize> {
    kinds::ALL.iter().position(|kind| kind.name == key.kind.as_str())
}

/// Every resource in `paths`, or everything that is wrong with them. Consul's own files get the selector's labels.
pub(crate) fn load(
    paths: &[PathBuf],
    reading: &Reading,
    selector: &Selector,
    is_pruning: bool,
) -> Result<Vec<Resource>, UsageError> {
    let mut loader = Loader { is_pruning, reading: reading.clone(), selector: selector.clone(), ..Loader::default() };
    paths.iter().for_each(|path| loader.visit(path));
    let Loader { mut resources, mut problems, total, .. } = loader;
    if total > problems.len() {
        problems.push(format!("and {} more", total - problems.len()));
    }
    match (total, resources.is_empty()) {
        (0, false) => {
            resources.sort_by_cached_key(|resource| rank(&resource.key));
            Ok(resources)
        }
        (0, true) => {
            let why = match paths.iter().any(|path| path.is_dir()) {
                true => "a directory is searched for .yaml, .yml, .json and .hcl files",
                false => "it is empty, or holds only comments or empty lists",
            };
            let places = Vec::from_iter(paths.iter().map(|path| path.to_string_lossy())).join(", ");
            Err(UsageError(format!("no resources were found in {places}; {why}")))
        }
        (1, _) => Err(UsageError(problems.concat())),
        _ => Err(UsageError(format!("{}:\n  {}", count(total, "problem"), problems.join("\n  ")))),
    }
}

#[derive(Default)]
struct Loader {
    reading: Reading,
    selector: Selector,
    /// What is not read will be deleted.
    is_pruning: bool,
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
        let found = if path.is_dir() { self.reading.exclusions.search(path) } else { vec![Found::File(path.into())] };
        for found in found {
            match found {
                Found::File(path) => self.add_file(&path).unwrap_or_else(|problem| self.complain(|| problem)),
                Found::Unreadable(path, error) => self.complain(|| format!("{}: {error}", path.display())),
                Found::Hole(path, what) => self.note_hole(&path, what),
                Found::LinkToDirectory(path) => {
                    let skipped = format!("{} is a link to a directory, which is not followed", path.display());
                    if self.is_pruning {
                        let fix = "remove or --exclude the link, and give its target with -f";
                        self.complain(|| format!("{skipped}, so its resources would be pruned; {fix}"));
                    } else {
                        note(format_args!("warning: {skipped}"));
                    }
                }
            }
        }
    }

    fn note_hole(&mut self, path: &Path, what: &str) {
        if self.is_pruning {
            let fix = "restore it, or remove it, or pass over it with --exclude";
            self.complain(|| format!("{} {what}, so whatever it held would be pruned; {fix}", path.display()));
        }
    }

    fn add_file(&mut self, path: &Path) -> Result<(), String> {
        let file = File::open(path)?;
        if file.items().next().is_none() {
            self.note_hole(&file.path, "holds no resources");
        }
        for item in file.items() {
            let checked = match self.reading.entries.wrap(item.value, &self.selector) {
                Some(wrapped) => wrapped.and_then(|resource| check(&resource)).map_err(|e| e.out_of("spec.entry")),
                None => check(item.value),
            };
            if let Err(invalid) = checked.and_then(|checked| self.add_resource(&file.path, checked)) {
                self.complain(|| item.locate(&invalid));
            }
        }
        Ok(())
    }

    fn add_resource(&mut self, path: &Path, (resource, warnings): (Resource, Vec<Warning>)) -> Result<(), Invalid> {
        for warning in warnings {
            note(format_args!("{}: warning: {}: {}", words(&resource.key), warning.reason, warning.message));
        }
        if let Some(first) = self.origins.insert(resource.key.clone(), path.into()) {
            return Err(Invalid::new(format!("{} is already declared in {}", words(&resource.key), first.display())));
        }
        self.resources.push(resource);
        Ok(())
    }
}

fn check(item: &Value) -> Result<(Resource, Vec<Warning>), Invalid> {
    #[derive(Deserialize)]
    struct Address {
        kind: String,
        scope: String,
        name: String,
    }
    let Address { kind, scope, name } = decode::typed(item)?;
    let validate = kinds::find(&kind).map_err(|e| e.within("kind"))?.validate;
    let (key, body) = (Key::new(&kind, &scope, &name)?, serde_json::to_string(item).unwrap_or_default());
    decode::check_limits(body.as_bytes(), item)?;
    let Checked { desired, warnings } = validate(&key, item)?;
    Ok((Resource { key, body, desired: without_spec(desired), over: Over::Anything }, warnings))
}
