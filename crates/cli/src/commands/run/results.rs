//! Prints the jobs' results: the failures first, and then the successes in order of completion.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use kuntur_classad::Ad;
use kuntur_client::Client;
use kuntur_client::submit::SubmitResult;
use kuntur_model::{GangFailurePolicy, JobStatus, SuccessExitCode, attr, hold_code};
use kuntur_protocol::api::{HistoryQuery, JobsQuery};

use super::progress::PoolKind;
use crate::commands::AlreadyReported;
use crate::output::{Job, buffered_stdout, text};

/// With more jobs than this, only this many failures are listed, and successes are only counted.
pub const MAX_LISTED_JOBS: usize = 20;
/// The maximum size of the excerpt of a job's stdout or stderr.
const MAX_EXCERPT_BYTES: u64 = 2000;
const MAX_STDERR_LINES: usize = 10;

pub async fn print_results(
    client: &Client,
    submitted: &SubmitResult,
    pool_kind: PoolKind,
    hints: &[String],
) -> Result<()> {
    let selection = submitted.select_jobs(None);
    let mut results = Results { has_output_command: submitted.has_output_command, ..Results::default() };
    client.query(&JobsQuery { selection: selection.clone(), limit: None }, |job| results.add(job)).await?;
    client.query(&HistoryQuery { selection, limit: None }, |job| results.add(job)).await?;
    let write_result = results.write(&mut buffered_stdout(), pool_kind, hints);
    AlreadyReported::unless(results.failed == 0, write_result)
}

#[derive(Default)]
struct Results {
    succeeded: usize,
    failed: usize,
    /// The number of jobs that have `RenamedOutputs`.
    renamed_count: usize,
    /// The first `MAX_LISTED_JOBS` jobs of each kind that the queries return, which are the last to have finished.
    successes: Vec<Ad>,
    failures: Vec<Ad>,
    /// True if the submit file sets `output`, even to /dev/null.
    has_output_command: bool,
}

impl Results {
    fn add(&mut self, job: Ad) -> Result<()> {
        self.renamed_count += usize::from(job.contains("RenamedOutputs"));
        let (count, samples) = if has_succeeded(&job) {
            (&mut self.succeeded, &mut self.successes)
        } else {
            (&mut self.failed, &mut self.failures)
        };
        *count += 1;
        if samples.len() < MAX_LISTED_JOBS {
            samples.push(job);
        }
        Ok(())
    }

    fn write(&mut self, out: &mut impl Write, pool_kind: PoolKind, hints: &[String]) -> io::Result<()> {
        let total = self.succeeded + self.failed;
        self.failures.sort_by_key(|job| Job(job).id());
        for job in self.failures.iter().chain(self.successes.iter().rev().filter(|_| total <= MAX_LISTED_JOBS)) {
            writeln!(out, "Job {} {}", Job(job).id(), text::escape_control_characters(&describe_outcome(job)))?;
            if let Some((node, code)) = find_failed_member(job).filter(|_| has_succeeded(job)) {
                let advice = "only node 0 counts without parallel_shutdown_policy = WAIT_FOR_ALL";
                writeln!(out, "  node {node} failed with exit code {code}, but {advice}")?;
            }
            if let Some(paths) = job.string("RenamedOutputs") {
                writeln!(
                    out,
                    "  outputs renamed to avoid a name collision: {}",
                    text::escape_control_characters(&paths)
                )?;
            }
            if let Some(error) = job.string(&*attr::USER_LOG_ERROR) {
                writeln!(out, "  {}", text::escape_control_characters(&error))?;
            }
            if has_run(job) {
                write_all_streams(out, job, total <= MAX_LISTED_JOBS)?;
            }
        }
        match self.failed {
            0 => writeln!(out, "{} succeeded.", text::format_job_count(total))?,
            failed => writeln!(out, "{failed} of {} did not succeed.", text::format_job_count(total))?,
        }
        if self.renamed_count > 0 && total > MAX_LISTED_JOBS {
            let jobs = text::format_job_count(self.renamed_count);
            writeln!(out, "Outputs of {jobs} had the same name as another job's, and were saved as NAME.job-ID.")?;
        }
        for hint in hints {
            writeln!(out, "{}", text::escape_control_characters(hint))?;
        }
        let discards_stdout = |job| has_run(job) && is_discarded(job, "Out");
        if !self.has_output_command && self.failures.iter().chain(&self.successes).any(discards_stdout) {
            writeln!(
                out,
                "A job's output was discarded. To keep it, add the line: output = $(Cluster).$(Process).out"
            )?;
        }
        if self.failures.iter().any(|job| describe_failure(job).is_some() && is_discarded(job, "Err")) {
            writeln!(out, "To see a job's stderr, add the line: error = $(Cluster).$(Process).err")?;
        }
        if pool_kind == PoolKind::Existing
            && self.failures.iter().any(|job| JobStatus::from_ad(job) == Some(JobStatus::Held))
        {
            writeln!(out, "Held jobs stay in the queue until `kuntur release` or `kuntur rm`.")?;
        }
        out.flush()
    }
}

fn has_succeeded(job: &Ad) -> bool {
    JobStatus::from_ad(job) == Some(JobStatus::Completed) && describe_failure(job).is_none()
}

fn is_discarded(job: &Ad, stream: &str) -> bool {
    job.string(stream).as_deref() == Some(attr::NULL_DEVICE)
}

/// Describes the failure of the job's last run. Returns `None` if the run did not fail.
fn describe_failure(job: &Ad) -> Option<String> {
    if job.holds("ExitBySignal") {
        return Some(format!("was killed by signal {}", job.int("ExitSignal").unwrap_or_default()));
    }
    match job.int("ExitCode")? {
        code if !SuccessExitCode::from_ad(job).matches(code) => Some(format!("failed with exit code {code}")),
        _ if GangFailurePolicy::from_ad(job).is_ok_and(|policy| policy.waits_for_all) => {
            find_failed_member(job).map(|(node, code)| format!("failed with exit code {code} in node {node}"))
        }
        _ => None,
    }
}

/// Returns the node number and exit code of the first gang member that failed, other than node 0.
fn find_failed_member(job: &Ad) -> Option<(i64, i64)> {
    job.int(&*attr::FAILED_NODE).zip(job.int(&*attr::FAILED_NODE_CODE))
}

/// Returns false if `job` never started. Its output files may then belong to an earlier job.
pub fn has_run(job: &Ad) -> bool {
    use hold_code::*;
    let startup_hold_codes = [CANNOT_START, CANNOT_OPEN_OUTPUT, CANNOT_OPEN_INPUT, INPUT_TRANSFER, BAD_IWD];
    job.int("NumJobStarts") > Some(0)
        && job.int("HoldReasonCode").is_none_or(|code| !startup_hold_codes.contains(&code))
}

fn describe_outcome(job: &Ad) -> String {
    let location = Job(job).slot().map_or_default(|slot| format!(" on {slot}"));
    let attempts = job
        .int("NumJobCompletions")
        .filter(|attempts| *attempts > 1)
        .map(|attempts| format!(", on attempt {attempts}"));
    let describe_run =
        |description: &str| format!("{description}{location}{}", attempts.as_deref().unwrap_or_default());
    let last_run = describe_failure(job).map_or_default(|description| format!("{}, and ", describe_run(&description)));
    match JobStatus::from_ad(job) {
        Some(JobStatus::Held) => format!("{last_run}is held: {}", Job(job).hold_reason()),
        Some(JobStatus::Removed) => {
            format!("{last_run}was removed: {}", job.string("RemoveReason").unwrap_or_default())
        }
        Some(JobStatus::Completed) => describe_run(describe_failure(job).as_deref().unwrap_or("succeeded")),
        _ => {
            let reason = job.string(&*attr::WAITING_REASON).map(|reason| format!(": {reason}"));
            format!("has not ended{}", reason.unwrap_or_default())
        }
    }
}

/// Writes the output of `job`, or of each gang member. A file that members share is written once.
pub fn write_all_streams(out: &mut impl Write, job: &Ad, with_output: bool) -> io::Result<()> {
    let mut members = Job(job).build_member_ads(MAX_LISTED_JOBS);
    members.dedup_by_key(|member| ["Out", "Err"].map(|name| Job(member).stream_file(name)));
    if members.is_empty() {
        return write_streams(out, job, with_output);
    }
    for member in &members {
        write_streams(out, member, with_output)?;
    }
    Ok(())
}

fn write_streams(out: &mut impl Write, job: &Ad, with_output: bool) -> io::Result<()> {
    let stderr_file = find_stream_file(job, "Err").filter(|_| !has_succeeded(job));
    if let Some((path, size)) = &stderr_file {
        writeln!(out, "  the end of its stderr, {}:", text::escape_control_characters(&path.to_string_lossy()))?;
        write_excerpt(out, path, *size, MAX_STDERR_LINES)?;
    }
    let Some((path, size)) =
        find_stream_file(job, "Out").filter(|output| with_output && stderr_file.as_ref() != Some(output))
    else {
        return Ok(());
    };
    if size > MAX_EXCERPT_BYTES || stderr_file.is_some() {
        return writeln!(
            out,
            "  its output is in {} ({size} bytes)",
            text::escape_control_characters(&path.to_string_lossy())
        );
    }
    write_excerpt(out, &path, size, usize::MAX)
}

/// Returns the path and size of the stream `name`, if it is a non-empty regular file.
fn find_stream_file(job: &Ad, name: &str) -> Option<(PathBuf, u64)> {
    let path = Job(job).stream_file(name)?;
    let size = fs::metadata(&path).ok().filter(|metadata| metadata.is_file() && metadata.len() > 0)?.len();
    Some((path, size))
}

/// Writes the last `max_lines` lines of `path`, indented.
fn write_excerpt(out: &mut impl Write, path: &Path, size: u64, max_lines: usize) -> io::Result<()> {
    let text = read_tail(path, size).unwrap_or_else(|error| format!("(cannot read it: {error})"));
    let skipped = text.lines().count().saturating_sub(max_lines);
    for line in text.lines().skip(skipped) {
        writeln!(out, "    {}", text::escape_control_characters(&line.replace('\t', "    ")))?;
    }
    Ok(())
}

fn read_tail(path: &Path, size: u64) -> io::Result<String> {
    let mut file = File::open(path)?;
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(size.saturating_sub(MAX_EXCERPT_BYTES)))?;
    file.take(MAX_EXCERPT_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy_owned(bytes))
}
