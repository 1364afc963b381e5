//! What has happened in a run, and the first invariant that it broke.

use std::fmt::Display;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::ScenarioName;

#[derive(Default)]
pub struct Run {
    /// These flags repeat the run.
    flags: String,
    /// The lines end with the violation.
    pub lines: Vec<String>,
    pub violation: Option<String>,
}

impl Run {
    /// A run that differs from another of its seed ends there, as a failure.
    pub fn compare_with(&mut self, again: &Self) {
        if let Some(at) = self.lines.iter().zip(&again.lines).position(|(one, other)| one != other) {
            self.lines.truncate(at + 1);
            self.violation = Some(format!("a second run has another last line: {}", again.lines[at]));
        }
    }

    pub fn report(&self, lines: usize) -> String {
        let last = &self.lines[self.lines.len().saturating_sub(lines)..];
        let lines = String::from_iter(last.iter().map(|line| format!("\n  {line}")));
        format!("{}: {}{lines}", self.flags, self.violation.as_deref().unwrap_or("no violation"))
    }
}

#[derive(Clone)]
pub(crate) struct Trace {
    began: Instant,
    run: Arc<Mutex<Run>>,
}

impl Trace {
    pub(crate) fn start() -> Self {
        Self { began: Instant::now(), run: Arc::default() }
    }

    pub(crate) fn note(&self, what: impl Display) {
        let mut run = self.run.lock();
        if run.violation.is_none() {
            tracing::info!("{what}");
            run.lines.push(format!("{:9.3} {what}", self.began.elapsed().as_secs_f64()));
        }
    }

    pub(crate) fn require(&self, holds: bool, violation: impl FnOnce() -> String) {
        if !holds {
            let violation = violation();
            self.note(&violation);
            self.run.lock().violation.get_or_insert(violation);
        }
    }

    pub(crate) fn has_violation(&self) -> bool {
        self.run.lock().violation.is_some()
    }

    pub(crate) fn finish(&self, scenario: ScenarioName, seed: u64) -> Run {
        let flags = format!("--scenario {scenario:?} --seed {seed}").to_lowercase();
        Run { flags, ..std::mem::take(&mut *self.run.lock()) }
    }
}
