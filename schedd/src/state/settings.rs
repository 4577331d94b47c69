//! The schedd's configuration.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use kuntur_classad::Ad;
use kuntur_config::Config;
use kuntur_model::attr;
use kuntur_protocol::CertificatePin;
use kuntur_protocol::credentials::PoolKey;

use super::Admission;
use super::claims::throttle::StartLimits;
use super::job::accounting::MachineAttributes;
use super::policy::rules::PolicyRules;
use crate::event_log::PoolFiles;

/// With a shorter lease, an overloaded machine would kill healthy jobs.
const MIN_LEASE_SECONDS: i64 = 10;
const MAX_LEASE_SECONDS: i64 = 365 * 24 * 3600;

/// The settings that cannot change while the schedd runs.
#[derive(Clone)]
pub struct ScheddIdentity {
    /// The name in the schedd's token, which tickets refer to.
    pub name: String,
    /// The address that startds connect to.
    pub address: String,
    /// The pin of its TLS certificate, in a shared pool.
    pub pin: Option<CertificatePin>,
    pub uid_domain: String,
    pub key: PoolKey,
}

impl ScheddIdentity {
    pub fn new(config: &Config, key: PoolKey, address: String) -> Result<ScheddIdentity> {
        Ok(ScheddIdentity {
            name: config.get_required("SCHEDD_NAME")?,
            address,
            pin: None,
            uid_domain: config.get_required("UID_DOMAIN")?,
            key,
        })
    }
}

/// Returns the error that a schedd would report on loading `config`.
pub fn check_config(config: &Config) -> Result<()> {
    config.load_user_maps("SCHEDD")?;
    Settings::new(config.for_daemon("SCHEDD")).map(drop)
}

/// The limits on the concurrent transfers of all users. Zero is no limit.
#[derive(Clone, Copy)]
pub(crate) struct TransferLimits {
    pub max_input_transfers: usize,
    pub max_output_transfers: usize,
}

/// The settings that `reconfig` replaces.
pub(super) struct Settings {
    pub config: Config,
    pub max_history_jobs: i64,
    pub max_local_jobs: usize,
    pub max_scheduler_jobs: usize,
    pub max_scheduler_jobs_per_owner: usize,
    pub max_jobs_per_submission: usize,
    pub max_jobs_per_owner: usize,
    pub start_limits: StartLimits,
    pub transfer_limits: TransferLimits,
    pub machine_attributes: Arc<MachineAttributes>,
    pub pool_files: PoolFiles,
    pub rules: PolicyRules,
    pub admission: Arc<Admission>,
    default_lease_seconds: i64,
}

impl Settings {
    pub fn new(config: Config) -> Result<Settings> {
        Ok(Settings {
            max_history_jobs: config.get_required("MAX_HISTORY_JOBS")?,
            max_local_jobs: config.get_required::<i64>("MAX_LOCAL_JOBS")?.try_into()?,
            max_scheduler_jobs: config.get_required::<i64>("MAX_SCHEDULER_JOBS")?.try_into()?,
            max_scheduler_jobs_per_owner: config
                .get_required::<i64>("MAX_RUNNING_SCHEDULER_JOBS_PER_OWNER")?
                .try_into()?,
            max_jobs_per_submission: config.get_required::<i64>("MAX_JOBS_PER_SUBMISSION")?.try_into()?,
            max_jobs_per_owner: config.get_required::<i64>("MAX_JOBS_PER_OWNER")?.try_into()?,
            start_limits: StartLimits::new(&config)?,
            transfer_limits: TransferLimits {
                max_input_transfers: config.get_required::<i64>("MAX_CONCURRENT_UPLOADS")?.try_into()?,
                max_output_transfers: config.get_required::<i64>("MAX_CONCURRENT_DOWNLOADS")?.try_into()?,
            },
            machine_attributes: MachineAttributes::new(&config)?.into(),
            pool_files: PoolFiles::new(&config)?,
            rules: PolicyRules::new(&config)?,
            admission: Admission::new(&config)?.into(),
            default_lease_seconds: config.get_required("JOB_DEFAULT_LEASE_DURATION")?,
            config,
        })
    }

    pub fn get_lease_duration(&self, job: &Ad) -> Duration {
        let seconds =
            job.int(&*attr::JOB_LEASE_DURATION).filter(|seconds| *seconds > 0).unwrap_or(self.default_lease_seconds);
        Duration::from_secs(seconds.clamp(MIN_LEASE_SECONDS, MAX_LEASE_SECONDS).unsigned_abs())
    }
}
