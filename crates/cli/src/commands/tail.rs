//! `tail`.

use std::fs::File;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::Args;
use kuntur_classad::Ad;
use kuntur_client::Client;
use kuntur_model::transfer::{ByteRange, Stream, StreamChunk};
use kuntur_model::{JobId, JobStatus, ParseJobIdError};
use kuntur_protocol::api::{self, JobSelection, JobSelector, JobsQuery};

use super::create_client;
use crate::output::Job;

const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct Tail {
    /// A running job, such as 12.0; 12 means 12.0
    #[arg(value_parser = parse_job_id)]
    job: JobId,
    /// Keep printing new output until the job stops running
    #[arg(short, long)]
    follow: bool,
    /// Also show its stderr
    #[arg(long)]
    stderr: bool,
    /// Omit its stdout
    #[arg(long)]
    no_stdout: bool,
    /// The number of bytes to show from the end
    #[arg(long = "maxbytes", value_name = "BYTES", default_value_t = 1024, value_parser = clap::value_parser!(u64).range(..=ByteRange::MAX_BYTES))]
    max_bytes: u64,
}

fn parse_job_id(argument: &str) -> Result<JobId, ParseJobIdError> {
    argument.parse().map(|cluster| JobId { cluster, proc: 0 }).or_else(|_| argument.parse())
}

impl Tail {
    pub async fn run(self) -> Result<()> {
        let client = create_client()?;
        let Some(job) = self.find_running_job(&client).await? else { bail!("job {} is not running", self.job) };
        let requested = [(Stream::Out, !self.no_stdout), (Stream::Err, self.stderr)]
            .into_iter()
            .filter(|(_, requested)| *requested);
        let mut streams: Vec<_> =
            requested.map(|(stream, _)| (stream, ByteRange { offset: None, max_bytes: self.max_bytes })).collect();
        let mut is_running = true;
        loop {
            for (stream, range) in &mut streams {
                let excerpt = match self.read_excerpt(&client, &job, *stream, *range, is_running).await {
                    Err(_) if range.offset.is_some() && self.find_running_job(&client).await?.is_none() => continue,
                    other => other?,
                };
                io::stdout().write_all(&excerpt.bytes).and_then(|()| io::stdout().flush())?;
                *range = ByteRange {
                    offset: Some(excerpt.offset + excerpt.bytes.len() as u64),
                    max_bytes: ByteRange::MAX_BYTES,
                };
            }
            if !(self.follow && is_running) {
                return Ok(());
            }
            tokio::time::sleep(POLL_INTERVAL).await;
            is_running = self.find_running_job(&client).await?.is_some();
        }
    }

    async fn find_running_job(&self, client: &Client) -> Result<Option<Ad>> {
        let selection = JobSelection { selectors: vec![JobSelector::Job(self.job)], constraint: None };
        let jobs = client.collect_ads(&JobsQuery { selection, limit: None }).await?;
        Ok(jobs
            .into_iter()
            .find(|job| matches!(JobStatus::from_ad(job), Some(JobStatus::Running | JobStatus::Suspended))))
    }

    /// Reads from the execute machine if the stream is still there, and otherwise from its destination file.
    async fn read_excerpt(
        &self,
        client: &Client,
        job: &Ad,
        stream: Stream,
        range: ByteRange,
        is_running: bool,
    ) -> Result<StreamChunk> {
        let (attribute, command) = if stream == Stream::Out { ("Out", "output") } else { ("Err", "error") };
        let missing_file_error =
            || format!("job {} discards that stream, because it has no `{command}` file", self.job);
        let path = Job(job).stream_file(attribute).with_context(missing_file_error)?;
        if is_running && let Some(excerpt) = client.call(&api::TailRequest { job: self.job, stream, range }).await? {
            return Ok(excerpt);
        }
        File::open(&path).and_then(|file| range.read(&file)).with_context(|| format!("cannot read {}", path.display()))
    }
}
