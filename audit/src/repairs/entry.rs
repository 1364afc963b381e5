//! Deletes an ingress entry that is left over.

use pillion_consul::ConfigEntry;
use pillion_nomad_api::Job;
use pillion_schemas::text::quote;
use pillion_sys::failpoint;

use super::{Backup, Plan, Prepared, Refusal, spare};

pub(super) struct Change {
    primary: String,
    entry: ConfigEntry,
}

pub(super) async fn prepare(plan: &Plan<'_>, audited: &ConfigEntry) -> Result<Prepared<'static>, Refusal> {
    let consul = plan.audit.consul.within(&audited.tenancy);
    let primary = consul.agent().await?.primary_datacenter;
    let Some(mut entry) = consul.config_entry(&primary, &audited.kind, &audited.name).await?.0 else {
        return spare("it is gone already");
    };
    if let Some(mark) = entry.meta.iter().flat_map(|meta| meta.keys()).next() {
        return spare(format!("someone has marked it, with {} in its `Meta`", quote(mark)));
    }
    check_unused(plan, &entry).await?;
    if entry.modify_index != audited.modify_index {
        return spare("it has been written since the audit");
    }
    // Consul adds this to what it gives out, and refuses it in what it takes.
    entry.fields.remove("Hash");
    let backup =
        Backup { name: format!("entry-{}", entry.name), body: entry.body(), command: "consul config write".into() };
    let change = super::Change::Entry(Change { primary, entry });
    Ok(Prepared { action: "delete it".into(), backups: vec![backup], change })
}

async fn check_unused(plan: &Plan<'_>, entry: &ConfigEntry) -> Result<(), Refusal> {
    let is_it = |name: &str| name.to_lowercase() == entry.name.to_lowercase();
    let consul = plan.audit.consul.within(&entry.tenancy);
    for datacenter in consul.datacenters().await? {
        if crate::catalog::hides_services(&consul, &datacenter).await? {
            return spare(format!("Consul's token cannot see whether its gateway is registered in {datacenter}"));
        }
        if consul.registered_names(&datacenter).await?.iter().any(|name| is_it(name)) {
            return spare(format!("its gateway is registered in {datacenter}"));
        }
    }
    let declares = |job: &&Job| job.ingress_entries().any(|(name, ..)| is_it(name));
    for region in &plan.inventory.regions {
        if let Some(job) = region.jobs.iter().chain(&region.changed_jobs().await?).find(declares) {
            let state = if job.stop { ", and may be started again. Purge it first" } else { "" };
            return spare(format!("{} declares it{state}", region.job_subject(job)));
        }
    }
    Ok(())
}

impl Change {
    pub(super) async fn make(&self, plan: &Plan<'_>) -> Result<(), Refusal> {
        let (consul, Self { primary, entry }) = (plan.audit.consul.within(&self.entry.tenancy), self);
        consul.delete_config_entry(primary, entry).await?;
        failpoint("after a deletion");
        if consul.config_entry(primary, &entry.kind, &entry.name).await?.0.is_some() {
            return spare("it has been written since the audit");
        }
        // Nomad writes a job's entry before it stores the job, and no deletion can depend on a gateway's absence.
        let Err(refusal) = check_unused(plan, entry).await else { return Ok(()) };
        consul.write_config_entry(primary, &ConfigEntry { modify_index: 0, ..entry.clone() }).await?;
        Err(refusal)
    }
}
