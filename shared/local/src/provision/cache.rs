//! Keeps unpacked programs in a cache. Any number of processes may fill it at once, and be killed doing so.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use indicatif::ProgressBar;

use super::Source;

/// This file is written last. A directory without it is a leftover.
const COMPLETE: &str = "complete";

fn root() -> anyhow::Result<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let of_user =
        || Some(variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")))?.join("pillion"));
    let root =
        variable("PILLION_CACHE_DIR").or_else(of_user).context("there is no home directory; set PILLION_CACHE_DIR")?;
    Ok(std::path::absolute(root)?)
}

pub(super) fn look_up(source: &Source) -> Option<PathBuf> {
    let place = root().ok()?.join(source.id());
    let program = place.join("files").join(source.path());
    (place.join(COMPLETE).exists() && program.exists()).then_some(program)
}

pub(super) fn fill(source: &Source, description: &str) -> anyhow::Result<PathBuf> {
    let (root, id) = (root()?, source.id());
    let lock = fs::create_dir_all(&root).and_then(|()| File::create(root.join(format!("{id}.lock"))));
    let lock = lock.with_context(|| format!("cannot write to {} (PILLION_CACHE_DIR)", root.display()))?;
    // The spinner shows only on a terminal, and clears itself when it is dropped.
    let spinner = ProgressBar::new_spinner();
    spinner.enable_steady_tick(Duration::from_millis(100));
    let report = |stage: &str| spinner.suspend(|| eprintln!("{description}: {stage}"));
    if lock.try_lock().is_err() {
        report("waiting for another process that is unpacking it");
        lock.lock()?;
    }
    if let Some(unpacked_meanwhile) = look_up(source) {
        return Ok(unpacked_meanwhile);
    }

    let place = root.join(id);
    if place.exists() {
        fs::remove_dir_all(&place)?;
    }
    let (files, work) = (place.join("files"), place.join("work"));
    fs::create_dir_all(&work)?;
    source.unpack(&files, &work, report)?;
    ensure!(files.join(source.path()).exists(), "the package holds no {}", source.path());
    fs::remove_dir_all(&work)?;
    // Without this, a power cut could leave the mark without the files.
    rustix::fs::syncfs(&lock)?;
    File::create(place.join(COMPLETE))?;
    report(&format!("unpacked into {}", place.display()));
    Ok(files.join(source.path()))
}
