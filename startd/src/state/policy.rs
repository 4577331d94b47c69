//! The machine owner's policy for each slot. A reconfig replaces it atomically.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use kuntur_classad::{Ad, Context, Expr, Mentions, Name, Value};
use kuntur_config::{Config, Error, Setting};
use kuntur_model::attr::{COPIED_FROM_JOB, MEASURED, PREEMPT_INPUTS};
use kuntur_model::{DEFAULT_QUANTA, Resources, attr};
use kuntur_protocol::messages::VacateMode;

use super::layout::{BUILT_IN_RESOURCE_COUNT, SlotDefinition, SlotLayout};
use super::rounding::read_quanta;
use super::rules::PolicyExpressions;
use super::slot::RUN_DETAIL_ATTRIBUTES;
use crate::cron_job::CronJob;
use crate::launch_policy::LaunchPolicy;
use crate::limits::LimitEnforcement;
use crate::{Confinement, Machine};

/// The attributes that the startd maintains, which the configuration and cron jobs cannot override.
const RESERVED_ATTRIBUTES: &str = "Name MyType SlotID SlotType SlotTypeID PartitionableSlot DynamicSlot ParentSlot DSlotId \
    NumDynamicSlots Cpus Memory Disk MachineResources TotalSlotCpus TotalSlotMemory TotalSlotDisk Requirements \
    WithinResourceLimits State Activity EnteredCurrentState EnteredCurrentActivity CurrentRank \
    RemoteUser RemoteOwner RemoteScheddName JobId JobStart JobSuspendedSince \
    JobPastSuspendTime JobRetirementTime UtcOffset Draining DrainReason SuspendVictims PreemptingUser PreemptingOwner \
    PreemptingAccountingGroup PreemptingRank PreemptInputs AvailableGPUs MachineGPUs BeingProbed HasMachineFault \
    GlobalJobId ResourceQuanta";

/// These are expressions over `time()` and a timestamp, so that they need no periodic updates.
const TIME_DEPENDENT_ATTRIBUTES: [(&str, &str); 7] = [
    ("KeyboardIdle", "time() - MY.LastKeyboardActivity"),
    ("ConsoleIdle", "time() - MY.LastConsoleActivity"),
    ("ClockMin", "(time() + MY.UtcOffset) % 86400 / 60"),
    ("ClockDay", "((time() + MY.UtcOffset) / 86400 + 4) % 7"),
    ("TotalJobRunTime", "(MY.JobSuspendedSince ?: time()) - MY.JobStart - (MY.JobPastSuspendTime ?: 0)"),
    ("TotalJobSuspendTime", "time() - MY.JobStart - MY.TotalJobRunTime"),
    (
        "RetirementTimeRemaining",
        "MY.TotalJobRunTime < (MY.JobRetirementTime ?: 0) ? MY.JobRetirementTime - MY.TotalJobRunTime : 0",
    ),
];

pub fn is_reserved(name: &str) -> bool {
    let is_valid_name =
        name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') && !name.starts_with(char::is_numeric);
    let listed = [RESERVED_ATTRIBUTES, COPIED_FROM_JOB].into_iter().flat_map(str::split_whitespace);
    let mut reserved = listed.chain(MEASURED).chain(TIME_DEPENDENT_ATTRIBUTES.map(|(name, _)| name));
    !is_valid_name || reserved.any(|reserved| reserved.eq_ignore_ascii_case(name))
}

pub struct Policy {
    /// One for each slot of the layout.
    pub slots: Vec<SlotPolicy>,
    /// Likely configuration mistakes that are not errors.
    pub warnings: Vec<Error>,
    pub cron_jobs: Vec<CronJob>,
    pub reads_measurements: bool,
    pub enforcement: LimitEnforcement,
    pub launch: LaunchPolicy,
    /// Each `DAEMON_SHUTDOWN*` knob, its condition, and how it evicts jobs. The fastest mode comes first.
    pub shutdown_conditions: Vec<(&'static str, Expr, VacateMode)>,
    /// The configuration that the policy was read from.
    pub config: Config,
    /// How long the startd runs without a claim before it shuts down. `None` means forever.
    pub idle_timeout: Option<Duration>,
    /// How long jobs have to vacate and to send their files when the startd stops.
    pub shutdown_timeout: Duration,
    /// The attributes, besides the reserved ones, that a cron job cannot set.
    protected_attributes: Vec<Name>,
}

#[derive(Clone)]
pub struct SlotPolicy {
    /// The part of the slot's ad that only a reconfig changes.
    pub ad: Arc<Ad>,
    /// How long a claim accepts new jobs. `None` means forever.
    pub worklife: Option<Duration>,
    pub killing_timeout: Duration,
    pub rules: Arc<PolicyExpressions>,
    pub suspends_victims: bool,
    /// The machine's resources, with this slot's rounding of requests.
    pub resources: Arc<Resources>,
    /// The job attributes that are copied to the slot ad.
    pub job_attributes: Arc<[Name]>,
}

impl Policy {
    pub fn from_config(config: &Config, machine: &Machine, layout: &SlotLayout) -> Result<Policy, Error> {
        let common = build_machine_ad(config, machine, layout)?;
        let mut reader = PolicyReader { config, machine, layout, listed: BTreeSet::new(), published: BTreeSet::new() };
        // HTCondor needs some of the attributes of a run to be listed, and Kuntur always publishes them.
        let mut job_attributes = config.get_list("STARTD_JOB_ATTRS");
        let published = RUN_DETAIL_ATTRIBUTES.into_iter().chain(COPIED_FROM_JOB.split_whitespace());
        job_attributes
            .retain(|name| !published.clone().any(|published_name| name.eq_ignore_ascii_case(published_name)));
        reader.check_attribute_names("STARTD_JOB_ATTRS", &job_attributes)?;
        let job_attributes: Arc<[Name]> = job_attributes
            .iter()
            .map(String::as_str)
            .chain(COPIED_FROM_JOB.split_whitespace())
            .map(Name::from)
            .collect();
        let mut types = BTreeMap::new();
        let mut slots = Vec::new();
        for (definition, id) in layout.slots.iter().zip(1..) {
            let (policy, attributes) = match types.entry(definition.type_id) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    entry.insert(reader.read_slot_type(definition, common.clone(), job_attributes.clone())?)
                }
            };
            let mut policy = policy.clone();
            let overrides = reader.read_values(attributes, |name| format!("SLOT{id}_{name}"))?;
            if !overrides.is_empty() {
                Arc::make_mut(&mut policy.ad).extend(overrides);
                policy.rules = reader.read_rules(definition, &policy.ad)?;
            }
            if let Some(name) = job_attributes.iter().find(|name| policy.ad.contains(*name)) {
                return Err(config.error("STARTD_JOB_ATTRS", format!("`{name}` is already a slot attribute")));
            }
            slots.push(policy);
        }
        let build_warning = |name| config.error("STARTD_ATTRS", format!("{name} has no value, so no slot has it"));
        let resource_attributes = layout.resources.iter().flat_map(|resource| {
            [resource.name.clone(), resource.total.clone(), format!("Assigned{}", resource.name).into()]
        });
        let fixed = common.iter().map(|(name, _)| name).chain(job_attributes.iter()).cloned();
        let cpu_limit_warning = (config.get_bool("ENFORCE_CPUS")? == Some(true) && !machine.has_cgroups)
            .then(|| config.error("ENFORCE_CPUS", "has no effect, because the startd has no delegated cgroup"));
        let mut shutdown_conditions = Vec::new();
        for (knob, mode) in [("DAEMON_SHUTDOWN_FAST", VacateMode::Fast), ("DAEMON_SHUTDOWN", VacateMode::Graceful)] {
            shutdown_conditions.extend(config.get_expr(knob)?.map(|condition| (knob, condition, mode)));
        }
        let launch = LaunchPolicy::from_config(config)?;
        let wrapper_warning = launch.check_wrapper(config);
        Ok(Policy {
            launch,
            shutdown_conditions,
            config: config.clone(),
            warnings: reader
                .listed
                .difference(&reader.published)
                .map(build_warning)
                .chain(find_unused_slot_type_knobs(config, layout))
                .chain(cpu_limit_warning)
                .chain(wrapper_warning)
                .collect(),
            cron_jobs: CronJob::list_from_config(config)?,
            reads_measurements: slots.iter().any(|slot| slot.rules.reads_measurements),
            enforcement: LimitEnforcement::from_config(config, machine.confinement != Confinement::None)?,
            idle_timeout: config.get("STARTD_NOCLAIM_SHUTDOWN")?.filter(|time: &Duration| !time.is_zero()),
            shutdown_timeout: config.get_required("SHUTDOWN_GRACEFUL_TIMEOUT")?,
            protected_attributes: fixed.chain(resource_attributes).chain(["Start", "Rank"].map(Name::from)).collect(),
            slots,
        })
    }

    pub fn is_protected(&self, name: &Name) -> bool {
        is_reserved(name.as_str()) || self.protected_attributes.contains(name)
    }
}

struct PolicyReader<'a> {
    config: &'a Config,
    machine: &'a Machine,
    layout: &'a SlotLayout,
    listed: BTreeSet<String>,
    published: BTreeSet<String>,
}

impl PolicyReader<'_> {
    /// Returns the policy of a slot type, and the names in its `STARTD_ATTRS`.
    fn read_slot_type(
        &mut self,
        definition: &SlotDefinition,
        mut ad: Ad,
        job_attributes: Arc<[Name]>,
    ) -> Result<(SlotPolicy, Vec<String>), Error> {
        let config = self.config;
        let type_id = definition.type_id;
        let get_knob_name = |name: &str| resolve_knob_name(config, definition, name);
        for (name, value) in self.describe_slot_type(definition)?.iter() {
            if !ad.contains(name) && !job_attributes.contains(name) {
                ad.set(name, value.clone());
            }
        }
        let quanta = read_quanta(config, get_knob_name)?;
        if quanta != DEFAULT_QUANTA.map(|(_, quantum)| quantum) {
            ad.set(&*attr::RESOURCE_QUANTA, Vec::from(quanta.map(Value::Int)));
        }
        ad.set("Start", config.get_required::<Expr>(&get_knob_name("START"))?);
        ad.set(&*attr::RANK, config.get_required::<Expr>(&get_knob_name("RANK"))?);
        let attributes = [
            self.read_macro_list("STARTD_ATTRS")?,
            self.read_macro_list(&format!("SLOT_TYPE_{type_id}_STARTD_ATTRS"))?,
        ]
        .concat();
        for (name, value) in self.read_values(&attributes, get_knob_name)? {
            ad.set(name, value);
        }
        let worklife = Duration::try_from_secs_f64(config.get_required(&get_knob_name("CLAIM_WORKLIFE"))?).ok();
        let killing_timeout = config.get_required(&get_knob_name("KILLING_TIMEOUT"))?;
        let suspends_victims = config.get_required(&get_knob_name("SUSPEND_VICTIMS"))?;
        if suspends_victims && !definition.partitionable {
            let message =
                format!("only a partitionable slot can suspend its victims, and those of type {type_id} are static");
            return Err(config.error(&get_knob_name("SUSPEND_VICTIMS"), message));
        } else if suspends_victims {
            ad.set(&*attr::SUSPEND_VICTIMS, true);
        }
        let rules = self.read_rules(definition, &ad)?;
        if rules.may_preempt() {
            let inputs = <Expr as Setting>::parse(&rules.format_eviction_inputs());
            ad.set(&*PREEMPT_INPUTS, inputs.map_err(|message| config.error(&get_knob_name("PREEMPT"), message))?);
        }
        let resources = Arc::new(Resources::from_ad(&ad));
        let ad = Arc::new(ad);
        let policy = SlotPolicy { ad, worklife, killing_timeout, rules, suspends_victims, resources, job_attributes };
        Ok((policy, attributes))
    }

    /// Returns the attributes that only inform, which `STARTD_ATTRS` and cron jobs may replace.
    fn describe_slot_type(&self, definition: &SlotDefinition) -> Result<Ad, Error> {
        let config = self.config;
        let mut ad = self.machine.description.clone();
        for (name, text) in [("MyCurrentTime", "time()"), ("MonitorSelfAge", "time() - MY.DaemonStartTime")] {
            ad.set(name, text.parse::<Expr>().expect("a valid expression"));
        }
        for (name, knob) in [("DetectedCpus", "DETECTED_CORES"), ("DetectedMemory", "DETECTED_MEMORY")] {
            ad.extend(config.get_integer(knob)?.map(|amount| (name, amount)));
        }
        ad.extend((self.layout.gpus.len() == 0).then_some(("DetectedGPUs", 0)));
        // Only constants are published, because an expression may read the job's attribute of the same name.
        for name in ["MaxJobRetirementTime", "MachineMaxVacateTime"] {
            let expr = config.get_required(&resolve_knob_name(config, definition, name))?;
            let is_constant = Mentions::of(&expr).count() == 0 && !Mentions::of(&expr).clock;
            ad.extend(is_constant.then(|| (name, Context::new(&Ad::new()).evaluate(&expr))));
        }
        Ok(ad)
    }

    fn read_rules(&self, definition: &SlotDefinition, ad: &Ad) -> Result<Arc<PolicyExpressions>, Error> {
        PolicyExpressions::read(|name| self.config.get_required(&resolve_knob_name(self.config, definition, name)), ad)
            .map(Arc::new)
    }

    /// Reads the list of macro names in `knob`, and records them as listed.
    fn read_macro_list(&mut self, knob: &str) -> Result<Vec<String>, Error> {
        let names = self.config.get_list(knob);
        self.check_attribute_names(knob, &names)?;
        self.listed.extend(names.clone());
        Ok(names)
    }

    fn check_attribute_names(&self, knob: &str, names: &[String]) -> Result<(), Error> {
        let is_resource =
            |name| self.layout.resources.iter().any(|entry| entry.name.as_str().eq_ignore_ascii_case(name));
        if let Some(name) = names.iter().find(|name| is_reserved(name) || is_resource(name)) {
            return Err(self
                .config
                .error(knob, format!("`{name}` is reserved for the startd, or is not a valid attribute name")));
        }
        Ok(())
    }

    fn read_values<'n>(
        &mut self,
        names: &'n [String],
        knob: impl Fn(&str) -> String,
    ) -> Result<Vec<(&'n str, Expr)>, Error> {
        let mut values = Vec::new();
        for name in names {
            if let Some(value) = self.config.get_expr(&knob(name))? {
                self.published.insert(name.clone());
                values.push((name.as_str(), value));
            }
        }
        Ok(values)
    }
}

/// Returns a warning for each knob of an undeclared slot type.
fn find_unused_slot_type_knobs(config: &Config, layout: &SlotLayout) -> impl Iterator<Item = Error> {
    let declared = config.find_with_prefix("NUM_SLOTS_TYPE_").into_iter().filter_map(|(_, id)| id.parse().ok());
    let types: BTreeSet<u32> = declared.chain(layout.slots.iter().map(|definition| definition.type_id)).collect();
    config.find_with_prefix("SLOT_TYPE_").into_iter().filter_map(move |(knob, rest)| {
        let id = rest.split_once('_')?.0.parse().ok().filter(|id| !types.contains(id))?;
        Some(config.error(&knob, format!("has no effect, since there is no NUM_SLOTS_TYPE_{id}")))
    })
}

/// Returns `SLOT_TYPE_<id>_<name>` if that knob is set, and `name` otherwise.
fn resolve_knob_name(config: &Config, definition: &SlotDefinition, name: &str) -> String {
    let type_knob = format!("SLOT_TYPE_{}_{name}", definition.type_id);
    if config.get_text(&type_knob).is_some() { type_knob } else { name.to_owned() }
}

/// Builds the attributes that all slots share.
fn build_machine_ad(config: &Config, machine: &Machine, layout: &SlotLayout) -> Result<Ad, Error> {
    let system = machine.get_os_name();
    let (major, minor) = machine.get_os_version();
    let names: Vec<&str> = layout.resources.iter().map(|resource| resource.name.as_str()).collect();
    let parse_expr =
        |text: &str| <Expr as Setting>::parse(text).map_err(|message| config.error("MACHINE_RESOURCE_<name>", message));
    let mut ad = Ad::new()
        .with("MyType", "Machine")
        .with("OpSysName", system.as_str())
        .with("OpSysShortName", system.as_str())
        .with("OpSysAndVer", format!("{system}{major}"))
        .with("OpSysMajorVer", major)
        .with("OpSysVer", major * 100 + minor)
        .with(&*attr::MACHINE_RESOURCES, names.join(" "))
        .with("HasFileTransfer", true)
        .with("HasFileTransferPluginMethods", if machine.can_fetch_urls { crate::machine::URL_SCHEMES } else { "" })
        .with("Confinement", machine.confinement.name())
        .with("HasCgroups", machine.has_cgroups)
        .with("TotalSlots", layout.slots.len() as i64)
        .with(&*attr::SLOT_WEIGHT, config.get_required::<Expr>("SLOT_WEIGHT")?)
        .with(&*attr::WITHIN_RESOURCE_LIMITS, parse_expr(&format_within_resource_limits(&names))?)
        .with(&*attr::REQUIREMENTS, parse_expr("START && WithinResourceLimits")?);
    if let Confinement::OnlyUser(user) = &machine.confinement {
        ad.set("OnlyUser", user.as_str());
        ad.set(&*attr::REQUIREMENTS, parse_expr("START && WithinResourceLimits && TARGET.User =?= MY.OnlyUser")?);
    }
    for (name, text) in TIME_DEPENDENT_ATTRIBUTES {
        ad.set(name, parse_expr(text)?);
    }
    for (attribute, knob) in [
        ("Machine", "FULL_HOSTNAME"),
        ("Arch", "ARCH"),
        ("OpSys", "OPSYS"),
        ("OpSysLegacy", "OPSYS"),
        ("FileSystemDomain", "FILESYSTEM_DOMAIN"),
        ("UidDomain", "UID_DOMAIN"),
    ] {
        ad.set(attribute, config.get_required::<String>(knob)?);
    }
    for (name, quantity) in names.iter().zip(&layout.total.0) {
        ad.set(format!("Total{name}"), quantity.amount);
    }
    if !layout.has_gpu_resource() {
        // As in HTCondor, so that one policy, such as a `SLOT_WEIGHT` that charges for GPUs, serves every machine.
        ad.extend(["GPUs", "TotalGPUs", "TotalSlotGPUs"].map(|name| (name, Expr::from(0))));
    }
    layout.gpus.publish_machine_attributes(&mut ad);
    Ok(ad)
}

/// Returns a conjunction of simple comparisons, which the negotiator can index.
fn format_within_resource_limits(resources: &[&str]) -> String {
    let (built_in, custom) = resources.split_at(BUILT_IN_RESOURCE_COUNT);
    let built_in = built_in.iter().map(|name| format!("MY.{name} > 0 && MY.{name} >= TARGET.Request{name}"));
    let custom =
        custom.iter().map(|name| format!("(TARGET.Request{name} =?= undefined || MY.{name} >= TARGET.Request{name})"));
    built_in.chain(custom).collect::<Vec<_>>().join(" && ")
}
