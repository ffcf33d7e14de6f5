//! Collects metrics and writes them in the text format of Prometheus.

use std::collections::BTreeMap;

use prometheus::TextEncoder;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};

use crate::report::{Bounds, Limit, Status};
use crate::text::printable;

pub type Labels<'a> = [(&'a str, &'a str)];

#[derive(Default)]
pub struct Series(BTreeMap<&'static str, Vec<Metric>>);

impl Series {
    pub fn add(&mut self, name: &'static str, labels: &Labels, value: impl Into<Option<f64>>) {
        let Some(value) = value.into() else { return };
        let pair = |&(name, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(printable(value).into());
            pair
        };
        let mut metric = Metric::from_label(labels.iter().map(pair).collect());
        if type_of(name) == MetricType::COUNTER {
            let mut counter = Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
        }
        self.0.entry(name).or_default().push(metric);
    }

    pub fn flag(&mut self, name: &'static str, labels: &Labels, value: bool) {
        self.add(name, labels, f64::from(u8::from(value)));
    }

    pub fn count(&mut self, name: &'static str, labels: &Labels, value: Option<u64>) {
        self.add(name, labels, value.map(|value| value as f64));
    }

    pub fn limit(&mut self, name: &'static str, labels: &Labels, limit: Option<Limit>) {
        self.add(name, labels, limit.map(|it| it.finite().map_or(f64::INFINITY, |it| it as f64)));
    }

    pub fn bounds(&mut self, name: &'static str, launcher: &str, bounds: Bounds) {
        self.limit(name, &[("launcher", launcher), ("bound", "soft")], bounds.soft);
        self.limit(name, &[("launcher", launcher), ("bound", "hard")], bounds.hard);
    }

    pub fn status(&mut self, name: &'static str, labels: &Labels, status: Status) {
        for one in [Status::Ok, Status::Warn, Status::Fail, Status::Unknown] {
            self.flag(name, &[labels, &[("status", one.as_str())]].concat(), one == status);
        }
    }

    pub fn text(mut self, helps: &[(&str, &str)]) -> String {
        let family = |&(name, help): &(&str, &str)| {
            let mut family = MetricFamily::default();
            family.set_metric(self.0.remove(name)?);
            family.set_name(format!("rdma_health_{name}"));
            family.set_help(help.into());
            family.set_field_type(type_of(name));
            Some(family)
        };
        let families: Vec<_> = helps.iter().filter_map(family).collect();
        debug_assert!(self.0.is_empty(), "metrics without help: {:?}", self.0.keys());
        // Encoding fails only on a family that has no name or no series, and none is built here.
        let text = TextEncoder::new().encode_to_string(&families).unwrap_or_default();
        text.replace(" inf\n", " +Inf\n")
    }
}

fn type_of(name: &str) -> MetricType {
    if name.ends_with("_total") { MetricType::COUNTER } else { MetricType::GAUGE }
}
