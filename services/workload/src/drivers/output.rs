//! Reads a task's output from its driver. A reader keeps its place, so each read gives only what is new.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use bollard::container::LogOutput;
use bollard::errors::Error;
use bollard::query_parameters::LogsOptions;
use futures::{FutureExt, StreamExt};

use super::docker::unless_absent;
use super::exec::bundle_of;
use super::{DockerDriver, shim};
use crate::group::Group;

/// Reads the files of an `exec` task's shim.
#[derive(Default)]
pub(crate) struct ExecOutput {
    /// The file that was read last stays open, so that its end is not lost when it is renamed or removed.
    current: Option<File>,
}

impl ExecOutput {
    /// Returns false unless the task has run under this driver, and has not been removed from it since.
    pub(crate) fn copy_new(&mut self, group: &Group, task: &str, to: &mut impl Write) -> io::Result<bool> {
        let bundle = bundle_of(group, task);
        let exists = bundle.try_exists()?;
        self.copy_from(&bundle, to).map(|()| exists)
    }

    fn copy_from(&mut self, bundle: &Path, to: &mut impl Write) -> io::Result<()> {
        // The newer log is opened first. A rotation in between then gives one file twice, and passes over none.
        let mut logs = Vec::new();
        for name in shim::LOGS {
            match File::open(bundle.join(name)) {
                Ok(log) if self.is_current(&log)? => break,
                Ok(log) => logs.push(log),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        // If a later file was there, the shim had finished with the current one.
        if let Some(current) = &mut self.current {
            io::copy(current, to)?;
        }
        for log in logs.into_iter().rev() {
            if !self.is_current(&log)? {
                io::copy(self.current.insert(log), to)?;
            }
        }
        Ok(())
    }

    fn is_current(&self, log: &File) -> io::Result<bool> {
        let Some(current) = &self.current else { return Ok(false) };
        Ok(current.metadata()?.ino() == log.metadata()?.ino())
    }
}

/// Reads a container's log, over its restarts and those of the containers that replace it.
#[derive(Default)]
pub(crate) struct DockerOutput {
    stdout: Place,
    stderr: Place,
    /// The container had ended at this time when its log was last read, so there is no more until it has run again.
    read_to: Option<String>,
}

/// How far one of a container's two outputs has been copied.
#[derive(Default)]
struct Place {
    /// Docker's time for a line has a fixed width, so it sorts as text.
    time: String,
    /// A long line comes in pieces, which all have one time.
    is_inside_a_line: bool,
}

impl Place {
    /// Moves past a piece of output, unless that is a repeat. Docker repeats lines when a log is rotated under a
    /// follower, and also when it is asked to go on from a time, which it takes only in whole seconds.
    fn advance(&mut self, time: &str, text: &[u8]) -> bool {
        let is_new = *time > *self.time || (time == self.time && self.is_inside_a_line);
        if is_new {
            *self = Self { time: time.into(), is_inside_a_line: !text.ends_with(b"\n") };
        }
        is_new
    }
}

impl DockerOutput {
    /// With `follows`, it returns only when the container stops. Returns false if there is no such container.
    pub(crate) async fn copy_new(
        &mut self,
        driver: &DockerDriver,
        name: &str,
        follows: bool,
        to: &mut impl Write,
    ) -> anyhow::Result<bool> {
        let found = driver.call(|docker| docker.inspect_container(name, None).map(unless_absent)).await?;
        let Some(state) = found.and_then(|container| container.state) else { return Ok(false) };
        let ended_at = state.finished_at.filter(|_| state.running != Some(true));
        if ended_at.is_some() && ended_at == self.read_to {
            return Ok(true);
        }

        (self.stdout.is_inside_a_line, self.stderr.is_inside_a_line) = (false, false);
        let since = unix_seconds(Ord::max(&self.stdout.time, &self.stderr.time)).unwrap_or(0);
        let options =
            LogsOptions { stdout: true, stderr: true, timestamps: true, follow: follows, since, ..Default::default() };
        let mut pieces = driver.client().await?.logs(name, Some(options));
        while let Some(piece) = pieces.next().await {
            let piece = match piece {
                // The container is gone by now, or is being removed.
                Err(Error::DockerResponseServerError { status_code: 404 | 409, .. }) => return Ok(false),
                piece => piece.map_err(|error| driver.fault(error))?,
            };
            let place = if matches!(piece, LogOutput::StdErr { .. }) { &mut self.stderr } else { &mut self.stdout };
            let mut parts = piece.as_ref().splitn(2, |byte| *byte == b' ');
            let (time, text) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
            if !follows || place.advance(&String::from_utf8_lossy(time), text) {
                to.write_all(text)?;
                to.flush()?;
            }
        }
        self.read_to = ended_at;
        Ok(true)
    }
}

pub(crate) fn unix_seconds(time: &str) -> Option<i32> {
    humantime::parse_rfc3339(time).ok()?.duration_since(UNIX_EPOCH).ok()?.as_secs().try_into().ok()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_repeated_line_is_passed_over_and_the_rest_of_a_long_one_is_not() {
        let mut place = Place::default();
        let pieces = [("1", "a\n"), ("2", "long "), ("2", "line\n"), ("1", "a\n"), ("2", "long "), ("3", "b\n")];
        let new = pieces.into_iter().filter(|(time, text)| place.advance(time, text.as_bytes()));
        assert_eq!(String::from_iter(new.map(|(_, text)| text)), "a\nlong line\nb\n");
    }

    #[test]
    fn each_byte_is_copied_once_across_rotations_and_a_new_bundle() {
        let bundle = tempfile::tempdir().unwrap();
        let [newer, older] = shim::LOGS.map(|name| bundle.path().join(name));
        let write = |text: &str| {
            File::options().create(true).append(true).open(&newer).unwrap().write_all(text.as_bytes()).unwrap()
        };
        let (mut reader, mut copied) = (ExecOutput::default(), Vec::new());
        // A letter is output, `>` a rotation, `!` the bundle's removal, and `?` a read.
        for event in "?a>b??c?d>?e?f>g?h>i>j?k!?l>m?".chars() {
            match event {
                '>' => fs::rename(&newer, &older).unwrap(),
                '!' => [&newer, &older].into_iter().try_for_each(fs::remove_file).unwrap(),
                '?' => reader.copy_from(bundle.path(), &mut copied).unwrap(),
                letter => write(&letter.to_string()),
            }
        }
        assert_eq!(String::from_utf8(copied).unwrap(), "abcdefghijklm");
    }
}
