//! Consul's ingress-gateway entries, beside the jobs that declare them.

use std::collections::{BTreeMap, BTreeSet};

use pillion_consul::{ConfigEntry, Consul, Listing, is_enterprise_only};
use pillion_consul_config::defaults::{GLOBAL, PROXY_DEFAULTS, SERVICE_DEFAULTS};
use pillion_consul_config::{DEFAULT_TENANCY, Difference, differences, marks};
use pillion_ingress::mismatch::{Mismatch, mismatches};
use pillion_schemas::kinds::Tenancy;
use pillion_schemas::kinds::ingress::ENTRY_KIND;
use pillion_schemas::text::quote;
use pillion_schemas::{Fault, Reason};

use crate::catalog::{Catalog, hides_services};
use crate::inventory::Inventory;
use crate::repairs::Candidate;
use crate::report::AuditReport;
use crate::report::Check::Ingress;
use crate::words::shell_word;

/// A gateway holds all that is known under one name in one namespace. Consul takes names that differ in case for the same.
#[derive(Default)]
struct Gateway {
    stored: Option<ConfigEntry>,
    /// The key is the subject of the job that declares the entry.
    declared: BTreeMap<String, ConfigEntry>,
    stopped_jobs: BTreeSet<String>,
}

struct ConsulEntries {
    gateways: Vec<ConfigEntry>,
    defaults: Vec<ConfigEntry>,
    global: Option<ConfigEntry>,
    /// If this is set, the lists may lack some entries, and it says why.
    hidden: Option<Fault>,
    /// The entry of a job that names no Consul namespace is taken to be here. It is unset on the open-source build.
    home: Tenancy,
}

async fn read(consul: &Consul, jobs_name_namespaces: bool) -> Result<ConsulEntries, Fault> {
    // With no name, the agent answers for its own datacenter, whose copy is at most a little behind.
    let primary = consul.agent().await.map(|agent| agent.primary_datacenter).unwrap_or_default();
    let list = async |consul: &Consul| {
        let gateways = consul.config_entries(&primary, ENTRY_KIND).await?;
        Ok::<_, Fault>((gateways, consul.config_entries(&primary, SERVICE_DEFAULTS).await?))
    };
    let first_tenancy = |(gateways, defaults): &(Listing, Listing)| {
        let first = gateways.entries.iter().chain(&defaults.entries).next();
        first.map(|entry| Tenancy::of(&entry.fields)).unwrap_or_default()
    };
    let mut lists = list(consul).await?;
    let (mut home, mut global_tenancy) = (first_tenancy(&lists), Tenancy::default());
    // Only Consul Enterprise says where an entry is.
    if jobs_name_namespaces || home.namespace.is_some() {
        match list(&consul.within(&Tenancy::new(None, Some(Listing::ALL_NAMESPACES)))).await {
            Err(fault) if is_enterprise_only(&fault) => {}
            everywhere => {
                lists = everywhere?;
                global_tenancy = Tenancy::new(None, Some(DEFAULT_TENANCY));
                home = home.or(&global_tenancy).or(&first_tenancy(&lists));
            }
        }
    }
    let (gateways, defaults) = lists;
    let (global, _) = consul.within(&global_tenancy).config_entry(&primary, PROXY_DEFAULTS, GLOBAL).await?;
    let denied = hides_services(consul, &primary).await?;
    let hidden = (denied || gateways.is_filtered || defaults.is_filtered).then(|| {
        let message = "Consul's token lacks service:read on some services, so their entries are hidden from it";
        let rule = pillion_consul::Permission::ReadServices.rule();
        let hint = format!("Set `CONSUL_HTTP_TOKEN` to one whose policy has: `{rule}`");
        Fault::stalled(Reason::TokenDenied, message).with_hint(hint)
    });
    Ok(ConsulEntries { gateways: gateways.entries, defaults: defaults.entries, global, hidden, home })
}

pub(crate) async fn check(inventory: &Inventory, catalog: &Catalog, consul: &Consul, report: &mut AuditReport) {
    let jobs = inventory.regions.iter().flat_map(|region| &region.jobs);
    let jobs_name_namespaces = jobs.flat_map(|job| job.ingress_entries()).any(|(_, namespace, _)| namespace.is_some());
    let stored = report.or_unchecked(&[Ingress], "all entries", read(consul, jobs_name_namespaces).await);
    if let Some(fault) = stored.as_ref().and_then(|stored| stored.hidden.as_ref()) {
        report.unchecked(&[Ingress], "other entries, and all protocols", fault);
    }
    let whole = stored.as_ref().filter(|stored| stored.hidden.is_none());
    for gateway in gateways(inventory, stored.as_ref()).into_values() {
        let Some(entry) = gateway.stored.iter().chain(gateway.declared.values()).next() else { continue };
        let prefix = entry.tenancy.namespace.as_ref().map_or(String::new(), |namespace| format!("{namespace}/"));
        let subject = format!("entry {prefix}{}", entry.name);
        match (gateway.judge(whole.is_some()), &inventory.unseen_jobs) {
            // An earlier version of its job still runs, as it does beside a canary.
            (Some(fault), _) if fault.reason == Reason::EntryUndeclared && catalog.has_service(&entry.name) => {}
            (Some(fault), Some(unseen)) if fault.reason == Reason::EntryUndeclared => {
                report.unchecked(&[Ingress], &subject, unseen)
            }
            (Some(fault), _) => {
                report.found(Ingress, &subject, &fault);
                if fault.reason == Reason::EntryUndeclared {
                    report.propose(Ingress, &subject, Candidate::Entry(entry.clone()));
                }
            }
            (None, _) => {}
        }
        let Some(ConsulEntries { defaults, global, .. }) = whole else { continue };
        for entry in gateway.stored.iter().chain(gateway.declared.values()) {
            for Mismatch { service, namespace, listener_speaks, service_speaks } in
                mismatches(entry, defaults, global.as_ref())
            {
                let service = format!("{}{}", quote(&service), Tenancy::new(None, namespace.as_deref()));
                let fault = Fault::stalled(Reason::ProtocolMismatch, format!("a listener for {service} speaks {listener_speaks}, and that service {service_speaks}, so Consul refuses the entry"))
                    .with_hint(format!("Set `Protocol = \"{listener_speaks}\"` in the service-defaults of {service}, or change the listener's protocol"));
                report.found(Ingress, &subject, &fault);
            }
        }
    }
}

fn gateways(inventory: &Inventory, stored: Option<&ConsulEntries>) -> BTreeMap<String, Gateway> {
    let mut all = BTreeMap::<_, Gateway>::new();
    for entry in stored.iter().flat_map(|stored| &stored.gateways) {
        all.entry(entry.tenancy.qualify(&entry.name).to_lowercase()).or_default().stored = Some(entry.clone());
    }
    for (region, job) in inventory.regions.iter().flat_map(|region| region.jobs.iter().map(move |job| (region, job))) {
        for (name, namespace, fields) in job.ingress_entries() {
            let (namespace, partition) = match stored.map(|stored| &stored.home) {
                Some(Tenancy { namespace: Some(home), partition }) => (namespace.or(Some(home)), partition.as_deref()),
                Some(_) => (None, None),
                None => (namespace, None),
            };
            let tenancy = Tenancy::new(None, namespace);
            let gateway = all.entry(tenancy.qualify(name).to_lowercase()).or_default();
            if job.stop {
                gateway.stopped_jobs.insert(region.job_subject(job));
            } else {
                let mut fields = fields.clone();
                fields.extend([("Namespace".into(), namespace.into()), ("Partition".into(), partition.into())]);
                let entry =
                    ConfigEntry { kind: ENTRY_KIND.into(), name: name.into(), tenancy, fields, ..Default::default() };
                gateway.declared.insert(region.job_subject(job), entry);
            }
        }
    }
    all
}

impl Gateway {
    /// With `sees_all`, an entry that was not listed is not there.
    fn judge(&self, sees_all: bool) -> Option<Fault> {
        let owner = self.stored.as_ref().and_then(|entry| entry.meta(marks::OWNER));
        let owner = owner.map(|owner| format!("the pillion {}", quote(owner)));
        let writers = Vec::from_iter(self.declared.keys().cloned().chain(owner));
        if writers.len() > 1 {
            let message = format!("{} declare it, and the last to write wins", writers.join(" and "));
            let hint = "Give each gateway a service name of its own, or declare it in one place only";
            return Some(Fault::stalled(Reason::Conflict, message).with_hint(hint));
        }
        match (&self.stored, self.declared.first_key_value()) {
            (Some(stored), None) if writers.is_empty() => {
                let history =
                    self.stopped_jobs.first().map_or(String::new(), |job| format!("; {job} did, and is stopped"));
                let fault =
                    Fault::stalled(Reason::EntryUndeclared, format!("neither a job nor pillion declares it{history}"));
                let namespace = stored.tenancy.namespace.as_ref();
                let flag = namespace.map_or(String::new(), |name| format!(" --namespace {}", shell_word(name)));
                Some(fault.with_hint(format!(
                    "If it is left over, run `consul config delete -kind {ENTRY_KIND} -name {}{flag}`. To keep it, apply what `pillion export --from consul{flag}` prints",
                    shell_word(&stored.name)
                )))
            }
            (None, Some((job, _))) if sees_all => Some(
                Fault::stalled(Reason::EntryDiffers, format!("{job} declares it, and Consul does not have it"))
                    .with_hint("Submit the job again"),
            ),
            (Some(stored), Some((job, declared))) => {
                let shown =
                    |value: &serde_json::Value| if value.is_null() { "unset".into() } else { value.to_string() };
                // A header may hold a secret, also where a whole listener or service differs.
                let field =
                    |Difference { path, before, after }| match format!("{path}{before}{after}").contains("Headers") {
                        true => format!("{path} differs"),
                        false => format!("{path} is {}, not {}", shown(&before), shown(&after)),
                    };
                // Neither `Meta` nor the case of the name is compared.
                let declared = ConfigEntry { name: stored.name.clone(), meta: stored.meta.clone(), ..declared.clone() };
                let fields = Vec::from_iter(differences(Some(stored), &declared).into_iter().map(field));
                (!fields.is_empty()).then(|| {
                    Fault::stalled(Reason::EntryDiffers, format!("it differs from {job}: {}", fields.join("; ")))
                })
            }
            _ => None,
        }
    }
}
