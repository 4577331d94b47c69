//! Runs workflows that are written in the language of HTCondor's DAGMan.
//!
//! - [`Dag`] is a parsed and checked workflow.
//! - [`Engine`] is the state machine that decides which node runs next. It recovers from the journal that the schedd
//!   keeps for its DAG job.
//! - [`submit_file`] writes the submit file of a DAG job, and [`run_dag_job`] is the program of that job.

mod dag;
pub mod engine;
mod files;
mod graph;
mod options;
mod output;
mod parse;
mod rescue;
mod runtime;
mod script;
mod settings;
pub mod submit_file;

pub use dag::{Dag, DagSource, NodeKind};
pub use engine::Engine;
pub use files::DagFiles;
pub use graph::NodeId;
pub use options::DagOptions;
pub use runtime::{inspect_dag_job, run_dag_job};
pub use script::ScriptKind;
pub use settings::{Limit, Settings};
