//! A startd on a simulated clock, with a collector's copy of its ads.

use std::collections::BTreeMap;
use std::time::Duration;

use kuntur_classad::{Ad, Context, Name};
use kuntur_config::Config;
use kuntur_model::{ClaimId, GangPosition, JobId, Now, PreemptionReason, RunId, StateMachine};
use kuntur_protocol::messages::LinkEvent::{Closed, Opened, Received};
use kuntur_protocol::messages::*;
use kuntur_startd::{Effect, Event, GpuMeasurement, JobMeasurement, Machine, Measurements, Startd};

const MACHINE_CONFIG: &str = "STARTD_NAME = m\nUID_DOMAIN = pool\nNUM_CPUS = 4\nMEMORY = 4096\n";

pub fn parse_config(lines: &str) -> Result<Config, String> {
    Config::parse(&format!("{MACHINE_CONFIG}{}", lines.replace("; ", "\n"))).map_err(|error| error.to_string())
}

pub struct Fixture {
    pub startd: Startd,
    pub now: Now,
    pub usage_reports: Vec<ResourceUsage>,
    collector_ads: BTreeMap<String, Ad>,
    claims: BTreeMap<ClaimId, Claim>,
}

/// Steps, each with its expected effects. The step `show A B` returns the attributes `A` and `B` of every slot.
pub type Script<'a> = &'a [(&'a str, &'a str)];

impl Fixture {
    /// The macro `FOUND` in `lines` lists the machine's GPUs.
    pub fn new(lines: &str) -> Result<Fixture, String> {
        let config = parse_config(lines)?;
        let gpus = config.get_text("FOUND").map(|found| found.split(' ').map(parse_gpu).collect());
        let machine =
            Machine { disk_kib: 8192, distribution: "debian".into(), version: "13".into(), gpus, ..Machine::default() };
        let startd = Startd::new(&config, machine, Now::default()).map_err(|error| error.to_string())?;
        let mut fixture = Fixture {
            startd,
            now: Now::default(),
            usage_reports: Vec::new(),
            collector_ads: BTreeMap::new(),
            claims: BTreeMap::new(),
        };
        fixture.run_step("negotiator opens");
        fixture.run_step("address here");
        Ok(fixture)
    }

    /// Starts each of `jobs` on slot 1, with claim ids counting from 1.
    pub fn with_running_jobs(config: &str, jobs: &[&str]) -> Fixture {
        let mut fixture = Fixture::new(config).unwrap();
        for (job, id) in jobs.iter().zip(1..) {
            fixture.run_step(&format!("match {id} slot1: {job}"));
            if id == 1 {
                fixture.run_step("schedd opens");
            }
            fixture.run_step(&format!("run {id} 0: Lease = 1000000; {job}"));
            assert!(fixture.run_step(&format!("started {id}")).starts_with("started"));
        }
        fixture
    }

    #[track_caller]
    pub fn run_script(mut self, script: Script) -> Fixture {
        for (index, (step, expected)) in script.iter().enumerate() {
            assert_eq!(self.run_step(step), *expected, "after step {index}, {step:?}");
        }
        self.assert_collector_converges();
        self
    }

    /// Formats `attributes` of each slot, as last sent to the collector.
    pub fn format_collector_ads(&self, attributes: &str) -> String {
        format_rows(self.collector_ads.values(), attributes, self.now)
    }

    /// Runs `step`, and returns a description of its effects.
    pub fn run_step(&mut self, step: &str) -> String {
        if let Some(attributes) = step.strip_prefix("show ") {
            return format_rows(self.startd.slots(), attributes, self.now);
        }
        let effects = match step.strip_prefix("until ") {
            Some(time) => self.advance_clock(Duration::from_secs_f64(time.parse().unwrap())),
            None => {
                self.startd.handle(parse_step(step), self.now);
                self.startd.flush(self.now)
            }
        };
        let effects = effects.into_iter().flat_map(|effect| self.format_effect(effect));
        effects.collect::<Vec<_>>().join(", ")
    }

    fn advance_clock(&mut self, end: Duration) -> Vec<Effect> {
        let mut effects = Vec::new();
        while let Some(time) = self.startd.next_deadline().filter(|time| *time <= end) {
            assert!(time > self.now.monotonic, "next_deadline did not advance after a flush");
            self.now = Now { wall: time, monotonic: time };
            effects.extend(self.startd.flush(self.now));
        }
        self.now = Now { wall: end, monotonic: end };
        effects
    }

    pub fn assert_collector_converges(&mut self) {
        self.run_step(&format!("until {}", self.now.monotonic.as_secs() + 2));
        assert!(self.startd.slots().eq(self.collector_ads.values()), "{:#?}", self.collector_ads);
        assert!(self.startd.claims().map(|(claim, _)| claim).eq(self.claims.values()), "{:#?}", self.claims);
    }

    fn format_effect(&mut self, effect: Effect) -> Vec<String> {
        use StartdToNegotiator as N;
        use StartdToSchedd as S;
        vec![match effect {
            Effect::ToNegotiator(N::Update(update)) => return self.apply_update(update),
            Effect::ToNegotiator(N::Hello { slots, claims }) => {
                self.claims = claims.iter().map(|claim| (claim.id, claim.clone())).collect();
                self.collector_ads = slots.into_iter().map(|ad| (ad.string("Name").unwrap(), ad)).collect();
                format!("hello with {} claims", claims.len())
            }
            Effect::ToNegotiator(N::CommandResult(_, response)) => {
                format!("command {}", if response.is_ok() { "ok" } else { "failed" })
            }
            Effect::ToNegotiator(N::Goodbye) => "goodbye".into(),
            Effect::ToSchedd(_, S::Hello { claims }) => format!("hello {}", claims.len()),
            Effect::ToSchedd(_, S::Fetch { claim, .. }) => format!("fetch {claim}"),
            Effect::ToSchedd(_, S::ClaimAbandoned { claim }) => format!("abandon {claim}"),
            Effect::ToSchedd(_, S::Started { claim, .. }) => format!("started {claim}"),
            Effect::ToSchedd(_, S::Suspended { claim, reason, .. }) => {
                format!("suspended {claim} {}", reason.is_some())
            }
            Effect::ToSchedd(_, S::Ended { claim, outcome, accepts_next_job, .. }) => {
                let detail = match &outcome {
                    RunOutcome::Evicted { preemption_reason: Some(reason), .. } => {
                        format!(" for {}", format_variant(reason))
                    }
                    RunOutcome::Held { code, subcode, reason } => format!(" {code}/{subcode} ({reason})"),
                    _ => String::new(),
                };
                format!(
                    "ended {claim} {}{detail} {}",
                    format_variant(outcome),
                    if accepts_next_job { "more" } else { "last" }
                )
            }
            Effect::ToSchedd(_, S::Usage { usage, .. }) => {
                self.usage_reports.push(usage);
                return Vec::new();
            }
            Effect::MeasureGpus => "measure gpus".into(),
            Effect::ToSchedd(_, S::Heartbeat(time)) => format!("heartbeat {}", time.as_secs()),
            Effect::ToSchedd(_, S::Continued { run, next_run, .. }) => {
                format!("continued {}-{}", run.job.proc, next_run.job.proc)
            }
            Effect::ToSchedd(_, S::Returned { claim, .. }) => format!("returned {claim}"),
            Effect::ToSchedd(_, S::Outputs { run, .. }) => format!("outputs {}", run.job.proc),
            Effect::Connect { address, .. } => format!("connect {address}"),
            Effect::Disconnect { .. } => "disconnect".into(),
            Effect::ToSchedd(_, StartdToSchedd::Exited { claim, .. }) => format!("exited {claim}"),
            Effect::ToSchedd(_, StartdToSchedd::TailResult { .. }) => {
                unreachable!("only the runtime handles tail requests")
            }
            Effect::Launch { claim, slot, .. } => match slot.string("AssignedGPUs").filter(|ids| !ids.is_empty()) {
                Some(ids) => format!("launch {claim} on {ids}"),
                None => format!("launch {claim}"),
            },
            Effect::Finish { claim, signal, timeout } => format!("finish {claim} {signal} {timeout:?}"),
            Effect::Signal { claim, signal } => format!("signal {claim} {signal}"),
            Effect::Reload(_) => "reload".into(),
        }]
    }

    fn apply_update(&mut self, update: MachineUpdate) -> Vec<String> {
        for change in update.slots {
            match change {
                SlotChange::Put(ad) => assert!(self.collector_ads.insert(ad.string("Name").unwrap(), ad).is_none()),
                SlotChange::Remove(name) => assert!(self.collector_ads.remove(&name).is_some()),
                SlotChange::Copy { source, set, unset } => {
                    assert!(!set.contains("Requirements"), "{set}");
                    let mut ad = self.collector_ads[&source].clone();
                    apply_patch(&mut ad, &set, &unset);
                    assert!(self.collector_ads.insert(ad.string("Name").unwrap(), ad).is_none());
                }
                SlotChange::Patch { name, set, unset } => {
                    apply_patch(self.collector_ads.get_mut(&name).unwrap(), &set, &unset)
                }
            }
        }
        let format_claim_change = |claim: Claim| {
            let id = claim.id;
            let stage = claim.info.stage;
            match self.claims.insert(id, claim.clone()) {
                None if stage == kuntur_model::ClaimStage::Running => {
                    Some(format!("claim {id} {} x{}", claim.slot, claim.info.weight))
                }
                Some(old) if old.info.stage == stage => {
                    (old.info.rank != claim.info.rank).then(|| format!("{id} ranks {}", claim.info.rank))
                }
                _ => Some(format!("{id} is {}", format_variant(stage))),
            }
        };
        let claims: Vec<_> = update.claims.into_iter().filter_map(format_claim_change).collect();
        for (id, _) in &update.ended {
            assert!(self.claims.remove(id).is_some());
        }
        let refused = update.refused.iter().map(|(id, reason)| format!("refuse {id}: {reason}"));
        let ended = update.ended.iter().map(|(id, end)| format!("end {id} {}", format_variant(end)));
        claims.into_iter().chain(refused).chain(ended).collect()
    }
}

fn apply_patch(ad: &mut Ad, set: &Ad, unset: &[Name]) {
    ad.update(set);
    for name in unset {
        assert!(ad.remove(name).is_some());
    }
}

/// Parses a UUID and a memory size in GiB, such as `aa:80`.
fn parse_gpu(text: &str) -> Ad {
    let (uuid, memory) = text.split_once(':').unwrap();
    let memory = memory.parse::<i64>().unwrap() << 10;
    Ad::new().with("Id", format!("GPU-{uuid}")).with("DeviceUuid", uuid).with("GlobalMemoryMb", memory)
}

fn format_rows<'a>(slots: impl Iterator<Item = &'a Ad>, attributes: &str, now: Now) -> String {
    let value = |ad, name| Context::new(ad).at(now.unix()).attribute(name).to_string();
    let row = |ad| attributes.split(' ').map(|name| value(ad, name)).collect::<Vec<_>>().join(" ");
    slots.map(row).collect::<Vec<_>>().join(" | ").replace('"', "")
}

fn format_variant(value: impl std::fmt::Debug) -> String {
    format!("{value:?}").split([' ', '(']).next().unwrap().to_lowercase()
}

/// Parses a step: a command, optionally followed by a colon and job attributes or configuration. Leases last 100 s and
/// tickets 20 s, unless the job sets `Lease` or `Ticket`. `match` may be followed by `waits` and its victims: `r1`
/// preempts claim 1 by machine rank, and `p1` by user priority.
pub fn parse_step(step: &str) -> Event {
    use NegotiatorToStartd as N;
    use ScheddToStartd as S;
    let (words, text) = step.split_once(": ").unwrap_or((step, ""));
    let job = || format!("[RequestCpus = 1; RequestMemory = 1; RequestDisk = 1; {text}]").parse::<Ad>().unwrap();
    let seconds = |name, default| job().int(name).map_or(default, |seconds| seconds as u64);
    let negotiator = |message| Event::Negotiator(Received(message));
    let command = |command| negotiator(N::Command(CommandId(1), command));
    let parse_mode = |text: &str| {
        [VacateMode::Graceful, VacateMode::Quick, VacateMode::Fast]
            .into_iter()
            .find(|mode| format_variant(mode) == text)
            .unwrap()
    };
    let parse_claim_id = |text: &str| ClaimId(text.parse().unwrap());
    let parse_run_id = |text: &str| RunId { job: JobId { cluster: 1, proc: text.parse().unwrap() }, attempt: 1 };
    let schedd = |message| Event::Schedd("s".into(), Received(message));
    match words.split(' ').collect::<Vec<_>>()[..] {
        ["negotiator", "opens"] => Event::Negotiator(Opened),
        ["negotiator", "closes"] => Event::Negotiator(Closed),
        ["address", address] => {
            Event::Negotiator(Received(N::ScheddAddress { name: "s".into(), address: address.into() }))
        }
        ["match", claim, slot, ref rest @ ..] => Event::Negotiator(Received(N::Match(Box::new(Match {
            gang_position: job().holds("Member").then(|| GangPosition {
                first_claim: parse_claim_id(claim),
                index: 0,
                member_count: 2,
            }),
            claim: parse_claim_id(claim),
            schedd: "s".into(),
            submitter: format!("{}@pool", job().string("Owner").unwrap_or("ana".into())),
            slot: format!("{slot}@m"),
            job_id: parse_run_id("0").job,
            job: job(),
            waits: !rest.is_empty(),
            victims: (rest.iter().skip(1).map(|victim| victim.split_at(1)))
                .map(|(reason, claim)| {
                    (
                        parse_claim_id(claim),
                        if reason == "r" { PreemptionReason::MachineRank } else { PreemptionReason::UserPriority },
                    )
                })
                .collect(),
            ticket: String::new(),
            valid_for: Duration::from_secs(seconds("Ticket", 20)),
        })))),
        ["renew", claim] => negotiator(N::Renew {
            claim: parse_claim_id(claim),
            job: parse_run_id("7").job,
            ticket: String::new(),
            valid_for: Duration::from_secs(20),
        }),
        ["withdraw", claim, ref rest @ ..] => {
            negotiator(N::Withdraw { claim: parse_claim_id(claim), only_if_no_victim_signalled: !rest.is_empty() })
        }
        ["drain", mode, ref rest @ ..] => command(MachineCommand::Drain {
            mode: parse_mode(mode),
            resume: !rest.is_empty(),
            reason: Some("repairs".into()),
        }),
        [action @ ("off" | "restart"), mode] => command(MachineCommand::Stop {
            mode: (mode != "peaceful").then(|| parse_mode(mode)),
            restart: action == "restart",
            reason: None,
        }),
        ["cancel", "drain"] => command(MachineCommand::CancelDrain),
        ["vacate", mode, ref slot @ ..] => command(MachineCommand::Vacate {
            slot: slot.first().map(|slot| format!("{slot}@m")),
            mode: parse_mode(mode),
        }),
        ["move", slot, proc, started] => command(MachineCommand::Move {
            slot: format!("{slot}@m"),
            job: parse_run_id(proc).job,
            started: started.parse().unwrap(),
            reason: "rebalancing".into(),
        }),
        ["cron", cron_job] => {
            Event::CronOutput { cron_job: cron_job.into(), attributes: format!("[{text}]").parse().unwrap() }
        }
        ["reloaded"] => Event::Reloaded(CommandId(1), parse_config(text)),
        ["schedd", "opens"] => Event::Schedd("s".into(), Opened),
        ["schedd", "closes"] => Event::Schedd("s".into(), Closed),
        ["run", claim, proc] => schedd(S::Run {
            claim: parse_claim_id(claim),
            run: parse_run_id(proc),
            job: job(),
            lease: Duration::from_secs(seconds("Lease", 100)),
        }),
        ["prefetch", claim, proc, "during", current_proc] => schedd(S::Prefetch {
            claim: parse_claim_id(claim),
            job: PrefetchedJob {
                current_run: parse_run_id(current_proc),
                run: parse_run_id(proc),
                base: Some(job()),
                layer: Ad::new(),
            },
        }),
        ["recall", claim] => schedd(S::Recall { claim: parse_claim_id(claim) }),
        ["packed", claim] => Event::OutputsPacked {
            claim: parse_claim_id(claim),
            archive: InlineArchive::pack(|writer| writer.write_all(b"outputs")).unwrap().0,
        },
        ["release", claim] => schedd(S::ReleaseClaim { claim: parse_claim_id(claim), reason: "no more jobs".into() }),
        ["other", "schedd", "releases", claim] => Event::Schedd(
            "other".into(),
            Received(S::ReleaseClaim { claim: parse_claim_id(claim), reason: String::new() }),
        ),
        ["stop", claim, proc, ref rest @ ..] => {
            schedd(S::Stop { claim: parse_claim_id(claim), run: parse_run_id(proc), fast: !rest.is_empty() })
        }
        [action @ ("suspend" | "continue"), claim, proc] => schedd(S::SetSuspended {
            claim: parse_claim_id(claim),
            run: parse_run_id(proc),
            is_suspended: action == "suspend",
        }),
        ["finish", claim, proc] => schedd(S::Finish { claim: parse_claim_id(claim), run: parse_run_id(proc) }),
        ["ack", time] => schedd(S::Heartbeat(Duration::from_secs(time.parse().unwrap()))),
        ["started", claim] => Event::Started { claim: parse_claim_id(claim) },
        ["sends", "outputs", claim] => Event::Exited { claim: parse_claim_id(claim) },
        ["exit", claim] => Event::Ended {
            claim: parse_claim_id(claim),
            outcome: RunOutcome::Exited(0),
            usage: ResourceUsage::default(),
        },
        ["measured"] => {
            let number = |name| job().number(name).unwrap_or(0.0);
            let load = number("JobLoad");
            let resident_kib = number("KiB") as u64;
            Event::Measured(Measurements {
                load: number("Load"),
                jobs_load: load,
                last_keyboard_activity: number("Typed") as i64,
                last_console_activity: 0,
                utc_offset: -3600,
                jobs: vec![JobMeasurement {
                    claim: ClaimId(1),
                    run: parse_run_id("0"),
                    load,
                    resident_kib,
                    file_kib: number("FileKiB") as u64,
                    image_kib: resident_kib,
                    user_cpu: Duration::from_secs_f64(number("UserCpu")),
                    system_cpu: Duration::ZERO,
                }],
            })
        }
        ["disk", used_kib] => Event::DiskMeasured { claim: ClaimId(1), used_kib: used_kib.parse().unwrap() },
        ["gpu", uuid, utilization, memory_mib] => Event::GpusMeasured(vec![GpuMeasurement {
            uuid: uuid.into(),
            utilization: utilization.parse().unwrap(),
            memory_mib: memory_mib.parse().unwrap(),
        }]),
        ["shut", "down"] => Event::Stop,
        ["kill", "all"] => Event::KillAll,
        ["fault"] => Event::Health(Some(text.into())),
        ["recovered"] => Event::Health(None),
        _ => panic!("unknown step {step:?}"),
    }
}
