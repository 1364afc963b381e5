//! Usage: pillion-man DIRECTORY
//!
//! Writes a manual page for each command and each service's program, from the definitions that parse their flags.
//! It is a program of its own so that the programs which ship do not grow.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Context;
use clap::Command;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// This maps a page's name to its text, in roff.
type Pages = BTreeMap<String, String>;

fn main() -> anyhow::Result<()> {
    let directory = PathBuf::from(std::env::args_os().nth(1).context("usage: pillion-man DIRECTORY")?);
    for (name, text) in pages()? {
        let file = directory.join(format!("{name}.1"));
        std::fs::write(&file, text).with_context(|| format!("cannot write {}", file.display()))?;
    }
    Ok(())
}

fn pages() -> anyhow::Result<Pages> {
    let pillion = pillion::definition();
    let services = pillion.find_subcommand("serve").context("there is no `serve` command")?.get_subcommands();
    let programs = services.map(|service| service_program(service, &pillion));
    let mut pages = Pages::new();
    for program in programs.chain([pillion.clone()]) {
        let mut program = program.disable_help_subcommand(true);
        program.build();
        add_pages(&program, &mut pages)?;
    }
    Ok(pages)
}

/// A service's own program takes what `pillion serve SERVICE` takes.
fn service_program(service: &Command, pillion: &Command) -> Command {
    let name = format!("pillion-{}", service.get_name());
    let about = service.get_about().map(ToString::to_string).unwrap_or_default();
    let description = format!("{about}\n\n`pillion serve {}` does the same as this program.", service.get_name());
    let program = service.clone().bin_name(&name).display_name(&name).version(VERSION).long_about(description);
    // The directory plugin is the only service that does not use NATS, whose flags are the global ones.
    if name == "pillion-csi-dir" {
        return program;
    }
    program.args(pillion.get_arguments().filter(|flag| flag.is_global_set()))
}

fn add_pages(command: &Command, pages: &mut Pages) -> anyhow::Result<()> {
    let name = page_name(command);
    match pages.get_mut(&name) {
        // The program `pillion-node` and the command `pillion node` have to share a page.
        Some(page) => {
            let heading = format!("COMMANDS OF {}", command.get_bin_name().unwrap_or_default());
            page.push_str(&subcommand_list(command, &heading).render());
        }
        None => drop(pages.insert(name, render(command)?)),
    }
    // The services have their pages already, under their programs' names.
    if command.get_name() != "serve" {
        visible_subcommands(command).try_for_each(|inner| add_pages(inner, pages))?;
    }
    Ok(())
}

fn page_name(command: &Command) -> String {
    command.get_display_name().unwrap_or(command.get_name()).replace("pillion-serve-", "pillion-")
}

fn visible_subcommands(command: &Command) -> impl Iterator<Item = &Command> {
    command.get_subcommands().filter(|inner| !inner.is_hide_set())
}

fn render(command: &Command) -> anyhow::Result<String> {
    // This is the usage that `--help` prints. clap_mangen's own lists every flag, but none of their values.
    let usage = command.clone().render_usage().to_string().replace("Usage: ", "");
    // A page has no date, so that it is the same whenever it is made. roff needs quotes around an empty argument.
    let man = Man::new(command.clone().override_usage(usage))
        .title(page_name(command).to_uppercase())
        .date("\"\"")
        .source(format!("pillion {VERSION}"));
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    // Flags and variables must not be hyphenated, or a search would miss them.
    Roff::new().control("nh", []).control("ad", ["l"]).to_writer(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    man.render_description_section(&mut page)?;
    subcommand_list(command, "COMMANDS").to_writer(&mut page)?;
    man.render_options_section(&mut page)?;
    examples(command).to_writer(&mut page)?;
    Ok(String::from_utf8(page)?)
}

fn subcommand_list(command: &Command, heading: &str) -> Roff {
    let mut list = Roff::new();
    if visible_subcommands(command).next().is_some() {
        list.control("SH", [heading]);
    }
    for inner in visible_subcommands(command) {
        list.control("TP", []).text([bold(page_name(inner)), roman("(1)")]);
        list.text([roman(inner.get_about().map(ToString::to_string).unwrap_or_default())]);
    }
    list
}

/// Renders the text that ends `--help`. It has paragraphs of notes, and then indented examples under a label.
fn examples(command: &Command) -> Roff {
    let text = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let mut roff = Roff::new();
    for paragraph in text.split_terminator("\n\n") {
        match paragraph.split_once(":\n") {
            Some(("Example" | "Examples", lines)) => {
                roff.control("SH", ["EXAMPLES"]);
                for line in lines.lines() {
                    roff.text([roman(line.trim())]).control("br", []);
                }
            }
            _ if roff == Roff::new() => drop(roff.control("SH", ["NOTES"]).text([roman(paragraph)])),
            _ => drop(roff.control("PP", []).text([roman(paragraph)])),
        }
    }
    roff
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the pages without roff's escapes for a hyphen and for fonts.
    fn plain_pages() -> Pages {
        let plain = |text: String| text.replace(r"\-", "-").replace(r"\fB", "").replace(r"\fR", "");
        pages().unwrap().into_iter().map(|(name, text)| (name, plain(text))).collect()
    }

    fn check_documented(command: &Command, name: &str, pages: &Pages) {
        let page = pages.get(name).unwrap_or_else(|| panic!("{name} has no page"));
        for flag in command.get_arguments().filter(|flag| !flag.is_hide_set()) {
            let long = flag.get_long().map(|long| format!("--{long}"));
            let variable = flag.get_env().map(|variable| variable.display().to_string());
            for word in long.into_iter().chain(variable) {
                assert!(page.contains(&word), "{name} does not mention {word}");
            }
        }
        for inner in visible_subcommands(command) {
            let parent = if name == "pillion-serve" { "pillion" } else { name };
            let inner_name = format!("{parent}-{}", inner.get_name());
            assert!(page.contains(&format!("{inner_name}(1)")), "{name} does not lead to {inner_name}");
            check_documented(inner, &inner_name, pages);
        }
    }

    #[test]
    fn every_command_has_a_page_with_its_flags_and_variables() {
        check_documented(&pillion::definition(), "pillion", &plain_pages());
    }

    #[test]
    fn a_service_is_documented_as_its_own_program() {
        let pages = plain_pages();
        assert!(pages["pillion-bootstrap-once"].contains("\npillion-bootstrap once [OPTIONS]"));
        assert!(pages["pillion-resolver"].contains("NATS_URL"));
        assert!(!pages["pillion-csi-dir"].contains("NATS_URL"));
    }

    #[test]
    fn the_node_agent_and_the_node_command_share_a_page() {
        let page = &plain_pages()["pillion-node"];
        assert!(page.contains("--host-root") && page.contains("pillion-node-drain(1)"), "{page}");
    }

    #[test]
    fn notes_and_examples_have_their_own_sections() {
        let page = &plain_pages()["pillion-dev"];
        assert!(page.contains(".SH NOTES\nIt serves the node"), "{page}");
        assert!(page.contains(".SH EXAMPLES\npillion dev\n.br\npillion dev examples/quickstart"), "{page}");
    }
}
