//! Builds the job ads of a node from its submit file.

use std::path::Path;

use anyhow::{Result, bail};
use kuntur_classad::Ad;
use kuntur_client::api::ClusterJobs;
use kuntur_config::Config;
use kuntur_model::dag::attr as dag_attr;
use kuntur_model::{Clock, attr};
use kuntur_submit::{Cluster, Options, SubmitFile};

use crate::submit_file::{SUBMIT_FILE_SUFFIX, SubmitOptions, escape_macros, write_submit_file};
use crate::{DagFiles, DagOptions, Engine, NodeId, NodeKind};

const JOB_BATCH_NAME: &str = "JobBatchName";
const JOB_BATCH_ID: &str = "JobBatchId";

pub(super) struct NodeJobBuilder<'a> {
    directory: &'a Path,
    dag_options: DagOptions,
    submit_options: Options<'a>,
    /// The submit commands that nodes inherit unless they set their own.
    inherited_commands: Vec<String>,
    /// The batch name and id, which are those of the outermost DAG job.
    batch_attributes: Ad,
    /// The other attributes that every node job has.
    dag_attributes: Ad,
}

impl<'a> NodeJobBuilder<'a> {
    pub fn new(
        dag_job: &Ad,
        files: &'a DagFiles,
        dag_options: DagOptions,
        config: &'a Config,
        node_log: &str,
    ) -> Result<NodeJobBuilder<'a>> {
        let cluster = dag_job.int(&*attr::CLUSTER_ID).unwrap_or(0);
        let mut inherited_commands = Vec::new();
        for (command, name) in [("accounting_group", "AcctGroup"), ("accounting_group_user", "AcctGroupUser")] {
            inherited_commands
                .extend(dag_job.string(name).map(|value| format!("{command} = {}", escape_macros(&value))));
        }
        let batch_name =
            dag_job.string(JOB_BATCH_NAME).unwrap_or_else(|| format!("{}+{cluster}", files.get_base_name()));
        let batch_id = dag_job.string(JOB_BATCH_ID).unwrap_or_else(|| format!("{cluster}.0"));
        Ok(NodeJobBuilder {
            directory: &files.source.directory,
            dag_options,
            submit_options: Options::from_process(config)?,
            inherited_commands,
            batch_attributes: Ad::new().with(JOB_BATCH_NAME, batch_name).with(JOB_BATCH_ID, batch_id),
            dag_attributes: Ad::new()
                .with(&*dag_attr::DAGMAN_JOB_ID, cluster)
                .with(&*dag_attr::DAGMAN_NODES_LOG, node_log),
        })
    }

    pub fn get_batch_attributes(&self) -> &Ad {
        &self.batch_attributes
    }

    /// Returns the jobs of `node` as cluster `id`.
    pub fn build_cluster(&mut self, engine: &Engine, node: NodeId, id: u32) -> Result<ClusterJobs> {
        let dag = engine.dag();
        let settings = dag.get_settings(node);
        let directory = self.directory.join(dag.get_directory(node));
        let priority = settings.priority.saturating_add(self.dag_options.priority.unwrap_or(0));
        let parent_names = engine.format_parent_names(node);
        let mut file = self.read_submit_file(engine, node, &directory, priority)?;
        let macros = engine.list_submit_macros(node, &parent_names);
        file.built_in_macros = macros.map(|(name, value)| (name, escape_macros(&value))).into();
        file.settings = self.inherited_commands.clone();
        for variables in settings.variables {
            let is_appended = variables.is_appended.unwrap_or(engine.settings().appends_variables);
            if is_appended { &mut file.append } else { &mut file.settings }.push(variables.text.to_string());
        }
        file.append.extend((priority != 0).then(|| format!("priority = {priority}")));

        self.submit_options.first_cluster_id = id;
        self.submit_options.submit_directory = directory;
        self.submit_options.now = Clock::unix();
        let reject_next_cluster =
            || Err("a DAG node must be one cluster, so it can have only one executable".to_owned());
        let Some(Cluster { id, mut ad, mut jobs }) =
            file.build_jobs_with_ids(&self.submit_options, reject_next_cluster)?.clusters.pop()
        else {
            bail!("the submit file has no jobs");
        };
        let mut attributes = self.dag_attributes.clone();
        attributes.update(&self.batch_attributes);
        attributes.set(&*dag_attr::DAG_NODE_NAME, dag.get_name(node));
        attributes.set("DAGParentNodeNames", parent_names);
        ad.update(&attributes);
        // The schedd finds a job's DAG by these, so the submit file must not override them.
        for (name, _) in attributes.iter() {
            for job in jobs.iter_mut().filter(|job| job.contains(name)) {
                job.remove(name);
            }
        }
        Ok(ClusterJobs { id, ad, jobs })
    }

    fn read_submit_file(&self, engine: &Engine, id: NodeId, directory: &Path, priority: i32) -> Result<SubmitFile> {
        let dag = engine.dag();
        let node = &dag.nodes[id as usize];
        if node.is_inline {
            let description = &dag.descriptions[node.submit as usize];
            let mut file =
                SubmitFile::from_text(&description.text, format!("the description at {}, line", description.origin));
            file.queue = (!description.has_queue_statement).then(String::new);
            return Ok(file);
        }
        let name = &*dag.submit_paths[node.submit as usize];
        if node.kind != NodeKind::SubDag {
            let text = kuntur_config::macros::read_file(&directory.join(name)).map_err(anyhow::Error::msg)?;
            return Ok(SubmitFile::from_text(text, name));
        }
        let options = DagOptions {
            force: self.dag_options.force && engine.is_first_attempt(id),
            priority: Some(priority).filter(|priority| *priority != 0),
            ..self.dag_options.for_sub_dag()
        };
        let files = DagFiles::new(directory.to_owned(), vec![name.to_owned()], &options);
        write_submit_file(&files, &options, &SubmitOptions { overwrites: true, ..SubmitOptions::default() })?;
        Ok(SubmitFile::read(&files.get_path(SUBMIT_FILE_SUFFIX))?)
    }
}
