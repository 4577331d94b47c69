//! Commands and fault injection.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use kuntur_classad::Ad;
use kuntur_config::Config;
use kuntur_matchmaker::Policy;
use kuntur_model::{AccountEdit, JobId, Now};
use kuntur_negotiator::Negotiator;
use kuntur_protocol::api::{
    EditAccount, JobAction, JobActionRequest, JobSelection, JobSelector, MachineCommandRequest, SubmitRequest,
};
use kuntur_protocol::credentials::{Identity, Role};
use kuntur_protocol::messages::MachineCommand;

use super::Simulation;
use crate::hosts::{DaemonHost, ScheddRuntime};
use crate::{GlobalJobId, Host, ShutdownMode};

/// User and admin commands.
impl Simulation {
    /// Submits `count` jobs with `ad`, and returns the first. [`crate::RUN_SECONDS`] and [`crate::EXIT_DELAY_SECONDS`]
    /// control their processes.
    pub fn submit(&mut self, schedd: Host, owner: &str, ad: Ad, count: u32) -> Result<GlobalJobId> {
        let user = Identity { name: owner.into(), role: Role::User };
        let (host, now) = self.get_schedd(schedd)?;
        let daemon = host.daemon.as_mut().expect("the daemon is running");
        let cluster = daemon.reserve_cluster_id(&user)?.cluster;
        let cluster_ad = ad.with("Cmd", "simulated").with("Iwd", "/");
        daemon.submit(&user, SubmitRequest::from_cluster(cluster, cluster_ad, vec![Ad::new(); count as usize]), now)?;
        host.runtime.unacknowledged_clusters.push((cluster, count));
        Ok(GlobalJobId { schedd, id: JobId { cluster, proc: 0 } })
    }

    pub fn apply_job_action(&mut self, job: GlobalJobId, action: JobAction) -> Result<()> {
        tracing::trace!("{:.4?} {action:?} {job}", self.time());
        let admin = Identity { name: "admin".into(), role: Role::Admin };
        let is_removal = matches!(action, JobAction::Remove { .. } | JobAction::ForceRemove);
        let selection = JobSelection { selectors: vec![JobSelector::Job(job.id)], constraint: None };
        let (host, now) = self.get_schedd(job.schedd)?;
        host.daemon.as_mut().expect("the daemon is running").apply_action(
            &admin,
            JobActionRequest { selection, action },
            now,
        )?;
        self.environment.audit.matches.record_job_action(job, self.environment.time());
        if is_removal {
            self.environment.audit.queue.record_removal(job);
        }
        Ok(())
    }

    pub fn send_machine_command(&mut self, startd: Host, command: MachineCommand) -> Result<()> {
        let (negotiator, now) = self.get_negotiator()?;
        negotiator
            .send_machine_command(MachineCommandRequest { name: startd.to_string(), command }, now)
            .map(drop)
            .map_err(|reason| anyhow!(reason))
    }

    /// Applies `edit` to the account of `submitter`, whose name includes the domain.
    pub fn edit_account(&mut self, submitter: &str, edit: AccountEdit) -> Result<()> {
        tracing::trace!("{:.4?} {edit:?} for {submitter}", self.time());
        let (negotiator, now) = self.get_negotiator()?;
        negotiator
            .edit_account(EditAccount { submitter: submitter.into(), edit }, now)
            .map_err(|reason| anyhow!(reason))?;
        match edit {
            AccountEdit::Ceiling(ceiling) => self.environment.audit.caps.set_ceiling(submitter.into(), ceiling),
            AccountEdit::Factor(factor) => _ = self.environment.audit.factors.insert(submitter.into(), factor),
            _ => {}
        }
        Ok(())
    }

    /// Gives the negotiator `config`, and makes the other daemons reload their unchanged configuration.
    pub fn reconfigure(&mut self, config: &str) -> Result<()> {
        tracing::trace!("{:.4?} reconfig: {config:?}", self.time());
        let config = Config::parse(config)?;
        let (negotiator, now) = self.get_negotiator()?;
        negotiator.set_policy(Policy::new(&config)?, now);
        negotiator.broadcast_reconfig(&kuntur_protocol::api::Reconfig(None), now);
        self.negotiator.runtime.config = config;
        self.record_caps()
    }

    pub(super) fn record_caps(&mut self) -> Result<()> {
        let now = self.time();
        let audit = &mut self.environment.audit;
        let cores: i64 = audit.machine_sizes.values().map(|[cores, _]| cores).sum();
        audit.caps.configure(&self.negotiator.runtime.config, cores as f64, now)
    }

    pub(super) fn get_negotiator(&mut self) -> Result<(&mut Negotiator, Now)> {
        let now = self.begin_request(Host::Negotiator)?;
        Ok((self.negotiator.daemon.as_mut().expect("the daemon is running"), now))
    }

    fn get_schedd(&mut self, host: Host) -> Result<(&mut DaemonHost<ScheddRuntime>, Now)> {
        let Host::Schedd(index) = host else { return Err(anyhow!("{host} is not a schedd")) };
        self.begin_request(host).map(|now| (&mut self.schedds[index], now))
    }

    /// Schedules the flush that follows a request to `host`, and returns that host's time. Fails if it is stopped.
    fn begin_request(&mut self, host: Host) -> Result<Now> {
        ensure!(self.environment.boot_times.contains_key(&host), "{host} is stopped");
        self.schedule_batch_end(host);
        Ok(self.environment.now(host))
    }
}

/// Fault injection.
impl Simulation {
    /// Stops `host` as `shutdown` specifies, and starts it again after `downtime`.
    pub fn restart(&mut self, host: Host, shutdown: ShutdownMode, downtime: Duration) -> Result<()> {
        self.begin_request(host)?;
        self.pending_shutdowns.entry(host).or_insert((shutdown, downtime));
        self.environment.audit.had_faults = true;
        Ok(())
    }

    /// Cancels the `CrashAfterCommit` shutdowns that have not happened yet.
    pub fn cancel_restarts(&mut self) {
        self.pending_shutdowns.retain(|_, (shutdown, _)| *shutdown != ShutdownMode::CrashAfterCommit);
    }

    /// Breaks the links between `left` and `right`, and prevents new ones for `duration`.
    pub fn partition(&mut self, left: Host, right: Host, duration: Duration) {
        tracing::trace!("{:.4?} {left} and {right} are partitioned for {duration:?}", self.time());
        self.environment.network.partition((left, right), duration, &mut self.environment.event_queue);
        self.environment.audit.had_faults = true;
    }

    pub fn set_max_message_delay(&mut self, max_delay: Duration) {
        self.environment.network.max_delay = max_delay;
        self.environment.audit.had_faults = true;
    }
}
