//! A schedd with a real store, and a simulated clock, negotiator and startd.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use jiff::tz::TimeZone;
use kuntur_classad::{Ad, Expr};
use kuntur_client::event_log::LogReader;
use kuntur_config::Config;
use kuntur_model::transfer::TransferStats;
use kuntur_model::{ClaimId, ConcurrencyLimits, JobId, Now, PendingReason, RunId, StateMachine};
use kuntur_protocol::ApiError;
use kuntur_protocol::api::{
    JobAction, JobActionRequest, JobActionResponse, JobSelection, JobSelector, JobsQuery, SubmitRequest,
};
use kuntur_protocol::credentials::{Identity, PoolKey, Role, Ticket};
use kuntur_protocol::messages::*;
use kuntur_schedd::event_log::{Append, append_text};
use kuntur_schedd::store::{HistoryReader, Store};
use kuntur_schedd::{Event, Schedd, ScheddIdentity};
use tempfile::TempDir;

pub const CONFIG: &str = "UID_DOMAIN = pool\nSCHEDD_NAME = schedd\nJOB_DEFAULT_LEASE_DURATION = 100";
pub const SLOT: &str = r#"Name = "slot1_1@node"; Requirements = TARGET.Banned =!= true; Rank = TARGET.Liked
    DynamicSlot = true; Cpus = 1; Memory = 128; Disk = 1024"#;
pub const HOLD: JobAction = JobAction::Hold { reason: None, subcode: 0 };
pub const RELEASE: JobAction = JobAction::Release { reason: None };
pub const REMOVE: JobAction = JobAction::Remove { reason: None };

/// Parses `A = 1; B = 2`.
pub fn parse_ad(text: &str) -> Ad {
    let pairs = text.split([';', '\n']).filter_map(|line| line.split_once('='));
    pairs.fold(Ad::default(), |ad, (name, value)| ad.with(name.trim(), value.parse::<Expr>().unwrap()))
}

pub fn create_edit(attributes: &str) -> JobAction {
    JobAction::Edit { attributes: parse_ad(attributes) }
}

pub fn create_user(name: &str) -> Identity {
    Identity { name: name.into(), role: Role::User }
}

pub fn parse_job_id(text: &str) -> JobId {
    text.parse().unwrap()
}

pub fn create_run_id(job: &str, attempt: u32) -> RunId {
    RunId { job: parse_job_id(job), attempt }
}

pub fn create_pool_key() -> PoolKey {
    PoolKey::new(&[7; 32])
}

/// Returns the values of the space-separated attribute `names`, separated by spaces.
pub fn format_values(ad: &Ad, names: &str) -> String {
    names.split(' ').map(|name| ad.value(name).to_string()).collect::<Vec<_>>().join(" ")
}

pub fn create_ended(claim: u64, run: RunId, outcome: RunOutcome) -> StartdToSchedd {
    let seconds = Duration::from_secs;
    let usage = ResourceUsage {
        wall: seconds(5),
        user_cpu: seconds(3),
        system_cpu: seconds(1),
        peak_memory_kib: 2049,
        sampled: None,
        transfer_stats: TransferStats { input_bytes: 700, output_bytes: 40, staged_upload: None },
    };
    StartdToSchedd::Ended { claim: ClaimId(claim), run, outcome, usage, accepts_next_job: true }
}

pub fn create_started(claim: u64, run: RunId) -> StartdToSchedd {
    StartdToSchedd::Started { claim: ClaimId(claim), run }
}

pub fn create_suspended(claim: u64, run: RunId, suspended: bool) -> StartdToSchedd {
    StartdToSchedd::Suspended { claim: ClaimId(claim), run, reason: suspended.then(|| "SUSPEND is true".into()) }
}

pub fn create_usage(claim: u64, run: RunId, resident_kib: u64, image_kib: u64) -> StartdToSchedd {
    let sampled = Some(SampledUsage { peak_image_kib: image_kib, ..SampledUsage::default() });
    let usage = ResourceUsage { peak_memory_kib: resident_kib, sampled, ..ResourceUsage::default() };
    StartdToSchedd::Usage { claim: ClaimId(claim), run, usage }
}

pub fn create_fetch(ticket: &Ticket) -> StartdToSchedd {
    StartdToSchedd::Fetch {
        claim: ticket.claim,
        ticket: create_pool_key().sign_ticket(ticket),
        slot: parse_ad(SLOT),
        offered: parse_ad(SLOT),
    }
}

pub struct Fixture {
    pub schedd: Schedd,
    pub store: Store,
    pub now: Now,
    pub directory: TempDir,
    /// The negotiator's copy of the requests.
    pub requests: BTreeMap<JobId, (u32, Ad)>,
    pub claims: BTreeSet<ClaimId>,
    pub sequence_number: u64,
    pub start_allowance: Option<u32>,
    /// The messages to the startd that the test has not read yet.
    startd_messages: Vec<String>,
    /// The job ad of the last `Run` message.
    pub last_run_ad: Ad,
    pub local_matches: Vec<Match>,
}

impl Fixture {
    pub fn new() -> Fixture {
        Fixture::with_config("")
    }

    /// Creates a fixture with additional configuration `lines`.
    pub fn with_config(lines: &str) -> Fixture {
        let config = Config::parse(&format!("{CONFIG}\n{lines}")).unwrap();
        let directory = TempDir::new().unwrap();
        let now = Now { wall: Duration::from_secs(1_800_000_000), monotonic: Duration::ZERO };
        let (schedd, store) = Fixture::load_schedd(&directory, config, now);
        let mut fixture = Fixture {
            schedd,
            store,
            now,
            directory,
            requests: BTreeMap::new(),
            claims: BTreeSet::new(),
            sequence_number: 0,
            start_allowance: None,
            startd_messages: Vec::new(),
            last_run_ad: Ad::new(),
            local_matches: Vec::new(),
        };
        fixture.connect_negotiator();
        fixture
    }

    fn load_schedd(directory: &TempDir, config: Config, now: Now) -> (Schedd, Store) {
        let store = Store::open(&directory.path().join("store")).unwrap();
        let identity = ScheddIdentity::new(&config, create_pool_key(), "127.0.0.1:9618".into()).unwrap();
        (Schedd::new(identity, config, store.load().unwrap(), now).unwrap(), store)
    }

    pub fn restart(&mut self) {
        self.now.monotonic = Duration::ZERO;
        // The store must be closed before it is opened again.
        self.store = Store::in_memory().unwrap();
        (self.schedd, self.store) = Fixture::load_schedd(&self.directory, self.schedd.config().clone(), self.now);
        self.connect_negotiator();
    }

    pub fn connect_negotiator(&mut self) {
        self.schedd.handle(Event::Negotiator(LinkEvent::Opened), self.now);
        self.set_significant_attributes(&["RequestMemory"]);
    }

    pub fn set_significant_attributes(&mut self, names: &[&str]) {
        self.send_from_negotiator(NegotiatorToSchedd::SignificantAttributes {
            version: 1,
            attributes: names.iter().copied().collect(),
        });
    }

    pub fn send_from_negotiator(&mut self, message: NegotiatorToSchedd) {
        self.schedd.handle(Event::Negotiator(LinkEvent::Received(message)), self.now);
        self.flush();
    }

    /// Sends a cycle result that covers all updates and permits ana to reuse claims for a minute.
    pub fn send_cycle_result(&mut self, reasons: &[(&str, PendingReason)]) {
        self.send_cycle_result_for(self.sequence_number, reasons);
    }

    pub fn send_cycle_result_for(&mut self, last_sequence_number: u64, reasons: &[(&str, PendingReason)]) {
        let pending_reasons =
            reasons.iter().map(|(last_job, reason)| (parse_job_id(last_job), Some(reason.clone()))).collect();
        let reusing_submitters = vec!["ana@pool".into()];
        let reuse_duration = Duration::from_secs(60);
        self.send_from_negotiator(NegotiatorToSchedd::CycleResult {
            last_sequence_number,
            pending_reasons,
            reusing_submitters,
            reuse_duration,
        });
    }

    pub fn flush(&mut self) {
        let effects = self.schedd.flush(self.now);
        self.store.commit(&effects.changes, &[], &[]).unwrap();
        for append in Append::from_records(&effects.records, &TimeZone::UTC) {
            append_text(&append.log, append.umask, &append.text).unwrap();
        }
        for message in effects.to_negotiator {
            self.apply_to_negotiator(message);
        }
        for message in effects.to_local_startd {
            if let NegotiatorToStartd::Match(local_match) = message {
                self.local_matches.push(*local_match);
            }
        }
        self.startd_messages.extend(effects.to_startds.into_iter().map(|(_, message)| match message {
            ScheddToStartd::Run { run, job, .. } => {
                self.last_run_ad = job;
                format!("run {}#{}", run.job, run.attempt)
            }
            ScheddToStartd::Stop { run, fast: true, .. } => format!("kill {}#{}", run.job, run.attempt),
            ScheddToStartd::Finish { run, .. } => format!("finish {}#{}", run.job, run.attempt),
            ScheddToStartd::Stop { run, .. } => format!("stop {}#{}", run.job, run.attempt),
            ScheddToStartd::SetSuspended { run, is_suspended, .. } => {
                format!("{} {}#{}", if is_suspended { "suspend" } else { "continue" }, run.job, run.attempt)
            }
            ScheddToStartd::ReleaseClaim { .. } => "release".into(),
            ScheddToStartd::Heartbeat(_) => "alive".into(),
            ScheddToStartd::Prefetch { job, .. } => format!("prefetch {}#{}", job.run.job, job.run.attempt),
            ScheddToStartd::Recall { .. } => "recall".into(),
            ScheddToStartd::Tail { .. } | ScheddToStartd::Inputs { .. } => unreachable!("only the runtime sends it"),
        }));
    }

    fn apply_to_negotiator(&mut self, message: ScheddToNegotiator) {
        match message {
            ScheddToNegotiator::Hello { claims, .. } => {
                self.claims = claims.iter().map(|claim| claim.id).collect();
                self.requests.clear();
                self.sequence_number = 0;
            }
            ScheddToNegotiator::Update(update) => {
                self.sequence_number += 1;
                self.start_allowance = update.start_allowance;
                assert_eq!(update.sequence_number, self.sequence_number);
                self.requests.retain(|_, _| update.significant_version.is_none());
                for change in update.requests {
                    match change {
                        RequestChange::Put { last_job, count, ad } => drop(self.requests.insert(last_job, (count, ad))),
                        RequestChange::Resize { last_job, count: 0 } => drop(self.requests.remove(&last_job).unwrap()),
                        RequestChange::Resize { last_job, count } => {
                            self.requests.get_mut(&last_job).unwrap().0 = count
                        }
                    }
                }
                self.claims.extend(update.opened.iter().map(|claim| claim.id));
                self.claims.retain(|claim| !update.closed.contains(claim));
            }
            ScheddToNegotiator::CommandResult(..) => unreachable!("no command was sent"),
        }
    }

    /// Advances the clock, and flushes the schedd only if its deadline has passed.
    pub fn advance_time(&mut self, seconds: u64) {
        self.now.wall += Duration::from_secs(seconds);
        self.now.monotonic += Duration::from_secs(seconds);
        if self.schedd.next_deadline().is_some_and(|time| time <= self.now.monotonic) {
            self.flush();
        }
    }

    pub fn create_submission(&self, cluster: u32, jobs: &[&str]) -> SubmitRequest {
        let common = r#"Cmd = "/bin/true"; UserLog = "log"; Requirements = true; RequestMemory = 128"#;
        let cluster_ad = parse_ad(common).with("Iwd", self.directory.path().to_str().unwrap());
        SubmitRequest::from_cluster(cluster, cluster_ad, jobs.iter().map(|job| parse_ad(job)).collect())
    }

    /// Submits a cluster as ana.
    pub fn try_submit(&mut self, jobs: &[&str]) -> Result<u32, ApiError> {
        let cluster = self.schedd.reserve_cluster_id(&create_user("ana"))?.cluster;
        let submitted = self.schedd.submit(&create_user("ana"), self.create_submission(cluster, jobs), self.now);
        self.flush();
        submitted.map(|_| cluster)
    }

    pub fn submit(&mut self, jobs: &[&str]) -> u32 {
        self.try_submit(jobs).unwrap()
    }

    pub fn apply_action_as(&mut self, caller: &Identity, job: &str, action: JobAction) -> JobActionResponse {
        let selection = JobSelection { selectors: vec![JobSelector::Job(parse_job_id(job))], constraint: None };
        let response = self.schedd.apply_action(caller, JobActionRequest { selection, action }, self.now).unwrap();
        self.flush();
        response
    }

    /// Applies `action` as ana, and returns the messages to the startd.
    pub fn apply_action(&mut self, job: &str, action: JobAction) -> String {
        assert_eq!(self.apply_action_as(&create_user("ana"), job, action).changed, 1);
        self.take_startd_messages()
    }

    pub fn create_ticket(&self, claim: u64, job: &str) -> Ticket {
        let startd = "node".into();
        let schedd = "schedd".into();
        let submitter = "ana@pool".into();
        let expires = self.now.unix() + 1000;
        Ticket {
            claim: ClaimId(claim),
            startd,
            schedd,
            submitter,
            job: parse_job_id(job),
            limits: ConcurrencyLimits::default(),
            expires,
            term: 1,
            gang_position: None,
        }
    }

    pub fn fetch_job(&mut self, claim: u64, job: &str) -> String {
        self.send_from_startd(create_fetch(&self.create_ticket(claim, job)))
    }

    /// Sends `message`, and returns the schedd's responses.
    pub fn send_from_startd(&mut self, message: StartdToSchedd) -> String {
        self.schedd.handle(Event::Startd("node".into(), LinkEvent::Received(message)), self.now);
        self.flush();
        self.take_startd_messages()
    }

    pub fn reconnect(&mut self, claims: &[u64]) {
        self.schedd.handle(Event::Startd("node".into(), LinkEvent::Opened), self.now);
        self.send_from_startd(StartdToSchedd::Hello { claims: claims.iter().copied().map(ClaimId).collect() });
    }

    pub fn take_startd_messages(&mut self) -> String {
        std::mem::take(&mut self.startd_messages).join(", ")
    }

    pub fn list_jobs(&self) -> Vec<Ad> {
        self.schedd.list_jobs(JobsQuery::default(), self.now).into_ads().collect()
    }

    pub fn query_queue(&self, names: &str) -> Vec<String> {
        self.list_jobs().iter().map(|job| format_values(job, names)).collect()
    }

    pub fn query_history(&self, selectors: &[JobSelector], names: &str) -> Vec<String> {
        let reader = HistoryReader::open(&self.directory.path().join("store")).unwrap();
        let mut rows = Vec::new();
        let collect_row = |job: &Ad| {
            rows.push(format_values(job, names));
            true
        };
        reader.scan(selectors, collect_row).unwrap();
        rows
    }

    pub fn get_log_path(&self) -> PathBuf {
        self.directory.path().join("log")
    }

    pub fn read_event_codes(&self) -> Vec<u16> {
        let mut reader = LogReader::open(self.get_log_path()).unwrap();
        std::iter::from_fn(|| reader.next_entry().unwrap()).map(|entry| entry.code).collect()
    }
}
