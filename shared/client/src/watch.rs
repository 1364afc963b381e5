//! Following effective statuses for ever, through any loss of NATS.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use pillion_bus::{Consumer, Error, Event, Stream};
use pillion_schemas::{Reason, Status};
use tokio::time::{Instant, sleep, timeout_at};

use crate::client::Client;
use crate::fleet::Fleet;
use crate::selection::LabelSelector;

/// A watch asks this often whether the services still run. It is longer than a broken watch takes to show.
const PING_INTERVAL: Duration = Duration::from_secs(15);

impl Client {
    /// Calls `show` with every status that differs from the last one shown, starting from those in `shown`.
    pub async fn watch(
        &self,
        filter: &str,
        labels: &LabelSelector,
        shown: &Fleet,
        show: impl Fn(&Status) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let mut shown: HashMap<_, _> = shown.statuses().map(|status| (status.key(), status.clone())).collect();
        let mut show_if_new = |status: &Status| {
            // A stopped service's status is made anew each time, and differs in `since`.
            let is_stopped = |status: &Status| status.reason == Some(Reason::ServiceStopped.into());
            let is_same = |last: &Status| last == status || (is_stopped(last) && is_stopped(status));
            if !labels.matches(&status.labels) || shown.get(&status.key()).is_some_and(is_same) {
                return Ok(());
            }
            shown.insert(status.key(), status.clone());
            show(status)
        };
        let mut last_error = None;
        loop {
            self.bus.session().await;
            let Err(error) = self.watch_until_broken(filter, labels, &mut last_error, &mut show_if_new).await;
            if matches!(error.downcast_ref::<Error>(), None | Some(Error::Denied(_))) {
                return Err(error);
            }
            if last_error != Some(error.to_string()) {
                self.note(format_args!("{error}; still watching"));
                last_error = Some(error.to_string());
            }
            sleep(Duration::from_millis(250)).await;
        }
    }

    async fn watch_until_broken(
        &self,
        filter: &str,
        labels: &LabelSelector,
        last_error: &mut Option<String>,
        show: &mut impl FnMut(&Status) -> anyhow::Result<()>,
    ) -> anyhow::Result<Infallible> {
        let mut watch = self.bus.watch(Stream::Status, filter, Consumer::Throwaway).await?;
        let mut fleet = Fleet::default();
        while let Event::Stored(stored) = watch.next().await? {
            self.add_status(&mut fleet, stored);
        }
        *last_error = None;
        loop {
            fleet.retain_labelled(labels);
            for status in self.effective_statuses(&fleet).await? {
                show(&status)?;
            }
            let next_ping = Instant::now() + PING_INTERVAL;
            while let Ok(event) = timeout_at(next_ping, watch.next()).await {
                if let Event::Stored(stored) = event?
                    && let Some(status) = self.add_status(&mut fleet, stored)
                {
                    show(status)?;
                }
            }
        }
    }
}
