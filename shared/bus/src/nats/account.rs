//! Reading the account's limits from the server.

use async_nats::Request;
use async_nats::jetstream::stream::Config;
use serde::Deserialize;

use super::Nats;
use crate::account::{ACCOUNT_INFO, STREAM_LIST};
use crate::{Account, Error};

#[derive(Deserialize)]
struct Page {
    total: usize,
    streams: Option<Vec<Listed>>,
}

#[derive(Deserialize)]
struct Listed {
    config: Config,
}

impl Nats {
    pub(super) async fn read_account(&self) -> Result<Account, Error> {
        let mut account: Account = self.jetstream(ACCOUNT_INFO.into(), Request::new()).await?;
        // The account's own sum of what is reserved would not do: it leaves replicas out, and 2.10 lets it wrap around.
        while account.limits_bytes() {
            let body = serde_json::json!({"offset": account.streams.len()}).to_string();
            let page: Page = self.jetstream(STREAM_LIST.into(), Request::new().payload(body.into())).await?;
            let before = account.streams.len();
            account.streams.extend(page.streams.into_iter().flatten().map(|listed| listed.config));
            if account.streams.len() == before || account.streams.len() >= page.total {
                break;
            }
        }
        Ok(account)
    }

    /// Gives the account that new streams are fitted to. A user that may not read the limits tries as if it had none.
    pub(super) async fn known_account(&self) -> Result<Account, Error> {
        match self.read_account().await {
            Err(Error::Denied(_)) => Ok(Account::default()),
            account => account,
        }
    }
}
