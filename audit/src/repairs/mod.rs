//! `--fix`: plans the repairs that an audit's findings allow, and makes them.
//!
//! A check only proposes a [`Candidate`]. [`Plan::prepare`] reads afresh whether it is safe, once for the plan and again
//! just before the change. The change is made only if both times call for the same.

mod backup;
mod entry;
mod pin;
mod plugin;
mod registrations;

use std::path::Path;

use pillion_consul::ConfigEntry;
use pillion_schemas::Fault;
use pillion_schemas::kinds::image::Role;
use pillion_sys::failpoint;
use serde::Serialize;

use crate::inventory::{Inventory, read_each};
use crate::{Audit, AuditReport, Check};
use backup::Backup;
pub(crate) use registrations::Leftover;

/// A region is an index into the inventory's.
pub(crate) enum Candidate {
    Pin { region: usize, node_id: String, role: Role },
    Entry(ConfigEntry),
    Registrations(Leftover),
    Plugin { region: usize, namespace: String, job: String, plugin: String },
}

enum Change<'a> {
    Pin(pin::Change<'a>),
    Entry(entry::Change),
    Registrations(registrations::Change),
    Plugin(plugin::Change<'a>),
}

struct Prepared<'a> {
    /// This holds all that the person who confirms is told.
    action: String,
    backups: Vec<Backup>,
    change: Change<'a>,
}

/// This says why a candidate is left as it is.
enum Refusal {
    Spared(String),
    Failed(Fault),
}

impl From<Fault> for Refusal {
    fn from(fault: Fault) -> Self {
        Self::Failed(fault)
    }
}

fn spare<T>(why: impl Into<String>) -> Result<T, Refusal> {
    Err(Refusal::Spared(why.into()))
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Planned,
    Done,
    /// It is not safe, or no longer needed.
    Spared,
    Failed,
}

#[derive(Serialize)]
pub struct Repair {
    pub check: Check,
    pub subject: String,
    pub outcome: Outcome,
    /// This says what is done, or why nothing is.
    pub message: String,
    /// These commands put back what was removed.
    pub undo: Vec<String>,
}

impl Repair {
    fn refuse(&mut self, refusal: Refusal) {
        (self.outcome, self.message) = match refusal {
            Refusal::Spared(why) => (Outcome::Spared, why),
            Refusal::Failed(fault) => (Outcome::Failed, format!("{fault}. {}", fault.hint())),
        };
    }
}

pub struct Plan<'a> {
    /// This is the audit from before any repair.
    pub report: AuditReport,
    /// There is one for each of the report's candidates, in their order.
    pub repairs: Vec<Repair>,
    audit: &'a Audit,
    inventory: Inventory,
    verified: pin::Verified,
}

impl Audit {
    /// Audits, and works out the repairs. It only reads.
    pub async fn plan(&self) -> Plan<'_> {
        let (report, inventory) = self.survey().await;
        let mut plan = Plan { report, repairs: Vec::new(), audit: self, inventory, verified: Default::default() };
        let draft = async |(check, subject, candidate): &(Check, String, Candidate)| {
            let (subject, message, undo) = (subject.clone(), String::new(), Vec::new());
            let mut repair = Repair { check: *check, subject, outcome: Outcome::Planned, message, undo };
            match plan.prepare(candidate).await {
                Ok(prepared) => repair.message = prepared.action,
                Err(refusal) => repair.refuse(refusal),
            }
            repair
        };
        plan.repairs = read_each(&plan.report.candidates, &draft).await;
        plan
    }
}

impl Plan<'_> {
    /// Makes the planned repairs one by one, and tells of each. It returns once an audit would see them.
    pub async fn carry_out(&mut self, backups: &Path, mut tell: impl FnMut(&Repair)) {
        let (mut repairs, mut made) = (std::mem::take(&mut self.repairs), Vec::new());
        for (repair, (.., candidate)) in repairs.iter_mut().zip(&self.report.candidates) {
            if repair.outcome == Outcome::Planned {
                match self.repair(candidate, repair, backups).await {
                    Ok(change) => made.push(change),
                    Err(refusal) => repair.refuse(refusal),
                }
                tell(repair);
            }
        }
        read_each(&made, Change::until_shown).await;
        drop(made);
        self.repairs = repairs;
    }

    async fn repair(
        &self,
        candidate: &Candidate,
        repair: &mut Repair,
        directory: &Path,
    ) -> Result<Change<'_>, Refusal> {
        let Prepared { action, backups, change } = self.prepare(candidate).await?;
        if action != repair.message {
            return spare("it has changed since the plan was made");
        }
        for backup in backups {
            repair.undo.push(backup.save(directory)?);
        }
        failpoint("before a repair");
        match &change {
            Change::Pin(change) => change.make().await?,
            Change::Entry(change) => change.make(self).await?,
            Change::Registrations(change) => change.make(&self.audit.consul).await?,
            Change::Plugin(change) => change.make().await?,
        }
        failpoint("after a repair");
        repair.outcome = Outcome::Done;
        Ok(change)
    }

    async fn prepare(&self, candidate: &Candidate) -> Result<Prepared<'_>, Refusal> {
        let regions = &self.inventory.regions;
        match candidate {
            Candidate::Pin { region, node_id, role } => {
                pin::prepare(self, &regions[*region].nomad, node_id, *role).await
            }
            Candidate::Entry(entry) => entry::prepare(self, entry).await,
            Candidate::Registrations(leftover) => registrations::prepare(self, leftover).await,
            Candidate::Plugin { region, namespace, job, plugin } => {
                plugin::prepare(self, &regions[*region], namespace, job, plugin).await
            }
        }
    }
}

impl Change<'_> {
    async fn until_shown(&self) {
        match self {
            Self::Pin(change) => change.until_shown().await,
            Self::Plugin(change) => change.until_shown().await,
            Self::Entry(_) | Self::Registrations(_) => {}
        }
    }
}
