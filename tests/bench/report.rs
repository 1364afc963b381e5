//! One benchmark's figures: printed as they come, and saved for `plot.py`.

use std::path::Path;

use serde_json::{Value, json};

#[derive(Default)]
pub(crate) struct Report {
    pub(crate) short: bool,
    figures: Vec<Value>,
    curves: Vec<Value>,
}

impl Report {
    /// Prints a figure, and whether it is within its limit, if it has one.
    pub(crate) fn figure(&mut self, what: &str, value: f64, unit: &str, limit: Option<f64>) {
        self.judge(what, value, unit, limit.map(|limit| (value <= limit, "at most", limit)));
    }

    /// For a figure that has to reach `least`.
    pub(crate) fn gain(&mut self, what: &str, value: f64, unit: &str, least: f64) {
        self.judge(what, value, unit, Some((value >= least, "at least", least)));
    }

    fn judge(&mut self, what: &str, value: f64, unit: &str, limit: Option<(bool, &str, f64)>) {
        let mut verdict = String::new();
        if let Some((holds, bound, limit)) = limit {
            self.short |= !holds;
            verdict = format!("{} ({bound} {limit})", if holds { "ok" } else { "SHORT" });
            self.figures.push(json!({"what": what, "value": value, "unit": unit, "bound": bound, "limit": limit}));
        }
        println!("{what:<72} {value:>8.2} {unit:<4} {verdict}");
    }

    /// Curves with the same axes share a panel.
    pub(crate) fn curve(&mut self, axes: [&str; 2], name: &str, points: impl IntoIterator<Item = (f64, f64)>) {
        self.curves.push(json!({"axes": axes, "name": name, "points": Vec::from_iter(points)}));
    }

    pub(crate) fn save(&self, path: &Path) {
        let all = json!({"figures": self.figures, "curves": self.curves});
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, all.to_string()).unwrap();
    }
}
