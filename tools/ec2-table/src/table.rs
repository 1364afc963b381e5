//! Turns the regions' listings into the table's text. It does no I/O.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CpuSpec {
    pub(crate) vcpus: Option<u32>,
    pub(crate) mhz: Option<u32>,
}

pub(crate) struct Table {
    /// Each instance type maps to its sets of figures, and each of those to the regions that give it.
    types: BTreeMap<String, BTreeMap<CpuSpec, BTreeSet<String>>>,
    regions: usize,
}

impl Table {
    pub(crate) fn new(listings: Vec<(String, BTreeMap<String, CpuSpec>)>) -> Self {
        let mut table = Self { types: BTreeMap::new(), regions: listings.len() };
        for (region, listing) in listings {
            for (name, figures) in listing {
                table.types.entry(name).or_default().entry(figures).or_default().insert(region.clone());
            }
        }
        table
    }

    pub(crate) fn len(&self) -> usize {
        self.types.len()
    }

    fn rows(&self) -> Vec<String> {
        let number = |value: Option<u32>| value.map_or("-".into(), |value| value.to_string());
        let mut rows = Vec::new();
        for (name, variants) in &self.types {
            // The first row is for nodes that do not know their region: the commonest figure, or of equals, the lower.
            let mut ranked: Vec<_> = variants.iter().collect();
            ranked.sort_by_key(|(figures, regions)| (figures.mhz.is_none(), Reverse(regions.len())));
            for (figures, regions) in ranked {
                let mut columns = vec![name.clone(), number(figures.vcpus), number(figures.mhz)];
                if variants.len() > 1 {
                    columns.push(regions.iter().map(String::as_str).collect::<Vec<_>>().join(","));
                }
                rows.push(columns.join("\t"));
            }
        }
        rows
    }

    pub(crate) fn render(&self, origin: &str, date: &str) -> String {
        let origin = origin.replace(char::is_control, " ");
        format!(
            "# Written by `just ec2-table` on {date}, from {origin}. Regions read: {}.\n\
             # Columns: type, vCPUs, sustained MHz (- if not given), and if regions disagree, those that give this row.\n{}\n",
            self.regions,
            self.rows().join("\n")
        )
    }

    /// Lists the types whose rows differ from those in `text`. Its head, with the date, does not count.
    pub(crate) fn differences(&self, text: &str) -> BTreeSet<String> {
        let rows = self.rows();
        let new: BTreeSet<_> = rows.iter().map(String::as_str).collect();
        let old = text.lines().filter(|line| !line.starts_with('#') && !line.is_empty()).collect();
        new.symmetric_difference(&old).filter_map(|row| row.split('\t').next()).map(Into::into).collect()
    }

    /// Warns of types whose figures are missing, or differ between regions.
    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        let list = |what: &str, holds: fn(&BTreeMap<CpuSpec, BTreeSet<String>>) -> bool| {
            let names: Vec<_> =
                self.types.iter().filter(|(_, variants)| holds(variants)).map(|(name, _)| name.as_str()).collect();
            (!names.is_empty()).then(|| format!("{what}: {}", names.join(", ")))
        };
        let partial = list("no clock speed or vCPU count", |variants| {
            variants.keys().any(|figures| figures.mhz.is_none() || figures.vcpus.is_none())
        });
        partial.into_iter().chain(list("regions disagree", |variants| variants.len() > 1))
    }
}
