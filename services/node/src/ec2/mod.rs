//! CPU figures on EC2. Graviton reports no clock speed, and others report one that follows the
//! load, so they come from a table. Nodes never call the EC2 API, and need no AWS keys.

mod metadata;

use tokio::sync::OnceCell;

use metadata::MetadataClient;

/// `just ec2-table` writes this table. Its first lines give its origin and its columns.
const TABLE: &str = include_str!("cpus.tsv");

#[derive(clap::Args)]
#[command(next_help_heading = "EC2")]
pub(crate) struct Ec2Args {
    /// Ask instance metadata (IMDSv2) for the type and the region. Types on Xen, such as t2, need this
    #[arg(long, env = "PILLION_EC2_METADATA", value_parser = pillion_sys::boolean)]
    ec2_metadata: bool,
    /// Where instance metadata answers; used only with --ec2-metadata
    #[arg(
        long,
        env = "AWS_EC2_METADATA_SERVICE_ENDPOINT",
        value_name = "URL",
        default_value = "http://169.254.169.254"
    )]
    ec2_metadata_endpoint: String,
    /// The region, for the types whose figures differ by region [default: from instance metadata]
    #[arg(long, env = "AWS_REGION", value_name = "REGION")]
    ec2_region: Option<String>,
}

/// This is what is known of the node as an EC2 instance. Off EC2, the type is `None`.
#[derive(Default)]
pub(crate) struct Instance {
    pub(crate) kind: Option<String>,
    pub(crate) region: Option<String>,
    pub(crate) metadata_error: Option<String>,
}

impl Instance {
    /// Returns the number of vCPUs and their MHz, if the table has both.
    pub(crate) fn cpus(&self) -> Option<(usize, u32)> {
        look_up(TABLE, self.kind.as_deref()?, self.region.as_deref())
    }
}

pub(crate) struct Ec2 {
    /// Without `--ec2-metadata` there is no client, so nothing can call the metadata address.
    metadata: Option<MetadataClient>,
    region: Option<String>,
    /// An instance's type and region change only while it is stopped.
    type_and_region: OnceCell<(String, String)>,
}

impl Ec2 {
    pub(crate) fn new(args: &Ec2Args) -> anyhow::Result<Self> {
        let metadata = if args.ec2_metadata { Some(MetadataClient::new(&args.ec2_metadata_endpoint)?) } else { None };
        let region = args.ec2_region.clone().filter(|region| !region.is_empty());
        Ok(Self { metadata, region, type_and_region: OnceCell::new() })
    }

    pub(crate) async fn instance(&self, type_in_dmi: Option<&str>) -> Instance {
        let (kind, region) = (type_in_dmi.map(String::from), self.region.clone());
        let Some(metadata) = &self.metadata else { return Instance { kind, region, metadata_error: None } };
        match self.type_and_region.get_or_try_init(|| metadata.type_and_region()).await.cloned() {
            Ok((told, region)) => Instance { kind: kind.or(Some(told)), region: Some(region), metadata_error: None },
            Err(error) => Instance { kind, region, metadata_error: Some(error) },
        }
    }
}

/// A row that names the region wins over the type's first row.
fn look_up(table: &str, kind: &str, region: Option<&str>) -> Option<(usize, u32)> {
    let rows = table.lines().filter_map(|line| line.strip_prefix(kind)?.strip_prefix('\t'));
    let rows: Vec<Vec<_>> = rows.map(|row| row.split('\t').collect()).collect();
    let here = |row: &&Vec<&str>| row.get(2).is_some_and(|regions| regions.split(',').any(|name| Some(name) == region));
    let row = rows.iter().find(here).or(rows.first())?;
    Some((row.first()?.parse().ok()?, row.get(1)?.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_built_in_table_has_the_known_figures() {
        let types: BTreeSet<_> =
            TABLE.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split('\t').next()).collect();
        assert!(types.len() >= 1400, "{}", types.len());
        assert_eq!(look_up(TABLE, "m5.large", None), Some((2, 3100)));
        assert_eq!(look_up(TABLE, "t3a.2xlarge", None), Some((8, 2200)));
        assert_eq!((types.contains("c1.medium"), look_up(TABLE, "c1.medium", None)), (true, None));
    }

    #[test]
    fn a_region_gets_its_own_figure() {
        let table = "x.large\t2\t3000\teu-1,us-1\nx.large\t2\t2800\tap-1\nx.large2\t4\t1\n";
        assert_eq!(look_up(table, "x.large", Some("ap-1")), Some((2, 2800)));
        for other in [Some("us-1"), Some("new-1"), None] {
            assert_eq!(look_up(table, "x.large", other), Some((2, 3000)));
        }
        assert_eq!(look_up(table, "x", None), None);
    }
}
