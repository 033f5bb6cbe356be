//! The metrics of one scrape. They are read from the node when they are asked for, so there is no
//! second copy of its state to keep up to date.

use std::fmt;

use prometheus_client::{
    encoding::{EncodeMetric, MetricEncoder, prometheus_text},
    metrics::{MetricType, TypedMetric, counter::ConstCounter, gauge::ConstGauge, info::Info},
    registry::{Metric, Registry},
};

/// Metrics by name, without the `phdfs_` before it or a counter's `_total` after it.
pub struct Sheet(Registry);

impl Default for Sheet {
    fn default() -> Self {
        Self(Registry::with_prefix("phdfs"))
    }
}

/// One metric for each value of a label.
#[derive(Debug)]
struct Labelled<M>(&'static str, Vec<(String, M)>);

impl<M: EncodeMetric + TypedMetric> EncodeMetric for Labelled<M> {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        let Self(label, rows) = self;
        rows.iter().try_for_each(|(value, metric)| {
            metric.encode(encoder.encode_family(&[(*label, value)])?)
        })
    }

    fn metric_type(&self) -> MetricType {
        M::TYPE
    }
}

impl Sheet {
    /// Adds a number that goes up and down.
    pub fn gauge(&mut self, name: &str, help: &str, value: u64) {
        self.0.register(name, help, ConstGauge::new(value));
    }

    /// Adds a gauge for each value of `label`.
    pub fn gauges<S: Into<String>>(
        &mut self,
        name: &str,
        help: &str,
        label: &'static str,
        rows: impl IntoIterator<Item = (S, u64)>,
    ) {
        let rows = rows.into_iter().map(|(key, value)| (key.into(), ConstGauge::new(value)));
        self.family(name, help, label, rows);
    }

    /// Adds a number that has only grown since the node started.
    pub fn counter(&mut self, name: &str, help: &str, value: u64) {
        self.0.register(name, help, ConstCounter::new(value));
    }

    /// Adds a metric of any type for each value of `label`.
    pub(super) fn family<M: Metric + TypedMetric>(
        &mut self,
        name: &str,
        help: &str,
        label: &'static str,
        rows: impl Iterator<Item = (String, M)>,
    ) {
        self.0.register(name, help, Labelled(label, rows.collect()));
    }

    pub(super) fn info(&mut self, name: &str, help: &str, labels: Vec<(&'static str, String)>) {
        self.0.register(name, help, Info::new(labels));
    }

    pub(super) fn into_text(self) -> Result<String, fmt::Error> {
        let mut text = String::new();
        prometheus_text::encode(&mut text, &self.0).map(|()| text)
    }
}
