//! Says whether Envoy is connected and configured, and why not: at `/readyz`, in metrics and in the log.

use std::convert::Infallible;
use std::sync::Arc;

use pillion_envoy::Admin;
use pillion_envoy::relay::{Report, State};
use pillion_runtime::Probes;
use pillion_schemas::{Fault, Reason};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use tokio::sync::watch;

use crate::standalone::{CommandError, with_hint};

/// What the source has last found.
#[derive(Clone, Default, PartialEq)]
struct Standing {
    /// What is in use no longer holds, for this cause.
    check: Option<Fault>,
    /// The current credentials could not be taken up. Those in use may still do.
    refresh: Option<Fault>,
    is_stopping: bool,
}

/// Returns what keeps requests, or changes in Consul, from getting through.
fn problem(state: &State, standing: &Standing) -> Option<Fault> {
    let waiting = |what| Fault::passing(Reason::EnvoyNotConnected, what);
    let own = match state {
        State::Accepted => None,
        State::NoEnvoy => Some(waiting("Envoy has not connected to the relay")),
        State::Loading => Some(waiting("Envoy has yet to be sent its listeners")),
        State::Failing(fault) | State::Silent(fault) => Some(fault.clone()),
        State::Rejected(fault) => return Some(fault.clone()),
    };
    // A refresh goes through every step, so its fault says more than the symptom does.
    let symptom = standing.check.clone().or(own)?;
    Some(standing.refresh.clone().unwrap_or(symptom))
}

fn as_fault(error: &CommandError) -> Fault {
    match error {
        CommandError::Fault(fault) | CommandError::Refused(fault) => fault.clone(),
        other => Fault::stalled(Reason::ConsulRefused, other.to_string()),
    }
}

pub(super) struct Health {
    reports: watch::Receiver<Report>,
    standing: watch::Sender<Standing>,
    admin: Admin,
}

impl Health {
    pub(super) fn new(reports: watch::Receiver<Report>, admin: Admin) -> Self {
        Self { reports, standing: Default::default(), admin }
    }

    pub(super) fn checked(&self, error: Option<&CommandError>) {
        self.standing.send_modify(|standing| standing.check = error.map(as_fault));
    }

    pub(super) fn refreshed(&self, error: Option<&CommandError>) {
        self.standing.send_modify(|standing| {
            standing.refresh = error.map(as_fault);
            standing.check.take_if(|_| error.is_none());
        });
    }

    pub(super) fn stopping(&self) {
        self.standing.send_modify(|standing| standing.is_stopping = true);
    }

    fn problem(&self) -> Option<Fault> {
        problem(&self.reports.borrow().state, &self.standing.borrow())
    }

    pub(super) async fn log_changes(&self) -> Infallible {
        let (mut reports, mut standing) = (self.reports.clone(), self.standing.subscribe());
        let mut last = (self.problem(), None);
        loop {
            tokio::select! {
                Ok(()) = reports.changed() => {}
                _ = standing.changed() => {}
            }
            let now = (self.problem(), standing.borrow().refresh.clone());
            match &now {
                _ if now == last => {}
                (Some(fault), _) if fault.reason == Reason::EnvoyNotConnected => tracing::debug!("{fault}"),
                (Some(fault), _) => tracing::warn!(hint = fault.hint(), "not ready: {fault}"),
                (None, Some(fault)) => tracing::warn!(hint = fault.hint(), "the credentials in use stay so: {fault}"),
                (None, None) => tracing::info!("Envoy is connected, and has accepted its configuration"),
            }
            last = now;
        }
    }
}

#[derive(Clone)]
pub(super) struct Page(pub(super) Arc<Health>);

impl Probes for Page {
    async fn problem(&self) -> Option<String> {
        if self.0.standing.borrow().is_stopping {
            return Some("stopping".into());
        }
        if let Some(fault) = self.0.problem() {
            return Some(with_hint(&fault));
        }
        let problem = match self.0.admin.state().await {
            Ok(state) if state == "LIVE" => return None,
            Ok(state) => format!("Envoy says that it is {state}"),
            Err(error) => format!("Envoy's admin interface does not answer: {error}"),
        };
        let hint = "If that lasts, see Envoy's log, and restart `run`";
        Some(with_hint(&Fault::passing(Reason::EnvoyNotConnected, problem).with_hint(hint)))
    }

    fn metrics(&self) -> String {
        let (Report { state, streams, .. }, standing) =
            (self.0.reports.borrow().clone(), self.0.standing.borrow().clone());
        let gauge = |holds: bool| ConstGauge::new(i64::from(holds));
        let mut registry = Registry::with_prefix("pillion");
        registry.register("xds_connected", "1 while Envoy has a stream to Consul", gauge(state.is_connected()));
        registry.register(
            "xds_accepted",
            "1 while Envoy has accepted all that it was sent",
            gauge(state == State::Accepted),
        );
        registry.register("xds_streams", "Streams that Consul has answered", ConstCounter::new(streams));
        let stale = gauge(standing.refresh.is_some());
        registry.register("refresh_failing", "1 while a new token, certificate or login cannot be taken up", stale);
        if let Some(fault) = problem(&state, &standing) {
            let labelled = registry.sub_registry_with_label(("reason".into(), fault.reason.as_str().into()));
            labelled.register("not_ready", "1 for the reason that /readyz gives", gauge(true));
        }
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_client::encoding::prometheus_text::encode(&mut text, &registry);
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_token_that_fails_is_the_cause_only_once_the_old_one_has_failed_too() {
        let fault = |reason| Some(Fault::stalled(reason, ""));
        let reason = |state, check, refresh| {
            problem(&state, &Standing { check, refresh, is_stopping: false }).map(|fault| fault.reason)
        };
        assert_eq!(reason(State::Accepted, None, fault(Reason::TokenDenied)), None);
        assert_eq!(reason(State::Accepted, fault(Reason::TokenNotFound), None), Some(Reason::TokenNotFound));
        let both = reason(State::Accepted, fault(Reason::TokenNotFound), fault(Reason::TokenDenied));
        assert_eq!(both, Some(Reason::TokenDenied));
        assert_eq!(reason(State::Loading, None, None), Some(Reason::EnvoyNotConnected));
    }
}
