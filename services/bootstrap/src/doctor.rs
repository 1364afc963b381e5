//! Runs `pillion doctor`, which checks in turn each thing that a proxy needs of Consul.
//! It registers nothing, though `--service` has Consul issue a certificate.

use std::time::SystemTime;

use pillion_consul::{Certificate, Consul, ConsulArgs, GrpcArgs, Permission, TenancyArgs};
use pillion_envoy::{ProbeDepth, XdsConnection, XdsConnector, bootstrap};
use pillion_schemas::kinds::ConsulName;
use pillion_schemas::kinds::proxy::ProxySpec;
use pillion_schemas::text::quote;
use pillion_schemas::{Code, Fault, Reason, Warning};
use pillion_sys::UsageError;
use serde::Serialize;

use crate::ports::{HostListeners, check_port, services_on_ports_of};
use crate::readiness::AccessReview;
use crate::registration::require_proxy;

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
    /// An earlier failure makes the check pointless.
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
struct Findings(Vec<Finding>);

impl Findings {
    fn add(&mut self, check: &'static str, verdict: Verdict, message: impl Into<String>) {
        self.0.push(Finding { check, verdict, reason: None, message: message.into(), hint: None, policy: None });
    }

    fn fail(&mut self, check: &'static str, fault: &Fault) {
        let (reason, hint) = (Some(fault.reason.into()), Some(fault.hint().into()));
        let (message, policy) = (fault.message().into(), fault.policy().map(Into::into));
        self.0.push(Finding { check, verdict: Verdict::Failed, reason, message, hint, policy });
    }

    fn add_result<T>(
        &mut self,
        check: &'static str,
        found: Result<T, Fault>,
        describe: impl FnOnce(&T) -> String,
    ) -> Option<T> {
        match &found {
            Ok(found) => self.add(check, Verdict::Ok, describe(found)),
            Err(fault) => self.fail(check, fault),
        }
        found.ok()
    }

    fn pass(&mut self, check: &'static str, warning: Option<Warning>, otherwise: String) {
        match warning {
            Some(warning) => self.warn(check, warning),
            None => self.add(check, Verdict::Ok, otherwise),
        }
    }

    fn warn(&mut self, check: &'static str, Warning { reason, message }: Warning) {
        let hint = if let Code::Known(reason) = reason { Some(reason.fix().into()) } else { None };
        self.0.push(Finding { check, verdict: Verdict::Warning, reason: Some(reason), message, hint, policy: None });
    }

    fn certificates(&mut self, all: &[Certificate]) {
        for found in all {
            let good = format!("{} ({}) is valid until {}", found.role, quote(&found.subject), found.not_after);
            let warning = found.warning(SystemTime::now().into());
            let message = warning.as_ref().map_or(&good, |warning| &warning.message);
            if self.0.iter().all(|known| known.message != *message) {
                self.pass("certificate", warning, good);
            }
        }
    }
}

impl Args {
    pub async fn examine(&self) -> Result<Vec<Finding>, UsageError> {
        let (consul, mut findings) = (Consul::new(&self.consul).map_err(UsageError)?, Findings::default());
        self.run_checks(&consul.within(&self.tenancy.tenancy()), &mut findings).await;
        let optional = [self.service.as_ref().map(|_| "service"), self.proxy_id.as_ref().map(|_| "proxy")];
        for check in ["leader", "token", "connect", "grpc"].into_iter().chain(optional.into_iter().flatten()) {
            if findings.0.iter().all(|finding| finding.check != check) {
                findings.add(check, Verdict::Skipped, "it needs what failed above");
            }
        }
        Ok(findings.0)
    }

    /// Stops with `None` at the first failure that would be the cause of every later one.
    async fn run_checks(&self, consul: &Consul, findings: &mut Findings) -> Option<()> {
        let leader = consul.with_token(None).leader().await;
        let agent = match &leader {
            Err(fault) if fault.reason != Reason::ConsulNoLeader => Err(fault.clone()),
            _ => Ok(()),
        };
        findings.add_result("agent", agent, |()| format!("{} answers", consul.address()))?;
        findings.certificates(&consul.certificates());
        findings.add_result("leader", leader, |address| format!("{address} leads"))?;
        check_token(consul, findings).await?;
        let connect = findings.add_result("connect", consul.check_connect().await, |()| "Connect is on".into());

        let spec = ProxySpec::default();
        let connector = |endpoint| XdsConnector { consul, grpc: &self.grpc, spec: &spec, endpoint };
        let grpc = async { connector(self.grpc.endpoint(consul, None).await?).connect(ProbeDepth::Version).await };
        let grpc = findings.add_result("grpc", grpc.await, |XdsConnection { endpoint, xds, .. }| {
            let version = endpoint.agent.as_ref().map(|agent| format!(", from Consul {}", agent.version));
            format!("{} speaks xDS {xds}{}", endpoint.address, version.unwrap_or_default())
        });
        findings.certificates(grpc.as_ref().map_or(&[], |connection| &connection.certificates));
        connect?;
        if let Some(name) = &self.service {
            let allowed = check_service(consul, name.as_str()).await;
            findings.add_result("service", allowed, |()| format!("a proxy may stand for {}", quote(name.as_str())));
        }
        let id = self.proxy_id.as_ref()?.as_str();
        match check_proxy(&connector(grpc?.endpoint), id).await {
            Ok((warning, of_traffic)) => {
                findings.pass("proxy", warning, format!("{} would be given its configuration", quote(id)));
                of_traffic.into_iter().for_each(|warning| findings.warn("traffic", warning));
            }
            Err(fault) => findings.fail("proxy", &fault),
        }
        Some(())
    }
}

async fn check_service(consul: &Consul, name: &str) -> Result<(), Fault> {
    // The right is asked about too, since until 2.1 an agent hands a certificate from its cache to any token.
    let write = Permission::WriteService(name.into()).within(consul.tenancy());
    AccessReview::new(consul, vec![write], None).await?.check_rights(true, None)?;
    consul.check_leaf(name).await
}

/// Returns any warning about the proxy itself, and those about its traffic.
async fn check_proxy(connector: &XdsConnector<'_>, id: &str) -> Result<(Option<Warning>, Vec<Warning>), Fault> {
    let found = connector.consul.service(id, id).await?;
    let proxy = require_proxy(id, found.as_ref())?;
    let review = AccessReview::new(connector.consul, Vec::new(), Some(proxy)).await?;
    review.check_rights(false, None)?;
    let connection = review.probe(connector, proxy, None, true).await?;
    // Where its admin interface and `/ready` will listen is not known here, and port 0 conflicts with no other.
    let unknown = Some(([127, 0, 0, 1], 0).into());
    let options = review.bootstrap_options(bootstrap::Options { admin: unknown, ready: unknown, ..Default::default() });
    bootstrap::render(proxy, &connection, None, &options)?;
    let listeners = HostListeners::new(connector, proxy, &options);
    let listed = services_on_ports_of(connector.consul, proxy, &listeners).await?;
    let warning = [check_port(proxy, &listed)?, listeners.check(proxy, &listed)?].concat().pop().or(review.warning());
    let behind = proxy.proxy.as_ref().map(|details| details.destination_service_id.as_str());
    let mut services = Vec::new();
    for id in [Some(id), behind].into_iter().flatten().filter(|id| !id.is_empty()) {
        services.extend(connector.consul.service_and_checks(id, id).await.unwrap_or_default());
    }
    Ok((warning, review.traffic_warnings(connector.consul, proxy, &services).await))
}

async fn check_token(consul: &Consul, findings: &mut Findings) -> Option<()> {
    let given = consul.token().await.inspect_err(|fault| findings.fail("token", fault)).ok()?.is_some();
    match consul.token_info().await {
        Ok(None) => findings.add("token", Verdict::Ok, "ACLs are off, so none is needed"),
        // The anonymous token may be enough. What follows will tell.
        _ if !given => findings.add("token", Verdict::Ok, "none was given, so the agent's default applies"),
        Ok(Some(facts)) => {
            let until = facts.expires.map_or("does not expire".into(), |end| format!("is valid until {end}"));
            let good = format!("the token with the accessor {} {until}", facts.accessor);
            findings.pass("token", facts.warning(SystemTime::now().into()), good);
        }
        Err(fault) => {
            findings.fail("token", &fault);
            return None;
        }
    }
    Some(())
}
