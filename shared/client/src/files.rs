//! Turning resource files into messages. Every file is checked before anything is published.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use pillion_files::{File, Found};
use pillion_schemas::kinds::Checked;
use pillion_schemas::{Invalid, Key, decode, kinds};
use pillion_sys::UsageError;
use serde::Deserialize;
use serde_json::Value;

use crate::fleet::rank;
use crate::message::{Message, Precondition};
use crate::text::{count, words};

const MAX_PROBLEMS: usize = 20;

pub struct Loader<'a> {
    pub excludes: &'a [String],
    /// When pruning, whatever is not read gets deleted, so a gap in a directory is an error.
    pub is_pruning: bool,
    /// This turns one of Consul's own entries into a resource, and returns `None` for any other item.
    pub wrap_entry: &'a dyn Fn(&Value) -> Option<Result<Value, Invalid>>,
    pub warn: fn(String),
}

#[derive(Default)]
struct Loaded {
    messages: Vec<Message>,
    origins: HashMap<Key, PathBuf>,
    problems: Vec<String>,
    problem_count: usize,
}

impl Loaded {
    fn add_message(&mut self, path: &Path, message: Message) -> Result<(), Invalid> {
        if let Some(first) = self.origins.insert(message.key.clone(), path.into()) {
            return Err(Invalid::new(format!("{} is already declared in {}", words(&message.key), first.display())));
        }
        self.messages.push(message);
        Ok(())
    }

    /// The text is made only if it will be shown, since finding a line means parsing the file again.
    fn add_problem(&mut self, problem: impl FnOnce() -> String) {
        self.problem_count += 1;
        if self.problems.len() < MAX_PROBLEMS {
            self.problems.push(problem());
        }
    }
}

impl Loader<'_> {
    /// Returns a message for every resource in `paths`, or everything that is wrong with them.
    pub fn load(&self, paths: &[PathBuf]) -> Result<Vec<Message>, UsageError> {
        let mut loaded = Loaded::default();
        for found in paths.iter().flat_map(|path| pillion_files::search(path, self.excludes)) {
            if let Err(problem) = self.add(found, &mut loaded) {
                loaded.add_problem(|| problem);
            }
        }
        let Loaded { mut messages, mut problems, problem_count, .. } = loaded;
        if problem_count > MAX_PROBLEMS {
            problems.push(format!("and {} more", problem_count - MAX_PROBLEMS));
        }
        match problem_count {
            0 if messages.is_empty() => {
                let why = match paths.iter().any(|path| path.is_dir()) {
                    true => "a directory is searched for .yaml, .yml, .json and .hcl files",
                    false => "it is empty, or holds only comments or empty lists",
                };
                let places = Vec::from_iter(paths.iter().map(|path| path.to_string_lossy())).join(", ");
                Err(UsageError(format!("no resources were found in {places}; {why}")))
            }
            0 => {
                messages.sort_by_cached_key(|message| rank(&message.key));
                Ok(messages)
            }
            1 => Err(UsageError(problems.concat())),
            _ => Err(UsageError(format!("{}:\n  {}", count(problem_count, "problem"), problems.join("\n  ")))),
        }
    }

    fn add(&self, found: Found, loaded: &mut Loaded) -> Result<(), String> {
        match found {
            Found::File(path) => self.add_file(&path, loaded),
            Found::Unreadable(path, error) => Err(format!("{}: {error}", path.display())),
            Found::Gap(path, what) => self.check_gap(&path, what),
            Found::LinkToDirectory(path) => {
                let skipped = format!("{} is a link to a directory, which is not followed", path.display());
                if self.is_pruning {
                    let fix = "remove or --exclude the link, and give its target with -f";
                    return Err(format!("{skipped}, so its resources would be pruned; {fix}"));
                }
                (self.warn)(format!("warning: {skipped}"));
                Ok(())
            }
        }
    }

    fn check_gap(&self, path: &Path, what: &str) -> Result<(), String> {
        if !self.is_pruning {
            return Ok(());
        }
        let fix = "restore it, or remove it, or pass over it with --exclude";
        Err(format!("{} {what}, so whatever it held would be pruned; {fix}", path.display()))
    }

    fn add_file(&self, path: &Path, loaded: &mut Loaded) -> Result<(), String> {
        let file = File::open(path)?;
        if file.items().next().is_none() {
            return self.check_gap(&file.path, "holds no resources");
        }
        for item in file.items() {
            let checked = match (self.wrap_entry)(item.value) {
                Some(wrapped) => wrapped.and_then(|resource| self.check(&resource)).map_err(|e| e.out_of("spec.entry")),
                None => self.check(item.value),
            };
            if let Err(invalid) = checked.and_then(|message| loaded.add_message(&file.path, message)) {
                loaded.add_problem(|| item.locate(&invalid));
            }
        }
        Ok(())
    }

    fn check(&self, item: &Value) -> Result<Message, Invalid> {
        #[derive(Deserialize)]
        struct Address {
            kind: String,
            scope: String,
            name: String,
        }
        let Address { kind, scope, name } = decode::typed(item)?;
        let validate = kinds::find(&kind).map_err(|e| e.within("kind"))?.validate;
        let key = Key::new(&kind, &scope, &name)?;
        let body = serde_json::to_string(item).unwrap_or_default();
        decode::check_limits(body.as_bytes(), item)?;
        let Checked { desired, warnings } = validate(&key, item)?;
        for warning in warnings {
            (self.warn)(format!("{}: warning: {}: {}", words(&key), warning.reason, warning.message));
        }
        Ok(Message { key, body, desired, precondition: Precondition::None })
    }
}
