//! DAG jobs: their journals, and the workflow engine on a schedd that crashes.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::sync::Arc;

use fastrand::Rng;
use kuntur_config::Config;
use kuntur_dagman::engine::{self, NodeRecord, NodeStatus, Record, ScriptRun, SubmittedCluster, encode_records};
use kuntur_dagman::{Dag, DagOptions, DagSource, Engine, NodeId, ScriptKind, Settings};
use kuntur_model::dag::{DagCommand, DagEntry, NodeJobEvent};
use kuntur_model::{ClaimId, JobId, RunId, StateMachine};
use kuntur_protocol::ApiError;
use kuntur_protocol::api::{ControlDag, JobAction, UpdateDag};
use kuntur_protocol::messages::{LOCAL_STARTD, LinkEvent, RunOutcome, StartdToSchedd};
use kuntur_schedd::Event;

use crate::fixture::*;

const DAG_JOB: &str = "JobUniverse = 7; DAG_Status = 0; OnExitRemove = ExitCode =?= 0";

fn send_from_local_startd(fixture: &mut Fixture, message: StartdToSchedd) {
    fixture.schedd.handle(Event::Startd(LOCAL_STARTD.into(), LinkEvent::Received(message)), fixture.now);
    fixture.flush();
}

/// Starts the idle DAG job 1.0, after any back-off.
fn start_dag_job(fixture: &mut Fixture) -> (ClaimId, RunId) {
    while fixture.local_matches.is_empty() {
        fixture.advance_time(1);
    }
    let local_match = fixture.local_matches.pop().unwrap();
    let claim = local_match.claim;
    let fetch =
        StartdToSchedd::Fetch { claim, ticket: local_match.ticket, slot: parse_ad(SLOT), offered: parse_ad(SLOT) };
    send_from_local_startd(fixture, fetch);
    fixture.take_startd_messages();
    fixture.schedd.runs().find(|(id, _)| *id == claim).unwrap()
}

fn read_journal(fixture: &Fixture, position: &mut u64) -> Vec<DagEntry> {
    let mut entries = Vec::new();
    loop {
        let page = fixture.store.read_dag_journal(1, *position).unwrap();
        *position = page.position;
        if page.entries.is_empty() {
            return entries;
        }
        entries.extend(page.entries);
    }
}

/// Returns an update that submits `jobs` as a node of DAG job 1.0.
fn create_update(fixture: &mut Fixture, run: RunId, jobs: &[&str]) -> UpdateDag {
    let cluster = fixture.schedd.reserve_cluster_id(&create_user("ana")).unwrap().cluster;
    let mut submission = fixture.create_submission(cluster, jobs);
    submission.clusters[0].ad.set("DAGManJobId", 1);
    UpdateDag { submission, records: Some("records".to_owned()), ..UpdateDag::new(run) }
}

fn apply_update(fixture: &mut Fixture, user: &str, update: UpdateDag) -> Result<(), ApiError> {
    let result = fixture.schedd.update_dag(&create_user(user), update, fixture.now);
    fixture.flush();
    result
}

#[test]
fn only_its_owner_reaches_a_journal() {
    let mut fixture = Fixture::new();
    fixture.submit(&[DAG_JOB]);
    let (_, run) = start_dag_job(&mut fixture);
    let ben = create_user("ben");
    assert!(apply_update(&mut fixture, "ben", UpdateDag::new(run)).is_err());
    let result = fixture.schedd.control_dag(&ben, ControlDag { cluster: 1, command: DagCommand::Pause });
    assert!(matches!(result, Err(ApiError::Forbidden(_))));
    let cluster = fixture.schedd.reserve_cluster_id(&ben).unwrap().cluster;
    fixture.schedd.submit(&ben, fixture.create_submission(cluster, &["DAGManJobId = 1"]), fixture.now).unwrap();
    fixture.apply_action_as(&ben, "2.0", HOLD);
    assert_eq!(read_journal(&fixture, &mut 0), []);
    fixture.apply_action("1.0", JobAction::ForceRemove);
    fixture.restart();
    fixture.schedd.requeue_local_runs(fixture.now);
    fixture.flush();
    assert_eq!(fixture.query_queue("Owner JobStatus"), ["\"ben\" 5"]);
}

#[test]
fn a_removed_dag_job_ends_by_itself_and_takes_its_node_jobs_and_its_journal_along() {
    let mut fixture = Fixture::new();
    fixture.submit(&[DAG_JOB]);
    let (claim, run) = start_dag_job(&mut fixture);
    assert_eq!(fixture.apply_action("1.0", REMOVE), "", "it gets no signal");
    let update = create_update(&mut fixture, run, &["", ""]);
    apply_update(&mut fixture, "ana", update).unwrap();
    fixture.apply_action("2.1", REMOVE);
    let aborted = DagEntry::Job(parse_job_id("2.1"), NodeJobEvent::Aborted);
    assert_eq!(read_journal(&fixture, &mut 0), [DagEntry::Removed, DagEntry::Records("records".to_owned()), aborted]);
    assert_eq!(fixture.apply_action("1.0", JobAction::ForceRemove), "kill 1.0#1");
    send_from_local_startd(&mut fixture, create_ended(claim.0, run, RunOutcome::Exited(2)));
    assert_eq!(fixture.query_history(&[], "ClusterId JobStatus"), ["2 3", "1 3", "2 3"]);
    assert_eq!(read_journal(&fixture, &mut 0), []);
}

#[test]
fn a_submission_of_several_batches_has_one_record() {
    let mut fixture = Fixture::new();
    fixture.submit(&[DAG_JOB]);
    let (_, run) = start_dag_job(&mut fixture);
    let update = create_update(&mut fixture, run, &[""; 5000]);
    apply_update(&mut fixture, "ana", update).unwrap();
    assert_eq!(read_journal(&fixture, &mut 0), [DagEntry::Records("records".to_owned())]);
    assert_eq!(fixture.schedd.get_progress(2).unwrap().idle, 5000);
}

#[test]
fn scheduler_jobs_have_their_own_limit_for_each_owner() {
    let mut fixture = Fixture::with_config("MAX_LOCAL_JOBS = 1\nMAX_RUNNING_SCHEDULER_JOBS_PER_OWNER = 2");
    fixture.submit(&["JobUniverse = 7"; 3]);
    fixture.submit(&["JobUniverse = 12"; 2]);
    let ben = create_user("ben");
    let cluster = fixture.schedd.reserve_cluster_id(&ben).unwrap().cluster;
    fixture.schedd.submit(&ben, fixture.create_submission(cluster, &["JobUniverse = 7"]), fixture.now).unwrap();
    fixture.flush();
    let matched_jobs: Vec<_> = fixture.local_matches.iter().map(|local_match| local_match.job_id.to_string()).collect();
    assert_eq!(matched_jobs, ["1.0", "1.1", "2.0", "3.0"]);
}

/// A node of a random workflow.
struct NodePlan {
    parents: Vec<usize>,
    max_retries: u32,
    /// Its attempts fail until its retry count reaches this.
    failure_count: u32,
    job_count: u32,
}

/// A random workflow on a real schedd, with a simulated runtime that can crash between any two of its steps.
struct CrashTest {
    fixture: Fixture,
    rng: Rng,
    plans: Vec<NodePlan>,
    dag: Arc<Dag>,
    process: Process,
    /// The node and the retry count of each committed cluster.
    attempts_by_cluster: BTreeMap<u32, (NodeId, u32)>,
    /// The nodes whose `Done` record has been committed.
    done_nodes: BTreeSet<String>,
    last_claim_id: u64,
}

/// The state that a crash loses.
struct Process {
    claim: ClaimId,
    run: RunId,
    engine: Engine,
    position: u64,
    pending_records: Vec<Record>,
    scripts: Vec<ScriptRun>,
}

impl Process {
    fn start(fixture: &mut Fixture, dag: &Arc<Dag>) -> Process {
        let (claim, run) = start_dag_job(fixture);
        let mut position = 0;
        let options = DagOptions { max_jobs: Some(4), ..DagOptions::default() };
        let settings = Settings::new(&options, &[&Config::default()]).unwrap();
        let engine = Engine::new(dag.clone(), settings, 1, read_journal(fixture, &mut position)).unwrap();
        Process { claim, run, engine, position, pending_records: Vec::new(), scripts: Vec::new() }
    }
}

impl CrashTest {
    fn new(seed: u64) -> CrashTest {
        let mut rng = Rng::with_seed(seed);
        let mut plans = Vec::new();
        let mut text = String::from("MAXJOBS narrow 1\n");
        for index in 0..14 {
            let parents: Vec<_> = (0..index).filter(|_| rng.u8(..6) == 0).collect();
            let failure_count = rng.u32(..6).saturating_sub(3);
            let plan = NodePlan { parents, max_retries: rng.u32(..4), failure_count, job_count: rng.u32(1..3) };
            writeln!(text, "JOB {index} x\nRETRY {index} {}", plan.max_retries).unwrap();
            text.extend(plan.parents.iter().map(|parent| format!("PARENT {parent} CHILD {index}\n")));
            let commands = [
                format!("SCRIPT PRE {index} p"),
                format!("SCRIPT POST {index} p $RETURN"),
                format!("CATEGORY {index} narrow"),
            ];
            text.extend(commands.into_iter().filter(|_| rng.u8(..3) == 0).map(|command| command + "\n"));
            plans.push(plan);
        }
        let source = DagSource { files: vec!["w.dag".to_owned()], ..DagSource::default() };
        let dag = Arc::new(Dag::parse(&source, &|_| Ok(text.clone())).unwrap());
        let mut fixture = Fixture::with_config("JOB_DEFAULT_LEASE_DURATION = 1000000");
        fixture.submit(&[DAG_JOB]);
        let process = Process::start(&mut fixture, &dag);
        let attempts_by_cluster = BTreeMap::new();
        CrashTest {
            fixture,
            rng,
            plans,
            dag,
            process,
            attempts_by_cluster,
            done_nodes: BTreeSet::new(),
            last_claim_id: 0,
        }
    }

    /// Kills the engine, alone or with the schedd, which then loses what it has not flushed.
    fn crash(&mut self, includes_schedd: bool) {
        if includes_schedd {
            self.fixture.now.wall += std::time::Duration::from_secs(1);
            self.fixture.restart();
            self.fixture.schedd.requeue_local_runs(self.fixture.now);
            self.fixture.flush();
        } else {
            let ended = create_ended(self.process.claim.0, self.process.run, RunOutcome::Signalled(9));
            send_from_local_startd(&mut self.fixture, ended);
        }
        self.process = Process::start(&mut self.fixture, &self.dag);
    }

    fn run_random_job(&mut self) {
        let jobs = self.fixture.list_jobs();
        let Some(id) = self.rng.choice(&jobs[1..]).and_then(JobId::from_ad) else { return };
        let (node, retry_count) = self.attempts_by_cluster[&id.cluster];
        let has_failed = id.proc == 0 && retry_count < self.plans[node as usize].failure_count;
        self.last_claim_id += 1;
        self.fixture.fetch_job(self.last_claim_id, &id.to_string());
        let outcome = RunOutcome::Exited(has_failed.into());
        self.fixture.send_from_startd(create_ended(self.last_claim_id, RunId { job: id, attempt: 1 }, outcome));
    }

    fn end_random_script(&mut self) {
        if let Some(index) = self.rng.choice(0..self.process.scripts.len()) {
            let run = self.process.scripts.swap_remove(index);
            let exit_code = if run.kind == ScriptKind::Post { run.arguments[0].parse().unwrap() } else { 0 };
            self.process.engine.handle(engine::Event::ScriptEnded(run.node, run.kind, exit_code), self.fixture.now);
        }
    }

    /// Flushes the engine and applies its effects, unless a crash intervenes. Returns its exit code.
    fn flush_engine(&mut self) -> Option<u8> {
        for entry in read_journal(&self.fixture, &mut self.process.position) {
            self.process.engine.handle(engine::Event::Journal(entry), self.fixture.now);
        }
        let effects = self.process.engine.flush(self.fixture.now);
        let needs_commit = effects.needs_commit();
        self.process.pending_records.extend(effects.records);
        if needs_commit && !self.commit(&effects.submissions) {
            return None;
        }
        for removal in effects.removals {
            for proc in 0..2 {
                self.fixture.apply_action_as(&create_user("ana"), &format!("{}.{proc}", removal.cluster), REMOVE);
            }
        }
        for run in effects.scripts {
            assert!(!self.done_nodes.contains(self.dag.get_name(run.node)), "a finished node runs a script again");
            self.process.scripts.push(run);
        }
        effects.exit_code
    }

    /// Returns false after a crash.
    fn commit(&mut self, nodes: &[NodeId]) -> bool {
        let mut records = std::mem::take(&mut self.process.pending_records);
        let mut update = UpdateDag::new(self.process.run);
        let mut clusters = Vec::new();
        for node in nodes {
            let job_count = self.plans[*node as usize].job_count;
            let mut node_update = create_update(&mut self.fixture, self.process.run, &vec![""; job_count as usize]);
            let id = node_update.submission.clusters[0].id;
            update.submission.clusters.append(&mut node_update.submission.clusters);
            let cluster = SubmittedCluster { id, job_count, is_held: false, is_scheduler_universe: false };
            records.push(Record::Node(node.to_string(), NodeRecord::Submitted(cluster)));
            clusters.push((*node, cluster));
        }
        update.records = Some(encode_records(&records).unwrap());
        let fault = self.rng.u8(..24);
        if fault == 0 {
            self.crash(false);
            assert!(apply_update(&mut self.fixture, "ana", update).is_err(), "a replaced process has submitted");
            return false;
        }
        self.fixture.schedd.update_dag(&create_user("ana"), update, self.fixture.now).unwrap();
        if fault == 1 {
            self.crash(true);
            return false;
        }
        self.fixture.flush();
        self.audit_commit(records, &clusters);
        if fault < 4 {
            self.crash(fault == 2);
            return false;
        }
        for (node, cluster) in clusters {
            self.process.engine.handle(engine::Event::Submitted(node, cluster), self.fixture.now);
        }
        true
    }

    fn audit_commit(&mut self, records: Vec<Record>, clusters: &[(NodeId, SubmittedCluster)]) {
        for record in records {
            if let Record::Node(name, NodeRecord::Done) = record {
                self.done_nodes.insert(name);
            }
        }
        for (node, cluster) in clusters {
            let attempt = (*node, self.process.engine.get_retry_count(*node));
            assert!(self.attempts_by_cluster.values().all(|other| *other != attempt), "{attempt:?} is submitted again");
            let mut parents = self.plans[*node as usize].parents.iter();
            assert!(parents.all(|parent| self.done_nodes.contains(&parent.to_string())), "{node} is submitted early");
            self.attempts_by_cluster.insert(cluster.id, attempt);
        }
    }

    fn run_to_end(&mut self) -> u8 {
        for _ in 0..10_000 {
            match self.rng.u8(..40) {
                0 => self.crash(false),
                1 => self.crash(true),
                2..14 => self.run_random_job(),
                14..24 => self.end_random_script(),
                _ => match self.flush_engine() {
                    Some(exit_code) => return exit_code,
                    None => continue,
                },
            }
        }
        panic!("the workflow does not end");
    }
}

#[test]
fn a_workflow_runs_each_attempt_once_whenever_its_engine_or_its_schedd_crashes() {
    for seed in 0..15 {
        println!("seed {seed}");
        let mut test = CrashTest::new(seed);
        let exit_code = test.run_to_end();
        let mut statuses = Vec::new();
        for (node, plan) in (0..).zip(&test.plans) {
            let (status, attempt_count) = match plan.parents.iter().all(|parent| statuses[*parent] == NodeStatus::Done)
            {
                false => (NodeStatus::Futile, 0),
                true if plan.failure_count > plan.max_retries => (NodeStatus::Failed, plan.max_retries + 1),
                true => (NodeStatus::Done, plan.failure_count + 1),
            };
            let cluster_count = test.attempts_by_cluster.values().filter(|(other, _)| *other == node).count();
            assert_eq!(
                (test.process.engine.get_status(node), cluster_count as u32),
                (status, attempt_count),
                "node {node}"
            );
            statuses.push(status);
        }
        assert_eq!(exit_code, u8::from(statuses.contains(&NodeStatus::Failed)));
        assert_eq!(test.fixture.query_queue("ClusterId"), ["1"]);
    }
}
