//! From the regions' listings to the table's text. No I/O.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Figures {
    pub(crate) vcpus: Option<u32>,
    pub(crate) mhz: Option<u32>,
}

pub(crate) struct Table {
    /// For each type, each of its sets of figures, and the regions that give it.
    types: BTreeMap<String, BTreeMap<Figures, BTreeSet<String>>>,
    regions: usize,
}

impl Table {
    pub(crate) fn new(listings: Vec<(String, BTreeMap<String, Figures>)>) -> Self {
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
                columns.extend(
                    (variants.len() > 1).then(|| regions.iter().map(String::as_str).collect::<Vec<_>>().join(",")),
                );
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

    /// The types whose rows differ from those in `text`. Its head, with the date, does not count.
    pub(crate) fn differences(&self, text: &str) -> BTreeSet<String> {
        let rows = self.rows();
        let new: BTreeSet<_> = rows.iter().map(String::as_str).collect();
        let old = text.lines().filter(|line| !line.starts_with('#') && !line.is_empty()).collect();
        new.symmetric_difference(&old).filter_map(|row| row.split('\t').next()).map(Into::into).collect()
    }

    /// What whoever runs this should know.
    pub(crate) fn remarks(&self) -> impl Iterator<Item = String> {
        let list = |what: &str, holds: fn(&BTreeMap<Figures, BTreeSet<String>>) -> bool| {
            let names: Vec<_> =
                self.types.iter().filter(|(_, variants)| holds(variants)).map(|(name, _)| name.as_str()).collect();
            (!names.is_empty()).then(|| format!("{what}: {}", names.join(", ")))
        };
        let partial = list("no clock speed or vCPU count", |variants| {
            variants.keys().any(|figures| figures.mhz.and(figures.vcpus).is_none())
        });
        partial.into_iter().chain(list("regions disagree", |variants| variants.len() > 1))
    }
}
