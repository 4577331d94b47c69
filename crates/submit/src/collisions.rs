//! Warns when several jobs would write the same output file.

use std::hash::BuildHasher;
use std::path::Path;
use std::sync::LazyLock;

use kuntur_classad::Name;
use kuntur_config::Warning;
use kuntur_model::{JobId, attr};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::Cluster;
use crate::commands::{self, Command};
use crate::variables::Variables;

static REMAPS: LazyLock<Name> = LazyLock::new(|| "TransferOutputRemaps".into());

pub struct OutputCollisions {
    /// A tracker is removed after its first warning.
    trackers: Vec<OutputTracker>,
    pub warnings: Vec<Warning>,
}

struct OutputTracker {
    command: Command,
    attribute: Name,
    /// The first job that writes each path, keyed by the path's hash to save memory.
    writers: FxHashMap<u64, JobId>,
}

impl OutputCollisions {
    pub fn new() -> Self {
        let trackers =
            [(commands::OUTPUT, "Out"), (commands::ERROR, "Err"), (commands::TRANSFER_OUTPUT_FILES, "TransferOutput")]
                .map(|(command, name)| OutputTracker {
                    command,
                    attribute: name.into(),
                    writers: FxHashMap::default(),
                });
        Self { trackers: trackers.into(), warnings: Vec::new() }
    }

    /// Records the outputs of the last job of `cluster`.
    pub fn record_last_job(&mut self, cluster: &Cluster, variables: &Variables<'_>) {
        let Some(job_ad) = cluster.jobs.last() else { return };
        let id = JobId { cluster: cluster.id, proc: cluster.jobs.len() as u32 - 1 };
        let get_string = |name: &Name| job_ad.get(name).or_else(|| cluster.ad.get(name))?.as_literal()?.as_str();
        self.trackers.retain_mut(|tracker| {
            let collision = tracker.find_collision(id, get_string);
            let find_definition = || tracker.command.iter().find_map(|spelling| variables.get_definition(spelling));
            let warning = |collision| {
                find_definition()
                    .map(|definition| definition.origin.warning(format!("{}: {collision}", definition.name)))
            };
            self.warnings.extend(collision.as_ref().and_then(warning));
            collision.is_none()
        });
    }
}

impl OutputTracker {
    /// Records the files that job `id` writes. Returns a message if an earlier job writes one of them.
    fn find_collision<'a>(&mut self, id: JobId, get_string: impl Fn(&Name) -> Option<&'a str>) -> Option<String> {
        let value =
            get_string(&self.attribute).filter(|value| !value.starts_with("/dev/") && !value.contains("$$("))?;
        let mut record_writer = |directory: Option<&str>, file: &str, remaps: Option<&str>, hint: &str| {
            let first = *self.writers.entry(FxBuildHasher.hash_one((directory, file, remaps))).or_insert(id);
            (first != id).then(|| format!("jobs {first} and {id} both write {file}; {hint}"))
        };
        if self.command != commands::TRANSFER_OUTPUT_FILES {
            let directory = get_string(&attr::IWD).filter(|_| !value.starts_with('/'));
            return record_writer(directory, value, None, "put $(Cluster).$(Process) in the name");
        }
        // A name without an extension may be a directory, which many jobs can share.
        let hint = "give each its own name with transfer_output_remaps";
        value
            .split(',')
            .filter(|file| has_extension(file))
            .find_map(|file| record_writer(get_string(&attr::IWD), file, get_string(&REMAPS), hint))
    }
}

fn has_extension(file: &str) -> bool {
    !file.ends_with('/') && Path::new(file).extension().is_some()
}
