//! `pillion doctor`: each thing that a proxy needs of Consul, checked in turn. It changes nothing.

use std::time::SystemTime;

use pillion_consul::{Certificate, Consul, ConsulArgs, GrpcArgs, Permission, TenancyArgs};
use pillion_envoy::{ProbeDepth, XdsConnector, bootstrap as envoy};
use pillion_schemas::kinds::ConsulName;
use pillion_schemas::kinds::proxy::ProxySpec;
use pillion_schemas::text::quote;
use pillion_schemas::{Code, Fault, Reason, Warning};
use pillion_sys::UsageError;
use serde::Serialize;

use crate::bound::Bound;
use crate::link;
use crate::ports::{check_among, on_ports_of};
use crate::readiness::{Candidate, Review};

#[derive(clap::Args)]
#[group(id = "doctor")]
pub struct Args {
    /// Also check that this registered proxy would be given its configuration
    #[arg(long, env = "PILLION_PROXY_ID", value_name = "ID")]
    proxy_id: Option<ConsulName>,
    /// Also check that the token may run a proxy for this service, registered or not; it has a certificate issued
    #[arg(long, env = "PILLION_SERVICE", value_name = "NAME")]
    service: Option<ConsulName>,
    #[command(flatten)]
    consul: ConsulArgs,
    #[command(flatten)]
    tenancy: TenancyArgs,
    #[command(flatten)]
    grpc: GrpcArgs,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    Warning,
    Failed,
    /// An earlier failure makes it pointless.
    Skipped,
}

#[derive(Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub verdict: Verdict,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Code>,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy: Option<String>,
}

#[derive(Default)]
struct Report(Vec<Finding>);

impl Report {
    fn say(&mut self, check: &'static str, verdict: Verdict, message: impl Into<String>) {
        self.0.push(Finding { check, verdict, reason: None, message: message.into(), hint: None, policy: None });
    }

    fn fail(&mut self, check: &'static str, fault: &Fault) {
        let (reason, hint) = (Some(fault.reason.into()), Some(fault.hint().into()));
        let (message, policy) = (fault.message().into(), fault.policy().map(Into::into));
        self.0.push(Finding { check, verdict: Verdict::Failed, reason, message, hint, policy });
    }

    fn judge<T>(
        &mut self,
        check: &'static str,
        found: Result<T, Fault>,
        describe: impl FnOnce(&T) -> String,
    ) -> Option<T> {
        found
            .inspect(|found| self.say(check, Verdict::Ok, describe(found)))
            .inspect_err(|fault| self.fail(check, fault))
            .ok()
    }

    fn pass(&mut self, check: &'static str, warning: Option<Warning>, otherwise: String) {
        let Some(Warning { reason, message }) = warning else { return self.say(check, Verdict::Ok, otherwise) };
        let hint = if let Code::Known(reason) = reason { Some(reason.fix().into()) } else { None };
        self.0.push(Finding { check, verdict: Verdict::Warning, reason: Some(reason), message, hint, policy: None });
    }

    fn certificates(&mut self, all: &[Certificate]) {
        for found in all {
            let good = format!("{} ({}) is valid until {}", found.role, quote(&found.subject), found.not_after);
            let warning = found.warning(SystemTime::now().into());
            if !self.0.iter().any(|known| known.message == *warning.as_ref().map_or(&good, |warning| &warning.message))
            {
                self.pass("certificate", warning, good);
            }
        }
    }
}

impl Args {
    pub async fn examine(&self) -> Result<Vec<Finding>, UsageError> {
        let (consul, mut report) = (Consul::new(&self.consul).map_err(UsageError)?, Report::default());
        self.steps(&consul.within(&self.tenancy.tenancy()), &mut report).await;
        let optional = [self.service.as_ref().map(|_| "service"), self.proxy_id.as_ref().map(|_| "proxy")];
        for check in ["leader", "token", "connect", "grpc"].into_iter().chain(optional.into_iter().flatten()) {
            if report.0.iter().all(|finding| finding.check != check) {
                report.say(check, Verdict::Skipped, "it needs what failed above");
            }
        }
        Ok(report.0)
    }

    /// `None` at the first failure that would be the cause of every later one.
    async fn steps(&self, consul: &Consul, report: &mut Report) -> Option<()> {
        let leader = consul.with_token(None).leader().await;
        let answers = leader.as_ref().err().filter(|fault| fault.reason != Reason::ConsulNoLeader).cloned();
        report.judge("agent", answers.map_or(Ok(()), Err), |()| format!("{} answers", consul.address()))?;
        report.certificates(&consul.certificates());
        report.judge("leader", leader, |address| format!("{address} leads"))?;
        token(consul, report).await?;
        let connect = report.judge("connect", consul.check_connect().await, |()| "Connect is on".into());

        let spec = ProxySpec::default();
        let approach = |route| XdsConnector { consul, grpc: &self.grpc, spec: &spec, route };
        let port = async { Ok(approach(self.grpc.endpoint(consul, None).await?).open(ProbeDepth::Version).await?.0) };
        let port = report.judge("grpc", port.await, |link| {
            let version =
                link.route.agent.as_ref().map_or(String::new(), |agent| format!(", from Consul {}", agent.version));
            format!("{} speaks xDS {}{version}", link.route.address, link.xds)
        });
        report.certificates(port.as_ref().map_or(&[], |link| &link.certificates));
        connect?;
        if let Some(name) = &self.service {
            let allowed = async {
                // Until 2.1, an agent hands a certificate from its cache to any token.
                let write = Permission::WriteService(name.to_string()).within(consul.tenancy());
                Review::new(consul, vec![write], None).await?.check_rights(true, None)?;
                consul.check_leaf(name.as_str()).await
            };
            report.judge("service", allowed.await, |()| format!("a proxy may stand for {}", quote(name.as_str())));
        }
        let (id, route) = (self.proxy_id.as_ref()?.as_str(), port?.route);
        let bootstrap = async {
            let found = consul.service(id, id).await?;
            let proxy = link::as_proxy(id, found.as_ref())?;
            let review = Review::new(consul, Vec::new(), Some(proxy)).await?;
            review.check_rights(false, None)?;
            let approach = approach(route);
            let link = review.admit(&approach, Candidate { proxy, node_name: None, awaits_resources: true }).await?;
            // Where its admin interface and `/ready` will listen is not known here, and port 0 meets no other.
            let unknown = Some(([127, 0, 0, 1], 0).into());
            let entry_ports = review.entry_ports().into();
            let options = envoy::Options { admin: unknown, ready: unknown, entry_ports, ..envoy::Options::default() };
            envoy::render(proxy, &link, None, &options, &envoy::environment())?;
            let bound = Bound::new(&approach, proxy, &options);
            let listed = on_ports_of(consul, proxy, &bound).await?;
            Ok([check_among(proxy, &listed)?, bound.check(proxy, &listed)?].concat().pop().or(review.warning()))
        };
        match bootstrap.await {
            Ok(warning) => report.pass("proxy", warning, format!("{} would be given its configuration", quote(id))),
            Err(fault) => report.fail("proxy", &fault),
        }
        Some(())
    }
}

async fn token(consul: &Consul, report: &mut Report) -> Option<()> {
    let given = consul.token().await.inspect_err(|fault| report.fail("token", fault)).ok()?.is_some();
    match consul.token_facts().await {
        Ok(None) => report.say("token", Verdict::Ok, "ACLs are off, so none is needed"),
        // The anonymous token may be enough. What follows will tell.
        _ if !given => report.say("token", Verdict::Ok, "none was given, so the agent's default applies"),
        Ok(Some(facts)) => {
            let until = facts.expires.map_or("does not expire".into(), |end| format!("is valid until {end}"));
            let good = format!("the token with the accessor {} {until}", facts.accessor);
            report.pass("token", facts.warning(SystemTime::now().into()), good);
        }
        Err(fault) => {
            report.fail("token", &fault);
            return None;
        }
    }
    Some(())
}
