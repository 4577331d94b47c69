//! Simulated users, each with a separate token.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use kuntur_client::{HttpTransport, PoolDir};
use kuntur_config::Config;
use kuntur_protocol::api::{
    Call, Endpoint, JobAction, JobActionRequest, JobSelection, JobSelector, NewCluster, SubmitRequest, WatchCluster,
};
use kuntur_protocol::credentials::{Identity, Role};
use kuntur_submit::{Cluster, Options, SubmitFile};

const COMMON_LINES: &str = "executable = /bin/true\narguments = --part $(Process)\nrequest_disk = 1M\n";

pub struct Users {
    pool_dir: PoolDir,
    transport: HttpTransport,
    config: Config,
}

impl Users {
    pub fn new(pool_dir: PoolDir) -> Users {
        Users { pool_dir, transport: HttpTransport::default(), config: Config::default() }
    }

    /// Sends `request` as `user`, and returns the response without reading its body.
    pub async fn post<E: Endpoint>(&self, user: &str, request: &E) -> Result<reqwest::Response> {
        let token = self.pool_dir.load_key()?.issue_self_token(&Identity { name: user.to_owned(), role: Role::User });
        let daemon = self
            .pool_dir
            .get_daemon_address(E::DAEMON, &token)
            .with_context(|| format!("the {} has died", E::DAEMON))?;
        let response = self.transport.build_request(&daemon, E::PATH).json(request).send().await?;
        if !response.status().is_success() {
            bail!(response.text().await?);
        }
        Ok(response)
    }

    pub async fn call<C: Call>(&self, user: &str, request: &C) -> Result<C::Response> {
        Ok(self.post(user, request).await?.json().await?)
    }

    /// Reserves a cluster id, and builds `count` jobs from the extra submit file `lines`.
    pub async fn build_submit_request(&self, user: &str, lines: &str, count: u32) -> Result<SubmitRequest> {
        let cluster = self.call(user, &NewCluster).await?.cluster;
        let file = SubmitFile::from_text(format!("{COMMON_LINES}{lines}\nqueue {count}"), "load.sub");
        let options =
            Options { first_cluster_id: cluster, owner: user.to_owned(), ..Options::from_process(&self.config)? };
        let Cluster { ad: cluster_ad, jobs, .. } = file.build_jobs(&options)?.clusters.remove(0);
        Ok(SubmitRequest::from_cluster(cluster, cluster_ad, jobs))
    }

    /// Returns the cluster id.
    pub async fn submit(&self, user: &str, lines: &str, count: u32) -> Result<u32> {
        let submit = self.build_submit_request(user, lines, count).await?;
        self.call(user, &submit).await?;
        Ok(submit.clusters[0].id)
    }

    pub async fn remove_all(&self, user: &str) -> Result<usize> {
        let selection = JobSelection { selectors: vec![JobSelector::Owner(user.to_owned())], constraint: None };
        Ok(self.call(user, &JobActionRequest { selection, action: JobAction::Remove { reason: None } }).await?.changed)
    }

    /// Returns the latency of the cheapest request that goes through the schedd's event loop.
    pub async fn ping(&self) -> Result<Duration> {
        let started = Instant::now();
        self.call("pinger", &WatchCluster { cluster: 1, last_progress: None }).await?;
        Ok(started.elapsed())
    }
}
