//! `--yes` and `--dry-run`, for what cannot be taken back.

use std::io::IsTerminal;

use anyhow::ensure;
use pillion_sys::UsageError;

use crate::output::note;

#[derive(clap::Args)]
pub(crate) struct Confirm {
    /// Do not ask for confirmation
    #[arg(short, long, env = "PILLION_YES", value_parser = pillion_sys::boolean)]
    yes: bool,
}

#[derive(Clone, Copy, clap::Args)]
pub(crate) struct DryRun {
    /// Only list what would be changed
    #[arg(long = "dry-run", env = "PILLION_DRY_RUN", value_parser = pillion_sys::boolean)]
    pub(crate) is_on: bool,
}

impl Confirm {
    /// Goes on only if `word` is typed at a terminal, since piped input is no person's answer. Returns whether it asked.
    pub(crate) fn ask(&self, warning: &str, word: &str) -> anyhow::Result<bool> {
        if self.yes {
            return Ok(false);
        }
        if !std::io::stdin().is_terminal() {
            return Err(UsageError(format!("{warning} There is no terminal to confirm on, so add --yes")).into());
        }
        note(format_args!("{warning}\nType `{word}` to go on:"));
        let mut answer = String::new();
        std::io::stdin().read_line(&mut answer)?;
        ensure!(answer.trim() == word, "not confirmed, so nothing was changed");
        Ok(true)
    }
}
