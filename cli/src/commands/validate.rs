//! `pillion validate`.

use pillion_client::text::words;

use crate::args::Files;
use crate::output::{Format, Output, print};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pillion validate -f web.yaml
  pillion validate -f . -o json")]
pub(crate) struct Validate {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    files: Files,
}

impl Validate {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        let messages = self.files.load(&Default::default())?.into_iter();
        print(match self.output.format {
            Format::Text => Vec::from_iter(messages.map(|one| format!("{} is valid", words(one.key)))).join("\n"),
            Format::Json => format!("[\n{}\n]", Vec::from_iter(messages.map(|one| one.body)).join(",\n")),
        })
    }
}
