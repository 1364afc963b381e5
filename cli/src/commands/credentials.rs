//! `pillion credentials`.

use std::path::PathBuf;

use pillion_bus::NatsArgs;
use pillion_sys::UsageError;

use crate::args::Roles;
use crate::nats_users::{self, Issuer};
use crate::output::{note, print_json};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pillion credentials node bootstrap --node pi5 --file pi5.nk --users /etc/nats/users.json
  pillion credentials publisher --file ci.creds --signing-key account.nk")]
pub(crate) struct Credentials {
    #[command(flatten)]
    user: Roles,
    /// Where the secret goes. If the file has a key already, the user keeps it and gets these permissions
    #[arg(long, value_name = "FILE")]
    file: PathBuf,
    /// Add the user to this list, which nats-server's configuration includes [default: print the entry]
    #[arg(long, value_name = "FILE", conflicts_with = "signing_key")]
    users: Option<PathBuf>,
    /// For a server with an operator: the file that holds the account's seed, or that of one of its signing keys
    #[arg(long, value_name = "FILE")]
    signing_key: Option<PathBuf>,
    /// The account's public key, if --signing-key is not the account's own
    #[arg(long, value_name = "KEY", requires = "signing_key")]
    account: Option<String>,
}

impl Credentials {
    pub(crate) fn run(self, nats: &NatsArgs) -> anyhow::Result<()> {
        let grants = self.user.grants(nats)?;
        // A user whose lists are empty may do anything.
        if grants.publish.is_empty() {
            return Err(UsageError("an audit needs no NATS user".into()).into());
        }
        let (user, shown) = (nats_users::key_in_or_new(&self.file)?, self.file.display());
        if let Some(signing_key) = &self.signing_key {
            let jwt = Issuer::read(signing_key, self.account)?.sign(&user, &self.user.name(), &grants)?;
            nats_users::write_creds(&self.file, &user, &jwt)?;
            note(format_args!("wrote {shown}; give it to the programs as --creds (NATS_CREDS)"));
            return Ok(());
        }
        let entry = nats_users::entry(&user, &grants);
        // The secret comes first, so that a kill cannot leave a user whose key nobody has.
        nats_users::write_seed(&self.file, &user)?;
        note(format_args!("wrote {shown}; give it to the programs as --nkey (NATS_NKEY)"));
        match &self.users {
            Some(users) => {
                nats_users::add_to_list(users, entry)?;
                note(format_args!(
                    "the user is in {}; run `nats-server --signal reload` on each server",
                    users.display()
                ));
                Ok(())
            }
            None => {
                note("add this entry to the `users` of each NATS server, and run `nats-server --signal reload`");
                print_json(&entry)
            }
        }
    }
}
