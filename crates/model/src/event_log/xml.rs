//! Recognises the records of an XML event log.

use crate::JobId;

/// The first and the last line of a record.
pub const XML_RECORD_START: &str = "<c>";
pub const XML_RECORD_END: &str = "</c>";

/// Returns the job id of each record in `text`, which Kuntur has written.
pub fn list_xml_jobs(text: &str) -> impl Iterator<Item = JobId> {
    let list_numbers = |prefix: &'static str| {
        text.lines().filter_map(move |line| line.trim_start().strip_circumfix(prefix, "</i></a>")?.parse().ok())
    };
    let clusters = list_numbers("<a n=\"Cluster\"><i>");
    clusters.zip(list_numbers("<a n=\"Proc\"><i>")).map(|(cluster, proc)| JobId { cluster, proc })
}
