//! The event log reader, on records that Kuntur writes and on variations of the format.

use std::io::Write;
use std::time::Duration;

use jiff::civil::{DateTime, datetime};
use kuntur_client::event_log::{JobTracker, LogEntry, LogReader};
use kuntur_model::JobId;
use kuntur_model::event_log::{Event, Exit, LogFormat, ResourceRow, UsageSummary};
use tempfile::NamedTempFile;

const JOB: JobId = JobId { cluster: 1234, proc: 7 };
const TIME: DateTime = datetime(2027, 1, 15, 8, 0, 9, 0);

fn read_entries(text: &str) -> Vec<LogEntry> {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(text.as_bytes()).unwrap();
    let mut reader = LogReader::open(file.path()).unwrap();
    std::iter::from_fn(|| reader.next_entry().unwrap()).collect()
}

fn format_record(format: LogFormat, event: &Event) -> String {
    let mut text = String::new();
    format.write_record(&mut text, JOB, TIME, event).unwrap();
    text
}

#[test]
fn every_event_round_trips() {
    let run = UsageSummary {
        user_cpu: Duration::from_secs(90_061),
        system_cpu: Duration::from_secs(2),
        input_bytes: 3,
        output_bytes: 4,
    };
    let total = UsageSummary { user_cpu: Duration::from_secs(200_000), input_bytes: 30, output_bytes: 40, ..run };
    let resources = vec![
        ResourceRow { label: "Cpus".into(), used: None, requested: Some(1), allocated: 2 },
        ResourceRow { label: "Disk (KB)".into(), used: Some(123_456_789_012), requested: Some(4), allocated: 5 },
    ];
    let events = [
        Event::Submitted { host: "10.0.0.1:9618".into() },
        Event::Executing { host: "worker".into(), slot: "slot1_1@worker".into() },
        Event::Evicted { reason: "preempted: Reason: rank".into(), run },
        Event::Requeued { exit: Exit::Signal(9), reason: "(1) Normal termination (return value 0)".into(), run },
        Event::Requeued { exit: Exit::Code(1), reason: "(0) Abnormal termination (signal 9)".into(), run },
        Event::Terminated { exit: Exit::Code(3), run, total, resources },
        Event::Terminated { exit: Exit::Signal(11), run, total, resources: Vec::new() },
        Event::ImageSize { image_kib: 9000, resident_kib: 1501 },
        Event::Aborted { reason: "...".into() },
        Event::Aborted { reason: "</s></a> &amp; </c> \"é\"".into() },
        Event::Suspended,
        Event::Unsuspended,
        Event::Held { reason: "Code 1 Subcode 2".into(), code: 13, subcode: -2 },
        Event::Held { reason: String::new(), code: 1, subcode: 0 },
        Event::Released { reason: "005 (001.000.000) looks like a header".into() },
        Event::NodeExecuting { node: 2, host: "worker".into(), slot: "slot1@worker".into() },
        Event::NodeTerminated { node: 2, exit: Exit::Code(1), run },
        Event::NodeLost { node: 3, reason: "lease: expired".into() },
        Event::OutputsRenamed { paths: "out.job-1234.7".into() },
    ];
    for event in events {
        let texts = [LogFormat::Text, LogFormat::Xml].map(|format| format_record(format, &event));
        let expected = LogEntry { code: event.get_code(), job: JOB, local_time: Some(TIME), event: Some(event) };
        for text in texts {
            assert_eq!(read_entries(&text), std::slice::from_ref(&expected), "{text}");
        }
    }
}

#[test]
fn a_record_is_returned_only_when_it_is_complete() {
    let text = "\u{feff}009 (1234.007.000) 2027-01-15 08:00:09 Job was aborted.\r\n\tby r\u{e9}my\r\n...\r\n";
    let mut file = NamedTempFile::new().unwrap();
    let mut reader = LogReader::open(file.path()).unwrap();
    for byte in text.bytes() {
        assert_eq!(reader.next_entry().unwrap(), None);
        file.write_all(&[byte]).unwrap();
    }
    let event = Some(Event::Aborted { reason: "by r\u{e9}my".into() });
    assert_eq!(reader.next_entry().unwrap(), Some(LogEntry { code: 9, job: JOB, local_time: Some(TIME), event }));
}

#[test]
fn unknown_and_malformed_records_do_not_stop_the_reader() {
    let entries = read_entries(
        "text outside a record\n...\n\
         001 (1234.007.000) 2027-01-15 08:00:09 Job executing on ho\n\
         040 (1234.007.000) 2027-01-15 08:00:09 Started transferring input files\n...\n\
         005 (1234.007.000) 2027-01-15 08:00:09 Job terminated.\n\tno exit status\n...\n\
         012 (1234.007.000) 01/15 08:00:09 Job was held.\n\tno codes\n...\n",
    );
    let held = Event::Held { reason: "no codes".into(), code: 0, subcode: 0 };
    let expected = [
        LogEntry { code: 40, job: JOB, local_time: Some(TIME), event: None },
        LogEntry { code: 5, job: JOB, local_time: Some(TIME), event: None },
        LogEntry { code: 12, job: JOB, local_time: None, event: Some(held) },
    ];
    assert_eq!(entries, expected);
}

#[test]
fn the_tracker_follows_a_job_through_its_states() {
    let submitted = Event::Submitted { host: "submit".into() };
    let executing = Event::Executing { host: "worker".into(), slot: "slot1@worker".into() };
    let held = Event::Held { reason: "out of memory".into(), code: 34, subcode: 0 };
    let aborted = Event::Aborted { reason: String::new() };
    // The counts of queued, running, held and finished jobs after each event.
    let steps = [
        (&submitted, [1, 0, 0, 0]),
        (&executing, [1, 1, 0, 0]),
        (&Event::Evicted { reason: String::new(), run: UsageSummary::default() }, [1, 0, 0, 0]),
        (&executing, [1, 1, 0, 0]),
        (&held, [1, 0, 1, 0]),
        (&Event::Released { reason: String::new() }, [1, 0, 0, 0]),
        (&held, [1, 0, 1, 0]),
        (&submitted, [1, 0, 0, 0]),
        (&held, [1, 0, 1, 0]),
        (&aborted, [0, 0, 0, 1]),
        (&aborted, [0, 0, 0, 1]),
    ];
    let mut jobs = JobTracker::default();
    for (event, expected) in steps {
        jobs.record_entry(&read_entries(&format_record(LogFormat::Text, event))[0]);
        assert_eq!(
            [jobs.queued.len(), jobs.running.len(), jobs.held.len(), jobs.finished_count],
            expected,
            "{event:?}"
        );
    }
}
