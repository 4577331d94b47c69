//! Events as ads, with HTCondor's attribute names. An XML log has one such ad for each record.

use jiff::civil::DateTime;
use kuntur_classad::Ad;

use super::format::{format_generic_text, to_single_line};
use super::{Event, Exit, UsageSummary};
use crate::JobId;

pub fn build_event_ad(job: JobId, local_time: DateTime, event: &Event) -> Ad {
    let header = Ad::new()
        .with("MyType", event.get_type_name())
        .with("EventTypeNumber", i64::from(event.get_code()))
        .with("EventTime", local_time.strftime("%FT%T").to_string())
        .with("Cluster", job.cluster)
        .with("Proc", job.proc)
        .with("Subproc", 0);
    event.add_attributes(header)
}

impl Event {
    fn get_type_name(&self) -> &'static str {
        match self {
            Event::Submitted { .. } | Event::DagNodeSubmitted { .. } => "SubmitEvent",
            Event::PostScriptTerminated { .. } => "PostScriptTerminatedEvent",
            Event::Executing { .. } => "ExecuteEvent",
            Event::Evicted { .. } | Event::Requeued { .. } => "JobEvictedEvent",
            Event::Terminated { .. } => "JobTerminatedEvent",
            Event::ImageSize { .. } => "JobImageSizeEvent",
            Event::Aborted { .. } => "JobAbortedEvent",
            Event::Suspended => "JobSuspendedEvent",
            Event::Unsuspended => "JobUnsuspendedEvent",
            Event::Held { .. } => "JobHeldEvent",
            Event::Released { .. } => "JobReleaseEvent",
            Event::NodeExecuting { .. } => "NodeExecuteEvent",
            Event::NodeTerminated { .. } => "NodeTerminatedEvent",
            Event::NodeLost { .. } | Event::OutputsRenamed { .. } => "GenericEvent",
        }
    }

    fn add_attributes(&self, ad: Ad) -> Ad {
        match self {
            Event::Submitted { host } => ad.with("SubmitHost", format_host(host)),
            Event::DagNodeSubmitted { host, node } => {
                ad.with("SubmitHost", format_host(host)).with("LogNotes", format!("DAG Node: {}", to_single_line(node)))
            }
            Event::PostScriptTerminated { node, exit } => add_exit(ad, *exit).with("DAGNodeName", to_single_line(node)),
            Event::Executing { host, slot } => add_location(ad, host, slot),
            Event::Evicted { reason, run } => add_eviction(ad, reason, *run, false).with("TerminatedNormally", false),
            Event::Requeued { exit, reason, run } => add_exit(add_eviction(ad, reason, *run, true), *exit),
            Event::Terminated { exit, run, total, resources } => {
                let mut ad = add_termination(ad, *exit, *run, *total);
                for row in resources {
                    let name = row.label.split(' ').next().unwrap_or_default();
                    ad.set(name, row.allocated);
                    ad.extend(row.requested.map(|amount| (format!("Request{name}"), amount)));
                    ad.extend(row.used.map(|amount| (format!("{name}Usage"), amount)));
                }
                ad
            }
            Event::ImageSize { image_kib, resident_kib } => ad
                .with("Size", to_integer(*image_kib))
                .with("MemoryUsage", to_integer(resident_kib.div_ceil(1024)))
                .with("ResidentSetSize", to_integer(*resident_kib)),
            Event::Aborted { reason } | Event::Released { reason } => ad.with("Reason", to_single_line(reason)),
            Event::Suspended => ad.with("NumberOfPIDs", 1),
            Event::Unsuspended => ad,
            Event::Held { reason, code, subcode } => ad
                .with("HoldReason", to_single_line(reason))
                .with("HoldReasonCode", *code)
                .with("HoldReasonSubCode", *subcode),
            Event::NodeExecuting { node, host, slot } => add_location(ad, host, slot).with("Node", *node),
            Event::NodeTerminated { node, exit, run } => add_termination(ad, *exit, *run, *run).with("Node", *node),
            Event::NodeLost { .. } | Event::OutputsRenamed { .. } => ad.with("Info", format_generic_text(self)),
        }
    }
}

fn format_host(host: &str) -> String {
    format!("<{}>", to_single_line(host))
}

fn add_location(ad: Ad, host: &str, slot: &str) -> Ad {
    ad.with("ExecuteHost", format_host(host)).with("SlotName", to_single_line(slot))
}

fn add_eviction(ad: Ad, reason: &str, run: UsageSummary, is_requeued: bool) -> Ad {
    add_usage(ad, run, "Run", "")
        .with("Checkpointed", false)
        .with("TerminatedAndRequeued", is_requeued)
        .with("Reason", to_single_line(reason))
}

fn add_termination(ad: Ad, exit: Exit, run: UsageSummary, total: UsageSummary) -> Ad {
    add_usage(add_usage(add_exit(ad, exit), run, "Run", ""), total, "Total", "Total")
}

fn add_exit(ad: Ad, exit: Exit) -> Ad {
    match exit {
        Exit::Code(code) => ad.with("TerminatedNormally", true).with("ReturnValue", code),
        Exit::Signal(signal) => ad.with("TerminatedNormally", false).with("TerminatedBySignal", signal),
    }
}

fn add_usage(ad: Ad, usage: UsageSummary, times_prefix: &str, bytes_prefix: &str) -> Ad {
    ad.with(format!("{times_prefix}RemoteUsage"), usage.format_times())
        .with(format!("{times_prefix}LocalUsage"), UsageSummary::default().format_times())
        .with(format!("{bytes_prefix}SentBytes"), usage.output_bytes as f64)
        .with(format!("{bytes_prefix}ReceivedBytes"), usage.input_bytes as f64)
}

fn to_integer(amount: u64) -> i64 {
    amount.try_into().unwrap_or(i64::MAX)
}
