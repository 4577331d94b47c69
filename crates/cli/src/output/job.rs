//! Accessors for the job attributes that listings show.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use jiff::Timestamp;
use kuntur_classad::{Ad, Name};
use kuntur_model::{JobId, JobStatus, NODE_PLACEHOLDER, attr, to_node_ad};
use kuntur_protocol::api::JobGroupsQuery;

use super::text;

/// Caches an attribute name in a static, so that it is hashed only once.
macro_rules! name {
    ($text:literal) => {{
        static NAME: LazyLock<Name> = LazyLock::new(|| Name::from($text));
        &*NAME
    }};
}

#[derive(Clone, Copy)]
pub struct Job<'a>(pub &'a Ad);

impl Job<'_> {
    pub fn id(self) -> JobId {
        JobId::from_ad(self.0).unwrap_or(JobId { cluster: 0, proc: 0 })
    }

    /// The id, padded so that the dots of a column line up.
    pub fn padded_id(self) -> impl Display {
        let JobId { cluster, proc } = self.id();
        fmt::from_fn(move |f| write!(f, "{cluster:>4}.{proc}"))
    }

    /// Returns the number of jobs in an ad from `JobGroupsQuery`.
    pub fn group_size(self) -> usize {
        self.0.int(JobGroupsQuery::JOB_COUNT).map_or(0, |count| count as usize)
    }

    /// Returns the id of the last job in an ad from `JobGroupsQuery` with `by_cluster`.
    pub fn last_id_in_group(self) -> JobId {
        JobId { proc: self.0.int(JobGroupsQuery::LAST_PROC_ID).map_or(0, |proc| proc as u32), ..self.id() }
    }

    pub fn owner(self) -> String {
        self.0.string(&*attr::OWNER).unwrap_or_default()
    }

    /// Returns the path of `Out` or `Err`, with the `$$()` values of the last run.
    pub fn stream_file(self, attribute: &str) -> Option<PathBuf> {
        let expanded =
            |name| self.0.string(format!("{}{name}", attr::EXPANDED_PREFIX).as_str()).or_else(|| self.0.string(name));
        Some(Path::new(&expanded("Iwd")?).join(expanded(attribute).filter(|name| name != attr::NULL_DEVICE)?))
    }

    pub fn submitted(self) -> impl Display {
        text::format_date(self.0.int(&*attr::Q_DATE))
    }

    pub fn status_entry_time(self) -> Option<i64> {
        self.0.int(name!("EnteredCurrentStatus"))
    }

    pub fn completed(self) -> impl Display {
        text::format_date(
            self.0.int(name!("CompletionDate")).filter(|date| *date > 0).or_else(|| self.status_entry_time()),
        )
    }

    /// Returns the wall-clock time of all previous runs plus the current run.
    pub fn run_time(self) -> impl Display {
        let previous_seconds = self.0.number(name!("RemoteWallClockTime")).unwrap_or(0.0) as i64;
        let has_slot = matches!(JobStatus::from_ad(self.0), Some(JobStatus::Running | JobStatus::Suspended));
        let started = self.0.int(name!("JobCurrentStartDate")).filter(|_| has_slot);
        text::format_duration(
            previous_seconds.saturating_add(
                started.map_or(0, |start_time| Timestamp::now().as_second().saturating_sub(start_time)),
            ),
        )
    }

    pub fn status_letter(self) -> char {
        JobStatus::from_ad(self.0).map_or('?', |status| match status {
            JobStatus::Idle => 'I',
            JobStatus::Running => 'R',
            JobStatus::Removed => 'X',
            JobStatus::Completed => 'C',
            JobStatus::Held => 'H',
            JobStatus::Suspended => 'S',
        })
    }

    pub fn priority(self) -> i64 {
        self.0.int(&*attr::JOB_PRIO).unwrap_or(0)
    }

    /// Returns the last measured memory usage, in MiB.
    pub fn size(self) -> impl Display {
        let image = || Some(self.0.number(name!("ImageSize"))? / 1024.0);
        let tenths = (self.0.number(name!("MemoryUsage")).or_else(image).unwrap_or(0.0) * 10.0).round() as u64;
        fmt::from_fn(move |f| write!(f, "{}.{}", tenths / 10, tenths % 10))
    }

    /// Returns the executable's base name and the arguments.
    pub fn command(self) -> impl Display {
        let (path, arguments) = self.path_and_arguments();
        fmt::from_fn(move |f| write!(f, "{} {arguments}", path.rsplit('/').next().unwrap_or_default()))
    }

    pub fn full_command(self) -> impl Display {
        let (path, arguments) = self.path_and_arguments();
        fmt::from_fn(move |f| write!(f, "{path} {arguments}"))
    }

    fn path_and_arguments(self) -> (String, String) {
        let arguments = self.0.string(name!("Arguments")).or_else(|| self.0.string(name!("Args")));
        (
            self.0.string(name!("Cmd")).unwrap_or_default(),
            arguments.unwrap_or_default().replace(NODE_PLACEHOLDER, "$(Node)"),
        )
    }

    /// Returns the current or last slot. For a gang, returns the first `MAX_LISTED_SLOTS` slots.
    pub fn slot(self) -> Option<String> {
        const MAX_LISTED_SLOTS: usize = 4;
        let Some(gang_slots) = self.0.string(&*attr::GANG_SLOTS) else {
            return self.0.string(name!("RemoteHost")).or_else(|| self.0.string(name!("LastRemoteHost")));
        };
        let listed_slots = gang_slots.split(',').take(MAX_LISTED_SLOTS).collect::<Vec<_>>().join(", ");
        Some(match gang_slots.split(',').skip(MAX_LISTED_SLOTS).count() {
            0 => listed_slots,
            more => format!("{listed_slots} and {more} more"),
        })
    }

    /// Returns the ads of the first `max_count` members of a gang's last run. Values expanded from a slot ad are stored
    /// only for node 0.
    pub fn build_member_ads(self, max_count: usize) -> Vec<Ad> {
        let member = |node| {
            let mut ad = to_node_ad(self.0, node);
            for name in ["Iwd", "Out", "Err"].into_iter().filter(|_| node > 0) {
                ad.set(format!("{}{name}", attr::EXPANDED_PREFIX), ad.value(name));
            }
            ad
        };
        (0..self.0.int(&*attr::GANG_SIZE).unwrap_or(0) as u32).take(max_count).map(member).collect()
    }

    pub fn waiting_code(self) -> Option<String> {
        self.0.string(&*attr::WAITING_CODE)
    }

    pub fn hold_code(self) -> impl Display {
        let [code, subcode] =
            [name!("HoldReasonCode"), name!("HoldReasonSubCode")].map(|name| self.0.int(name).unwrap_or(0));
        fmt::from_fn(move |f| write!(f, "{code}/{subcode}"))
    }

    pub fn hold_reason(self) -> String {
        self.0.string(name!("HoldReason")).unwrap_or_default()
    }

    pub fn batch_name(self) -> Option<String> {
        self.0.string(name!("JobBatchName"))
    }

    /// Returns the number of jobs that were submitted in the job's cluster.
    pub fn cluster_size(self) -> Option<usize> {
        self.0.int(name!("TotalSubmitProcs"))?.try_into().ok()
    }
}
