//! Reads the Standard Workload Format: one line of 18 numbers per job, with -1 for an unknown value.

use std::io::BufRead;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kuntur_classad::Ad;
use kuntur_model::{PARALLEL_UNIVERSE, attr};

use super::SimulatedPool;
use super::pool::get_cpu_requirements;
use super::workload::{Job, MAX_SECONDS};

const FIELD_COUNT: usize = 18;
/// The 1-based numbers of the fields that are read.
const SUBMIT_TIME: usize = 2;
const RUN_TIME: usize = 4;
const PROCESSORS: usize = 5;
const REQUESTED_PROCESSORS: usize = 8;
const REQUESTED_TIME: usize = 9;
const STATUS: usize = 11;
const USER: usize = 12;
const GROUP: usize = 13;
/// A record with one of these statuses is a partial run of a job that also has a summary record.
const PARTIAL_STATUSES: [i64; 3] = [2, 3, 4];
const VANILLA_UNIVERSE: i64 = 5;

struct Record(Vec<f64>);

/// Returns one entry per record, which is `None` if the record does not describe a replayable job.
pub fn read(input: impl BufRead, pool: &SimulatedPool) -> Result<Vec<Option<Job>>> {
    let mut jobs = Vec::new();
    let mut epoch = 0;
    for (index, line) in input.split(b'\n').enumerate() {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        ensure!(!line.trim_end().contains('\r'), "line {}: expected lines that end in LF or CRLF", index + 1);
        let (data, comment) = line.split_once(';').unwrap_or((&line, ""));
        epoch = parse_start_time(comment).unwrap_or(epoch);
        if !data.trim().is_empty() {
            let record = Record::parse(data).with_context(|| format!("line {}", index + 1))?;
            jobs.push(record.to_job(jobs.len(), epoch, pool));
        }
    }
    Ok(jobs)
}

fn parse_start_time(comment: &str) -> Option<i64> {
    let (_, time) = comment.split_once(':').filter(|(name, _)| name.trim().eq_ignore_ascii_case("UnixStartTime"))?;
    time.trim().parse().ok().filter(|time| (0..=MAX_SECONDS).contains(time))
}

impl Record {
    fn parse(line: &str) -> Result<Record> {
        let number = |(index, token): (usize, &str)| {
            let number = token.parse().ok().filter(|number: &f64| number.is_finite());
            number.with_context(|| format!("field {} is {token:?}, which is not a number", index + 1))
        };
        let fields: Vec<f64> = line.split_whitespace().enumerate().map(number).collect::<Result<_>>()?;
        ensure!(fields.len() == FIELD_COUNT, "a job has {FIELD_COUNT} fields, but this has {}", fields.len());
        for field in [SUBMIT_TIME, RUN_TIME, PROCESSORS, REQUESTED_PROCESSORS, REQUESTED_TIME] {
            ensure!(fields[field - 1] <= MAX_SECONDS as f64, "field {field} is above {MAX_SECONDS}");
        }
        Ok(Record(fields))
    }

    fn get_field(&self, field: usize) -> Option<i64> {
        Some(self.0[field - 1]).filter(|number| *number >= 0.0).map(|number| number.round() as i64)
    }

    fn get_positive_field(&self, field: usize) -> Option<i64> {
        self.get_field(field).filter(|number| *number > 0)
    }

    fn to_job(&self, index: usize, epoch: i64, pool: &SimulatedPool) -> Option<Job> {
        let is_complete = self.get_field(STATUS).is_none_or(|status| !PARTIAL_STATUSES.contains(&status));
        let submit_time = epoch + self.get_field(SUBMIT_TIME)?;
        let duration = self.get_field(RUN_TIME).filter(|_| is_complete)?;
        let cores =
            self.get_positive_field(PROCESSORS).or(self.get_positive_field(REQUESTED_PROCESSORS))?.unsigned_abs();
        let members = cores.div_ceil(pool.max_cores);
        let owner = self.get_field(USER).map_or("unknown".into(), |user| format!("user{user}"));
        let mut ad = Ad::new()
            .with(&*attr::CLUSTER_ID, index as i64 + 1)
            .with(&*attr::PROC_ID, 0)
            .with(&*attr::Q_DATE, submit_time)
            .with(&*attr::OWNER, owner.as_str())
            .with("User", format!("{owner}@trace"))
            .with(&*attr::JOB_UNIVERSE, if members > 1 { PARALLEL_UNIVERSE } else { VANILLA_UNIVERSE })
            .with(&*attr::REQUIREMENTS, get_cpu_requirements())
            .with(&*attr::REQUEST_CPUS, cores.div_ceil(members) as i64)
            .with("RequestMemory", 1)
            .with("RequestDisk", 1);
        if members > 1 {
            ad.extend([(&*attr::MIN_HOSTS, members as i64), (&*attr::MAX_HOSTS, members as i64)]);
        }
        ad.extend(self.get_positive_field(REQUESTED_TIME).map(|limit| (&*attr::ALLOWED_EXECUTE_DURATION, limit)));
        let group = self.get_field(GROUP).map(|group| format!("group{group}")).filter(|group| pool.has_group(group));
        ad.extend(group.map(|group| (&*attr::ACCOUNTING_GROUP, format!("{group}.{owner}"))));
        Some(Job { submit_time, duration, ad: Arc::new(ad) })
    }
}
