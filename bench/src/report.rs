//! Figures and targets: printed as they come, and saved as JSON and charts.

use std::{
    collections::BTreeMap,
    fmt, fs,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::{
    chart::{self, Panel},
    process::proc_field,
};

/// One quantity in each run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Series(Vec<f64>);

impl FromIterator<f64> for Series {
    fn from_iter<I: IntoIterator<Item = f64>>(runs: I) -> Self {
        Self(runs.into_iter().collect())
    }
}

impl Series {
    pub fn of<T>(runs: &[T], quantity: impl Fn(&T) -> f64) -> Self {
        runs.iter().map(quantity).collect()
    }

    /// The ratio within each run, so that a slow minute on the machine cancels out.
    pub fn over(&self, other: &Self) -> Self {
        self.0.iter().zip(&other.0).map(|(own, other)| own / other).collect()
    }

    /// The lower of the two in each run.
    pub fn min(&self, other: &Self) -> Self {
        self.0.iter().zip(&other.0).map(|(own, other)| own.min(*other)).collect()
    }

    /// The least, the median and the most.
    pub fn summary(&self) -> [f64; 3] {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len() - 1;
        [sorted[0], (sorted[last / 2] + sorted[last.div_ceil(2)]) / 2.0, sorted[last]]
    }
}

impl fmt::Display for Series {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [least, median, most] = self.summary();
        let digits = [100.0, 10.0, 2.0].into_iter().filter(|&edge| median < edge).count();
        write!(f, "{median:>9.digits$} ({least:.digits$} to {most:.digits$})")
    }
}

/// What a median is held to.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

impl Bound {
    fn holds(self, series: &Series) -> bool {
        let [_, median, _] = series.summary();
        match self {
            Self::AtLeast(least) => median >= least,
            Self::AtMost(most) => median <= most,
        }
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtLeast(least) => write!(f, "at least {least}"),
            Self::AtMost(most) => write!(f, "at most {most}"),
        }
    }
}

#[derive(Serialize)]
struct Figure {
    section: String,
    name: String,
    median: f64,
    runs: Series,
    target: Option<Bound>,
    /// Whether this target, or one that may stand in for it, is met.
    is_met: Option<bool>,
}

#[derive(Default, Serialize)]
pub struct Report {
    started: String,
    command: Vec<String>,
    machine: String,
    figures: Vec<Figure>,
    #[serde(skip)]
    section: String,
    /// By the names of their files.
    #[serde(skip)]
    charts: BTreeMap<String, Vec<Panel>>,
}

impl Report {
    pub fn start() -> Result<Self> {
        let machine = format!(
            "{} cores of {}, {} of memory, Linux {}",
            std::thread::available_parallelism()?,
            proc_field("cpuinfo", "model name").as_deref().unwrap_or(std::env::consts::ARCH),
            proc_field("meminfo", "MemTotal")?,
            fs::read_to_string("/proc/sys/kernel/osrelease")?.trim(),
        );
        println!("{machine}\nEach figure is a median, then the least and the most.");
        let started = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        Ok(Self { started, command: std::env::args().collect(), machine, ..Self::default() })
    }

    pub fn section(&mut self, title: impl Into<String>) {
        self.section = title.into();
        println!("\n{}", self.section);
    }

    pub fn figure(&mut self, name: &str, runs: &Series) {
        self.add(name, runs, None);
    }

    /// Gives a figure for each contestant, and adds them to `chart` as this section's panel.
    pub fn bars<N: ToString>(
        &mut self,
        chart: &str,
        unit: &str,
        bars: impl IntoIterator<Item = (N, Series)>,
    ) {
        let bars: Vec<_> = bars.into_iter().map(|(name, runs)| (name.to_string(), runs)).collect();
        bars.iter().for_each(|(name, runs)| self.figure(&format!("{name}, {unit}"), runs));
        let title = format!("{}: {unit}", self.section);
        self.charts.entry(chart.into()).or_default().push(Panel { title, bars });
    }

    pub fn target(&mut self, name: &str, runs: &Series, bound: Bound) {
        self.any_target(&[(name, runs, bound)]);
    }

    /// A target that can be met in several ways.
    pub fn any_target(&mut self, ways: &[(&str, &Series, Bound)]) {
        let is_met = ways.iter().any(|(_, runs, bound)| bound.holds(runs));
        ways.iter().for_each(|&(name, runs, bound)| self.add(name, runs, Some((bound, is_met))));
    }

    fn add(&mut self, name: &str, runs: &Series, target: Option<(Bound, bool)>) {
        let verdict = match target {
            None => String::new(),
            Some((bound, _)) if bound.holds(runs) => format!("{bound}: met"),
            Some((bound, true)) => format!("{bound}: no, but met the other way"),
            Some((bound, false)) => format!("{bound}: MISSED"),
        };
        println!("{}", format!("  {name:<56}{:<32}{verdict}", runs.to_string()).trim_end());
        let (target, is_met) = target.unzip();
        let (section, name, median) = (self.section.clone(), name.into(), runs.summary()[1]);
        self.figures.push(Figure { section, name, median, runs: runs.clone(), target, is_met });
    }

    pub fn meets_all_targets(&self) -> bool {
        self.figures.iter().all(|figure| figure.is_met != Some(false))
    }

    pub fn save(&self, dir: &Path) -> Result<PathBuf> {
        let dir = dir.join(self.started.replace(':', ""));
        fs::create_dir_all(&dir)?;
        fs::write(dir.join("figures.json"), serde_json::to_string_pretty(self)?)?;
        for (name, panels) in &self.charts {
            fs::write(dir.join(format!("{name}.svg")), chart::draw(panels))?;
        }
        Ok(dir)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_judged_by_the_median_of_the_ratios_within_runs() {
        let ratios = Series(vec![10.0, 90.0, 8.0, 6.0]).over(&Series(vec![5.0, 9.0, 2.0, 6.0]));
        assert_eq!(ratios.summary(), [1.0, 3.0, 10.0]);

        let mut report = Report::default();
        let (missed, met) = (Bound::AtLeast(3.1), Bound::AtMost(3.0));
        report.any_target(&[("one way", &ratios, missed), ("another", &ratios, met)]);
        assert!(report.meets_all_targets());
        report.target("the only way", &ratios, missed);
        assert!(!report.meets_all_targets());
    }
}
