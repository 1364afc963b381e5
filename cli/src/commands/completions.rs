//! `pillion completions`.

use clap_complete::Generator;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pillion completions bash > ~/.local/share/bash-completion/completions/pillion
  pillion completions zsh > ~/.zfunc/_pillion
  pillion completions fish > ~/.config/fish/completions/pillion.fish")]
pub(crate) struct Completions {
    shell: Shell,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Shell {
    Bash,
    Zsh,
    Fish,
}

impl Completions {
    pub(crate) fn run(self, command: clap::Command) -> anyhow::Result<()> {
        let (mut command, mut script) = (command.bin_name("pillion"), Vec::new());
        command.build();
        // The script goes into memory first, because the generators panic on a closed pipe.
        match self.shell {
            Shell::Bash => clap_complete::shells::Bash.generate(&command, &mut script),
            Shell::Zsh => clap_complete::shells::Zsh.generate(&command, &mut script),
            Shell::Fish => clap_complete::shells::Fish.generate(&command, &mut script),
        }
        crate::output::print(String::from_utf8_lossy(&script).trim_end())
    }
}
