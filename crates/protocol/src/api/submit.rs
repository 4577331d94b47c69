//! Job submission.

use std::collections::BTreeMap;

use kuntur_classad::Ad;
use kuntur_config::Config;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::schemas::AdText;

pub const MAX_JOBS_PER_REQUEST: usize = 5_000_000;

/// Queues the jobs of a submit file durably and atomically.
///
/// The schedd opens no file and runs no command for this request. It therefore rejects `include`, `queue matching`, and
/// `queue from` with anything but a list in parentheses, and it does not check a job's files until the job starts. The
/// file may produce only one cluster, and so has one `executable`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SubmitText {
    /// The submit file.
    pub text: String,
    /// The absolute directory, on the schedd's host, against which relative paths are resolved.
    #[serde(rename = "folder")]
    pub submit_directory: String,
    /// The variables for `getenv` and `$ENV`.
    #[serde(default)]
    pub environment: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct QueuedCluster {
    pub cluster: u32,
    /// The number of jobs. Their `ProcId`s start at 0.
    pub jobs: usize,
    pub warnings: Vec<String>,
}

/// Reserves a cluster id, which a submit file needs for `$(Cluster)`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct NewCluster;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ClusterReservation {
    pub cluster: u32,
    /// The schedd's configuration, which has the defaults for submit files. Its form is internal.
    #[schemars(with = "BTreeMap<String, serde_json::Value>")]
    pub config: Config,
}

/// Releases an unused cluster id. If no later id has been reserved, the next reservation reuses it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ReturnCluster {
    pub cluster: u32,
}

/// Queues job ads that the client has built, in clusters that it has reserved, durably and atomically.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SubmitRequest {
    #[serde(deserialize_with = "deserialize_bounded_clusters")]
    pub clusters: Vec<ClusterJobs>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ClusterJobs {
    pub id: u32,
    #[schemars(with = "AdText")]
    pub ad: Ad,
    /// Each job's attributes that differ from the cluster ad, in `ProcId` order.
    #[serde(deserialize_with = "deserialize_bounded_jobs")]
    #[schemars(with = "Vec<AdText>")]
    pub jobs: Vec<Ad>,
}

impl SubmitRequest {
    pub fn from_cluster(id: u32, ad: Ad, jobs: Vec<Ad>) -> SubmitRequest {
        SubmitRequest { clusters: vec![ClusterJobs { id, ad, jobs }] }
    }

    pub fn job_count(&self) -> usize {
        self.clusters.iter().map(|cluster| cluster.jobs.len()).sum()
    }
}

fn deserialize_bounded_clusters<'de, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<ClusterJobs>, D::Error> {
    deserializer.deserialize_seq(BoundedListVisitor(|cluster: &ClusterJobs| cluster.jobs.len().max(1)))
}

fn deserialize_bounded_jobs<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Vec<Ad>, D::Error> {
    deserializer.deserialize_seq(BoundedListVisitor(|_| 1))
}

/// Deserialises a list of at most `MAX_JOBS_PER_REQUEST` jobs. The function returns an item's job count.
///
/// Three bytes of JSON make a job, so the body size limit alone does not bound memory use.
struct BoundedListVisitor<T>(fn(&T) -> usize);

impl<'de, T: Deserialize<'de>> serde::de::Visitor<'de> for BoundedListVisitor<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "a list of at most {MAX_JOBS_PER_REQUEST} jobs")
    }

    fn visit_seq<A: serde::de::SeqAccess<'de>>(self, mut sequence: A) -> Result<Vec<T>, A::Error> {
        let mut items = Vec::new();
        let mut job_count = 0;
        while let Some(item) = sequence.next_element()? {
            job_count += self.0(&item);
            if job_count > MAX_JOBS_PER_REQUEST {
                return Err(serde::de::Error::invalid_length(job_count, &self));
            }
            items.push(item);
        }
        Ok(items)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct SubmitResponse {
    pub warnings: Vec<String>,
    /// Whether the pool's admission rules changed any job.
    pub was_rewritten: bool,
}
