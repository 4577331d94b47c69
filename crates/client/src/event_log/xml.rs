//! Parses a record of an XML event log, which is one ad.

use std::collections::BTreeMap;
use std::str::FromStr;

use kuntur_model::JobId;
use kuntur_model::event_log::{Event, Exit, ResourceRow, UsageSummary, code};

use super::LogEntry;
use super::parse::{parse_cpu_times, parse_generic_event};

/// Returns `None` unless `text` is an ad with an event number and a job id.
pub(super) fn parse_record(text: &str) -> Option<LogEntry> {
    let document = roxmltree::Document::parse(text).ok()?;
    let attributes = document.root_element().children().filter_map(|attribute| {
        let value = attribute.first_element_child()?;
        Some((attribute.attribute("n")?, value.attribute("v").or(value.text()).unwrap_or_default()))
    });
    let ad = EventAd(attributes.collect());
    let code = ad.parse("EventTypeNumber")?;
    let job = JobId { cluster: ad.parse("Cluster")?, proc: ad.parse("Proc")? };
    Some(LogEntry { code, job, local_time: ad.parse("EventTime"), event: ad.parse_event(code) })
}

/// The text of each attribute's value. A boolean is `t` or `f`.
struct EventAd<'a>(BTreeMap<&'a str, &'a str>);

impl EventAd<'_> {
    fn parse_event(&self, event_code: u16) -> Option<Event> {
        let reason = self.get_text("Reason");
        let run = self.parse_usage("Run", "");
        let slot = self.get_text("SlotName");
        Some(match event_code {
            code::SUBMITTED => Event::Submitted { host: self.get_host("SubmitHost") },
            code::EXECUTING => Event::Executing { host: self.get_host("ExecuteHost"), slot },
            code::EVICTED if self.get_text("TerminatedAndRequeued") == "t" => {
                Event::Requeued { exit: self.parse_exit()?, reason, run }
            }
            code::EVICTED => Event::Evicted { reason, run },
            code::TERMINATED => Event::Terminated {
                exit: self.parse_exit()?,
                run,
                total: self.parse_usage("Total", "Total"),
                resources: self.parse_resources(),
            },
            code::IMAGE_SIZE => Event::ImageSize {
                image_kib: self.parse("Size")?,
                resident_kib: self.parse("ResidentSetSize").unwrap_or(0),
            },
            code::GENERIC => parse_generic_event(&self.get_text("Info"))?,
            code::ABORTED => Event::Aborted { reason },
            code::SUSPENDED => Event::Suspended,
            code::UNSUSPENDED => Event::Unsuspended,
            code::HELD => Event::Held {
                reason: self.get_text("HoldReason"),
                code: self.parse("HoldReasonCode").unwrap_or(0),
                subcode: self.parse("HoldReasonSubCode").unwrap_or(0),
            },
            code::RELEASED => Event::Released { reason },
            code::NODE_EXECUTING => {
                Event::NodeExecuting { node: self.parse("Node")?, host: self.get_host("ExecuteHost"), slot }
            }
            code::NODE_TERMINATED => Event::NodeTerminated { node: self.parse("Node")?, exit: self.parse_exit()?, run },
            _ => return None,
        })
    }

    fn parse<T: FromStr>(&self, name: &str) -> Option<T> {
        self.0.get(name)?.parse().ok()
    }

    fn get_text(&self, name: &str) -> String {
        self.parse(name).unwrap_or_default()
    }

    fn get_host(&self, name: &str) -> String {
        self.get_text(name).trim_prefix('<').trim_suffix('>').to_owned()
    }

    fn parse_exit(&self) -> Option<Exit> {
        self.parse("ReturnValue").map(Exit::Code).or_else(|| self.parse("TerminatedBySignal").map(Exit::Signal))
    }

    fn parse_usage(&self, times_prefix: &str, bytes_prefix: &str) -> UsageSummary {
        let parse_bytes = |name: &str| self.parse::<f64>(&format!("{bytes_prefix}{name}")).unwrap_or(0.0) as u64;
        UsageSummary {
            input_bytes: parse_bytes("ReceivedBytes"),
            output_bytes: parse_bytes("SentBytes"),
            ..parse_cpu_times(&self.get_text(&format!("{times_prefix}RemoteUsage")))
        }
    }

    /// Returns a row for each resource that has both a request and an allocation.
    fn parse_resources(&self) -> Vec<ResourceRow> {
        let parse_row = |request: &&str| {
            let name = request.strip_prefix("Request")?;
            Some(ResourceRow {
                label: ResourceRow::get_label(name).to_owned(),
                used: self.parse(&format!("{name}Usage")),
                requested: self.parse(request),
                allocated: self.parse(name)?,
            })
        };
        self.0.keys().filter_map(parse_row).collect()
    }
}
