//! A snapshot of a daemon's metrics, which `prometheus-client` encodes in Prometheus's text format.

use std::fmt;
use std::time::Duration;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, MetricEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::{MetricType, histogram};
use prometheus_client::registry::Registry;

/// The upper bounds of a histogram's buckets, in seconds.
const BUCKET_BOUNDS: [f64; 9] = [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0];

/// The metrics of one scrape. Each name gets the prefix `kuntur_`.
#[derive(Debug, Default)]
pub struct Metrics {
    families: Vec<Family>,
    histograms: Vec<(&'static str, &'static str, Histogram)>,
}

/// A gauge or a counter.
#[derive(Debug)]
struct Family {
    name: String,
    help: String,
    metric_type: MetricType,
    samples: Vec<Sample>,
}

/// The labels and the value of one time series.
type Sample = (Vec<(String, String)>, f64);

/// Adds samples to one gauge or counter.
pub struct Samples<'a>(&'a mut Vec<Sample>);

impl Samples<'_> {
    pub fn add(&mut self, labels: &[(&str, &str)], value: f64) {
        self.0.push((labels.iter().map(|(name, text)| (name.to_string(), text.to_string())).collect(), value));
    }
}

impl Metrics {
    pub fn gauge(&mut self, name: &str, help: &str) -> Samples<'_> {
        self.add_family(name, help, MetricType::Gauge)
    }

    /// `name` ends with `_total`.
    pub fn counter(&mut self, name: &str, help: &str) -> Samples<'_> {
        // The encoder appends the suffix.
        self.add_family(name.trim_end_matches("_total"), help, MetricType::Counter)
    }

    pub fn histogram(&mut self, name: &'static str, help: &'static str, histogram: &Histogram) {
        self.histograms.push((name, help, histogram.clone()));
    }

    fn add_family(&mut self, name: &str, help: &str, metric_type: MetricType) -> Samples<'_> {
        let family = Family { name: name.into(), help: help.into(), metric_type, samples: Vec::new() };
        Samples(&mut self.families.push_mut(family).samples)
    }

    /// Returns the body of a response whose content type is [`prometheus_text::CONTENT_TYPE`].
    pub(crate) fn into_text(self) -> String {
        let mut registry = Registry::with_prefix("kuntur");
        registry.register_collector(Box::new(self));
        let mut text = String::new();
        prometheus_text::encode(&mut text, &registry).expect("writing to a String does not fail");
        text
    }
}

impl Collector for Metrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for family in &self.families {
            family.encode(encoder.encode_descriptor(&family.name, &family.help, None, family.metric_type)?)?;
        }
        for (name, help, histogram) in &self.histograms {
            histogram.0.encode(encoder.encode_descriptor(name, help, None, MetricType::Histogram)?)?;
        }
        Ok(())
    }
}

impl Family {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        for (labels, value) in &self.samples {
            let mut encoder = encoder.encode_family(labels)?;
            match self.metric_type {
                MetricType::Counter => encoder.encode_counter::<NoLabelSet, _, u64>(&(*value as u64), None)?,
                // An integer is written without `.0`.
                _ if *value == *value as i64 as f64 => encoder.encode_gauge(&(*value as i64))?,
                _ => encoder.encode_gauge(value)?,
            }
        }
        Ok(())
    }
}

/// A histogram of durations. Clones share their counts.
#[derive(Clone, Debug)]
pub struct Histogram(histogram::Histogram);

impl Default for Histogram {
    fn default() -> Histogram {
        Histogram(histogram::Histogram::new(BUCKET_BOUNDS))
    }
}

impl Histogram {
    pub fn observe(&self, duration: Duration) {
        self.0.observe(duration.as_secs_f64());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metrics_are_encoded_with_their_documented_names() {
        let mut metrics = Metrics::default();
        let mut usage = metrics.gauge("usage", "Usage.");
        usage.add(&[("submitter", "a\"b\\c\n")], 2.0);
        usage.add(&[("submitter", "d")], 0.5);
        metrics.counter("matches_total", "Matches.").add(&[], 3.0);
        let histogram = Histogram::default();
        histogram.observe(Duration::from_millis(500));
        metrics.histogram("cycle_seconds", "Cycles.", &histogram);

        let text = metrics.into_text();
        for expected in [
            r#"kuntur_usage{submitter="a\"b\\c\n"} 2"#,
            r#"kuntur_usage{submitter="d"} 0.5"#,
            "# TYPE kuntur_matches_total counter",
            "kuntur_matches_total 3",
            r#"kuntur_cycle_seconds_bucket{le="0.3"} 0"#,
            r#"kuntur_cycle_seconds_bucket{le="1"} 1"#,
            r#"kuntur_cycle_seconds_bucket{le="+Inf"} 1"#,
            "kuntur_cycle_seconds_sum 0.5",
        ] {
            assert!(text.lines().any(|line| line == expected), "{expected} is not in:\n{text}");
        }
    }
}
