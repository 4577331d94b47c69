//! An engine with a simulated schedd and scripts.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use kuntur_config::{Config, Error};
use kuntur_dagman::engine::{Event, NodeRecord, Record, SubmittedCluster, encode_records};
use kuntur_dagman::{Dag, DagOptions, DagSource, Engine, ScriptKind, Settings};
use kuntur_model::dag::{DagEntry, NodeJobEvent};
use kuntur_model::{JobId, Now, StateMachine};

/// Parses `w.dag`. In `text`, a line `== NAME` starts another file, and ` | ` separates lines.
pub fn parse_dag(text: &str) -> Result<Dag, Error> {
    let text = format!("w.dag\n{}", text.replace(" | ", "\n"));
    let files: BTreeMap<_, _> = text.split("\n== ").map(|file| file.split_once('\n').unwrap_or((file, ""))).collect();
    let read_file = |path: &Path| {
        let text = files.get(path.to_str().unwrap()).ok_or_else(|| format!("cannot read {}", path.display()))?;
        Ok(text.to_string())
    };
    Dag::parse(&DagSource { files: vec!["w.dag".to_owned()], ..DagSource::default() }, &read_file)
}

pub struct Fixture {
    pub engine: Engine,
    dag: Arc<Dag>,
    settings: Settings,
    journal: Vec<DagEntry>,
    now: Now,
    /// The job count of each cluster that is submitted from now on. With 0, the submission fails.
    pub job_count: u32,
    last_cluster: u32,
    clusters: BTreeMap<String, u32>,
}

impl Fixture {
    /// Creates an engine that has not been flushed. `knobs` has the lines of its configuration.
    pub fn new(text: &str, knobs: &str) -> Fixture {
        let dag = Arc::new(parse_dag(text).unwrap());
        let settings = Settings::new(&DagOptions::default(), &[&Config::parse(knobs).unwrap()]).unwrap();
        let engine = Engine::new(dag.clone(), settings.clone(), 1, []).unwrap();
        let clusters = BTreeMap::new();
        Fixture {
            engine,
            dag,
            settings,
            journal: Vec::new(),
            now: Now::default(),
            job_count: 1,
            last_cluster: 1,
            clusters,
        }
    }

    pub fn restart(&mut self) -> String {
        self.engine = Engine::new(self.dag.clone(), self.settings.clone(), 1, self.journal.clone()).unwrap();
        self.flush()
    }

    /// Flushes the engine until it has nothing left to do, and returns its effects as in `submit A, PRE B, exit 0`.
    pub fn flush(&mut self) -> String {
        let mut actions = Vec::new();
        loop {
            let effects = self.engine.flush(self.now);
            actions.extend(effects.kills_scripts.then(|| "kill scripts".to_owned()));
            self.append_records(&effects.records);
            for node in effects.submissions {
                actions.push(format!("submit {}", self.dag.get_name(node)));
                self.submit_node(node);
            }
            let find_name = |id| self.clusters.iter().find(|(_, cluster)| **cluster == id).unwrap().0;
            actions.extend(effects.removals.iter().map(|removal| format!("remove {}", find_name(removal.cluster))));
            actions
                .extend(effects.sub_dag_commands.iter().map(|(id, command)| format!("{command:?} {}", find_name(*id))));
            for run in effects.scripts {
                actions.push(
                    [vec![format!("{} {}", run.kind, self.dag.get_name(run.node))], run.arguments].concat().join(" "),
                );
            }
            actions.extend(effects.exit_code.map(|code| format!("exit {code}")));
            if effects.exit_code.is_some() || self.engine.next_deadline().is_none_or(|time| time > self.now.monotonic) {
                return actions.join(", ");
            }
        }
    }

    fn submit_node(&mut self, node: u32) {
        if self.job_count == 0 {
            return self.engine.handle(Event::SubmitFailed(node, "no such file".to_owned()), self.now);
        }
        self.last_cluster += 1;
        let name = self.dag.get_name(node).to_owned();
        let is_scheduler_universe = self.dag.get_kind(node) == kuntur_dagman::NodeKind::SubDag;
        let cluster = SubmittedCluster {
            id: self.last_cluster,
            job_count: self.job_count,
            is_held: false,
            is_scheduler_universe,
        };
        self.clusters.insert(name.clone(), cluster.id);
        self.append_records(&[Record::Node(name, NodeRecord::Submitted(cluster))]);
        self.engine.handle(Event::Submitted(node, cluster), self.now);
    }

    fn append_records(&mut self, records: &[Record]) {
        self.journal.push(DagEntry::Records(encode_records(records).unwrap()));
    }

    pub fn append_entry(&mut self, entry: DagEntry) -> String {
        self.journal.push(entry.clone());
        self.engine.handle(Event::Journal(entry), self.now);
        self.flush()
    }

    pub fn report_job(&mut self, node: &str, proc: u32, event: NodeJobEvent) -> String {
        self.append_entry(DagEntry::Job(JobId { cluster: self.clusters[node], proc }, event))
    }

    pub fn end_job(&mut self, node: &str, exit_code: i32) -> String {
        self.report_job(node, 0, NodeJobEvent::Terminated(exit_code))
    }

    pub fn end_script(&mut self, kind: ScriptKind, node: &str, exit_code: i32) -> String {
        self.handle(Event::ScriptEnded(self.dag.find_node(node).unwrap(), kind, exit_code))
    }

    pub fn handle(&mut self, event: Event) -> String {
        self.engine.handle(event, self.now);
        self.flush()
    }

    pub fn advance_time(&mut self, seconds: u64) -> String {
        self.now.monotonic += Duration::from_secs(seconds);
        self.flush()
    }

    pub fn explain(&self, node: &str) -> String {
        self.engine.explain_node(self.dag.find_node(node).unwrap()).summary
    }
}
