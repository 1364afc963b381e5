//! Decides which of an image's programs must run, and whether they will.

use crate::layer::{File, LAUNCHERS};
use crate::manifest::RunConfig;
use crate::rootfs::{Found, Rootfs, Undecided};
use crate::verdict::Verdict;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const USUAL_ENVOY: &str = "/usr/local/bin/envoy";

impl RunConfig {
    /// Finds a program as the engine, or a shell, would.
    fn find(&self, rootfs: &Rootfs<'_>, name: &str) -> Found {
        let from_here = |path: &str| match path.starts_with('/') {
            true => rootfs.file(path),
            false => rootfs.file(&format!("{}/{path}", self.working_dir.as_deref().unwrap_or_default())),
        };
        if name.contains('/') {
            return from_here(name);
        }
        let search =
            self.env.iter().flatten().rev().find_map(|variable| variable.strip_prefix("PATH=")).unwrap_or(DEFAULT_PATH);
        let mut absent = Ok(None);
        for directory in search.split(':').filter(|directory| !directory.is_empty()) {
            match from_here(&format!("{directory}/{name}")) {
                Ok(None | Some((_, File::NotExecutable))) => {}
                // An sbin comes first on the usual PATH and holds none of these. Proving that would take every layer.
                Err(Undecided::ReadMore) if directory.ends_with("/sbin") => absent = Err(Undecided::ReadMore),
                found => return found,
            }
        }
        absent
    }
}

fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn cannot_run((path, file): &(String, File), architecture: &str) -> Option<String> {
    match *file {
        // Unlike 32-bit ARM on arm64, this works on every amd64 processor.
        File::Elf("386") if architecture == "amd64" => None,
        File::Elf(found) if found != architecture => {
            Some(format!("{path} is built for {}, not {}", with_alias(found), with_alias(architecture)))
        }
        File::NotExecutable => Some(format!("{path} is not executable")),
        _ => None,
    }
}

fn not_elf(path: &str) -> Undecided {
    Undecided::Unreadable(format!("{path} is not an ELF program, so its architecture cannot be read"))
}

/// A judge asks for more layers only while those could change the verdict.
pub type Judge = fn(&Rootfs<'_>, &RunConfig, &str) -> Result<Verdict, Undecided>;

/// Judges the one program that the engine starts.
pub fn judge_entry_point(rootfs: &Rootfs<'_>, run: &RunConfig, architecture: &str) -> Result<Verdict, Undecided> {
    let Some(first) = run.entrypoint.iter().chain(&run.cmd).flatten().next() else {
        return Ok(Verdict::Bad("it has no entry point".into()));
    };
    let Some(entry) = run.find(rootfs, first)? else {
        return Ok(Verdict::Bad(format!("its entry point {first} is not in the image")));
    };
    match (cannot_run(&entry, architecture), entry.1) {
        (Some(why), _) => Ok(Verdict::Bad(why)),
        (None, File::Elf(_)) => Ok(Verdict::Good),
        (None, _) => Err(not_elf(&entry.0)),
    }
}

/// Judges Envoy, and what starts it.
pub fn judge_envoy(rootfs: &Rootfs<'_>, run: &RunConfig, architecture: &str) -> Result<Verdict, Undecided> {
    let bad = |why: String| Ok(Verdict::Bad(why));
    let fault = |program: &(String, File)| cannot_run(program, architecture);

    let command: Vec<&str> = run.entrypoint.iter().chain(&run.cmd).flatten().map(String::as_str).collect();
    // In the shell form, the whole command line is one argument.
    let words =
        || command.iter().flat_map(|argument| argument.split_whitespace()).filter(|word| !word.starts_with('-'));
    let named = words().find(|word| base_name(word) == "envoy");
    let mut envoy = None;
    for name in named.into_iter().chain(["envoy", USUAL_ENVOY]) {
        envoy = run.find(rootfs, name)?;
        if envoy.is_some() {
            break;
        }
    }
    if let Some(why) = envoy.as_ref().and_then(fault) {
        return bad(why);
    }
    if envoy.is_none() && (named.is_some() || command.is_empty()) {
        return bad("it has no `envoy` on its PATH".into());
    }

    // Envoy is started by the entry point, and by the launchers that the command or the entry script names.
    let mut starters = Vec::new();
    let mut launchers: Vec<&str> = words().filter(|word| LAUNCHERS.contains(&base_name(word))).collect();
    if let Some(first) = command.first() {
        let Some(entry) = run.find(rootfs, first)? else {
            return bad(format!("its entry point {first} is not in the image"));
        };
        match entry.1 {
            // The standard image's launcher counts even if it is not named: a script may call a script that calls it.
            File::Script(mentions) => {
                let mentioned = LAUNCHERS.into_iter().zip(mentions);
                let counted = mentioned.filter(|(name, is_named)| *is_named || *name == "su-exec");
                launchers.extend(counted.map(|(name, _)| name));
            }
            File::Elf(_) if envoy.is_none() && base_name(first).starts_with("envoy") => envoy = Some(entry.clone()),
            _ => {}
        }
        starters.push(entry);
    }
    for name in launchers {
        starters.extend(run.find(rootfs, name)?);
    }
    if let Some(why) = starters.iter().find_map(fault) {
        return bad(why);
    }
    let Some(envoy) = envoy else {
        return Err(Undecided::Unreadable("its command does not say where Envoy is, and it is not on the PATH".into()));
    };
    if let Some((path, _)) = starters.iter().find(|(_, file)| *file == File::Other) {
        return Err(not_elf(path));
    }
    if matches!(envoy.1, File::Elf(_)) { Ok(Verdict::Good) } else { Err(not_elf(&envoy.0)) }
}

/// Gives both names of an architecture, since `file` and `uname` do not use Go's.
fn with_alias(architecture: &str) -> &str {
    match architecture {
        "amd64" => "amd64 (x86-64)",
        "arm64" => "arm64 (aarch64)",
        other => other,
    }
}
