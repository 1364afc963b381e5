//! Turning resource files into messages. Every file is checked before anything is published.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use pillion_files::{File, Found, Total};
use pillion_schemas::kinds::Checked;
use pillion_schemas::kinds::volume::Volume;
use pillion_schemas::{Invalid, Key, Kind, decode, kinds};
use pillion_sys::UsageError;
use serde::Deserialize;
use serde_json::Value;

use crate::fleet::rank;
use crate::message::{Message, Precondition};
use crate::text::{count, words};

const MAX_PROBLEMS: usize = 20;

/// A resource, and the path at which its entry's fields stand in their item.
pub type WrappedEntry = (String, Result<Value, Invalid>);

pub struct Loader<'a> {
    pub excludes: &'a [String],
    /// When pruning, whatever is not read gets deleted, so a gap in a directory is an error.
    pub is_pruning: bool,
    /// This lifts the limit on what the files may hold together.
    pub allows_large: bool,
    /// This turns the config entries in an item into resources, and returns `None` for an item that has none.
    pub wrap_entries: &'a dyn Fn(&Value) -> Option<Vec<WrappedEntry>>,
    pub warn: fn(String),
}

#[derive(Default)]
struct Loaded {
    messages: Vec<Message>,
    origins: HashMap<Key, PathBuf>,
    problems: Vec<String>,
    problem_count: usize,
    /// These files, and these items in files that were read, are something else.
    foreign_files: Vec<PathBuf>,
    foreign_items: usize,
    total: Total,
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
        let mut loaded = Loaded { total: Total::new(!self.allows_large), ..Loaded::default() };
        'paths: for path in paths {
            for found in pillion_files::search(path, self.excludes) {
                if let Err(problem) = self.add(found, path.is_dir(), &mut loaded) {
                    loaded.add_problem(|| problem);
                }
                if loaded.total.is_over() {
                    break 'paths;
                }
            }
        }
        self.report_foreign(&loaded);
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
                // A volume that takes over another's data has to be known before that one's tombstone is.
                let ends_a_volume =
                    |message: &Message| message.key.kind.as_str() == Volume::NAME && message.is_tombstone();
                messages.sort_by_cached_key(|message| (rank(&message.key), ends_a_volume(message)));
                Ok(messages)
            }
            1 => Err(UsageError(problems.concat())),
            _ => Err(UsageError(format!("{}:\n  {}", count(problem_count, "problem"), problems.join("\n  ")))),
        }
    }

    fn report_foreign(&self, Loaded { foreign_files, foreign_items, .. }: &Loaded) {
        if let Some(first) = foreign_files.first() {
            let files = count(foreign_files.len(), "file");
            (self.warn)(format!("passed over {files} with no resource or config entry, such as {}", first.display()));
        }
        if *foreign_items > 0 {
            (self.warn)(format!("passed over {} beside the resources", count(*foreign_items, "other document")));
        }
    }

    fn add(&self, found: Found, is_in_directory: bool, loaded: &mut Loaded) -> Result<(), String> {
        match found {
            Found::File(path) => self.add_file(&path, is_in_directory, loaded),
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

    /// A file that was named by itself is meant to be read, so it is never taken for something else.
    fn add_file(&self, path: &Path, is_in_directory: bool, loaded: &mut Loaded) -> Result<(), String> {
        let total_before = loaded.total;
        let file = match is_in_directory {
            true => File::open_unless_foreign(path, &mut loaded.total)?,
            false => Some(File::open_counted(path, &mut loaded.total)?),
        };
        let Some(file) = file else { return self.pass_over(path, total_before, loaded) };
        if file.items().next().is_none() {
            return self.check_gap(&file.path, "holds no resources");
        }
        let items = file.items().map(|item| ((self.wrap_entries)(item.value), item));
        let (foreign, mut ours): (Vec<_>, Vec<_>) = items.partition(|(entries, item)| match entries {
            Some(entries) => entries.is_empty(),
            None => item.is_foreign(),
        });
        match (ours.is_empty(), is_in_directory) {
            (true, true) => return self.pass_over(path, total_before, loaded),
            (true, false) => ours = foreign,
            (false, _) => loaded.foreign_items += foreign.len(),
        }
        for (entries, item) in ours {
            let placed = |(path, resource): WrappedEntry| {
                let checked = resource.and_then(|resource| self.check(&resource));
                checked.map_err(|e| {
                    if path.is_empty() { e.out_of("spec.entry") } else { e.out_of("spec.entry").within(path) }
                })
            };
            let checked =
                entries.map_or_else(|| vec![self.check(item.value)], |all| all.into_iter().map(placed).collect());
            for message in checked {
                if let Err(invalid) = message.and_then(|message| loaded.add_message(&file.path, message)) {
                    loaded.add_problem(|| item.locate(&invalid));
                }
            }
        }
        Ok(())
    }

    /// Nothing is kept of such a file, so it does not count towards the total.
    fn pass_over(&self, path: &Path, total_before: Total, loaded: &mut Loaded) -> Result<(), String> {
        loaded.total = total_before;
        if self.is_pruning {
            let fix = "if it is something else, pass over it with --exclude";
            return Err(format!("{} holds no resources, so whatever it held would be pruned; {fix}", path.display()));
        }
        loaded.foreign_files.push(path.into());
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
        Ok(Message { key, body, desired, data: None, precondition: Precondition::None })
    }
}
