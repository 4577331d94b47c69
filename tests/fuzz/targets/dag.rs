//! Parses the input as a DAG file, which can splice or include itself under any name, and runs it with every node failing
//! or succeeding.

#![no_main]

use std::sync::Arc;
use std::time::Duration;

use kuntur_config::Config;
use kuntur_dagman::engine::{Event, SubmittedCluster};
use kuntur_dagman::{Dag, DagOptions, DagSource, Engine, Settings};
use kuntur_model::dag::{DagEntry, NodeJobEvent};
use kuntur_model::{JobId, Now, StateMachine};

/// `RETRY` and `DEFER` can make a workflow run for much longer.
const MAX_FLUSHES: u32 = 200;

libfuzzer_sys::fuzz_target!(init: kuntur_fuzz::enter_chroot(), |text: &str| {
    // A file's name selects the part of the input after a form feed, so that a splice need not contain itself.
    let parts: Vec<_> = text.split('\x0c').collect();
    let read_file = |path: &std::path::Path| Ok(parts[(path.as_os_str().len() - 1) % parts.len()].to_owned());
    let source = DagSource { files: vec!["w".to_owned()], ..DagSource::default() };
    if let Ok(dag) = Dag::parse(&source, &read_file) {
        run_workflow(dag, (text.len() % 2) as i32);
    }
});

fn run_workflow(dag: Dag, exit_code: i32) {
    let settings = Settings::new(&DagOptions::default(), &[&Config::default()]).unwrap();
    let mut engine = Engine::new(Arc::new(dag), settings, 1, []).unwrap();
    let mut now = Now::default();
    let mut last_cluster = 1;
    for _ in 0..MAX_FLUSHES {
        let effects = engine.flush(now);
        if effects.exit_code.is_some() {
            return;
        }
        let mut events = Vec::new();
        for node in effects.submissions {
            last_cluster += 1;
            let cluster =
                SubmittedCluster { id: last_cluster, job_count: 1, is_held: false, is_scheduler_universe: false };
            engine.handle(Event::Submitted(node, cluster), now);
            let job = JobId { cluster: last_cluster, proc: 0 };
            events.push(Event::Journal(DagEntry::Job(job, NodeJobEvent::Terminated(exit_code))));
        }
        events.extend(effects.scripts.iter().map(|run| Event::ScriptEnded(run.node, run.kind, exit_code)));
        assert!(!events.is_empty() || engine.next_deadline().is_some(), "the workflow is stuck");
        for event in events {
            engine.handle(event, now);
        }
        now.monotonic += Duration::from_secs(1);
    }
}
