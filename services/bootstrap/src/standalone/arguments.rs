//! Parses a command line that may have been written for `consul`.

use std::ffi::OsString;

use clap::error::ErrorKind;

/// Parses the program's arguments. After `prefix` and then `once`, `run` or `deregister`, a flag may have
/// one dash, and a mistake gets one line: in a task's log, a usage text buries the cause.
pub fn parse_arguments<P: clap::Parser>(prefix: &[&str]) -> P {
    let mut all: Vec<OsString> = std::env::args_os().collect();
    let is_ours = all.iter().skip(1).take(prefix.len()).eq(prefix.iter().copied())
        && all
            .get(prefix.len() + 1)
            .is_some_and(|command| ["once", "run", "deregister"].iter().any(|ours| command == ours));
    if !is_ours {
        return P::parse_from(all);
    }
    for argument in all.iter_mut().skip(1).take_while(|argument| *argument != "--") {
        if matches!(argument.as_encoded_bytes(), [b'-', first, _, ..] if first.is_ascii_lowercase()) {
            *argument = [OsString::from("-"), std::mem::take(argument)].into_iter().collect();
        }
    }
    // This check comes before clap, whose message would repeat the token.
    if all.iter().any(|argument| argument == "--token" || argument.as_encoded_bytes().starts_with(b"--token=")) {
        refuse("error: other users can see a token that is an argument; set CONSUL_HTTP_TOKEN, or give --token-file");
    }
    P::try_parse_from(all).unwrap_or_else(|error| match error.kind() {
        ErrorKind::DisplayHelp | ErrorKind::DisplayVersion => error.exit(),
        _ => {
            let text = error.render().to_string();
            let is_noise = |line: &&str| line.is_empty() || line.starts_with("tip: to pass");
            let lines = text
                .lines()
                .map(str::trim)
                .take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
            refuse(&lines.filter(|line| !is_noise(line)).collect::<Vec<_>>().join(" ").replace(" tip:", ";"))
        }
    })
}

fn refuse(line: &str) -> ! {
    super::note(line);
    std::process::exit(2)
}
