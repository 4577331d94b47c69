//! Builds a [`Launch`] from a job ad and a slot ad.

use std::path::{Path, PathBuf};

use kuntur_classad::{Ad, words};
use kuntur_model::hold_code::{BAD_IWD, CANNOT_START};
use kuntur_model::{Resources, Umask, attr, get_node_number};
use kuntur_protocol::messages::RunOutcome;
use nix::errno::Errno;

use super::container_runtimes::ContainerRuntimes;
use super::identity::JobIdentity;
use super::job_container;
use super::job_gpus::has_gpus;
use crate::launch_policy::LaunchPolicy;
use crate::starter::{Launch, Privileges, scratch};

/// Libraries read these to size their thread pools.
const THREAD_COUNT_VARIABLES: [&str; 12] = [
    "CUBACORES",
    "GOMAXPROCS",
    "JULIA_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OMP_THREAD_LIMIT",
    "OPENBLAS_NUM_THREADS",
    "PYTHON_CPU_COUNT",
    "ROOT_MAX_THREADS",
    "TF_LOOP_PARALLEL_ITERATIONS",
    "TF_NUM_THREADS",
];

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// `execve` fails if one variable has 128 KiB or more.
const MAX_VARIABLE_BYTES: usize = 127 << 10;

type Variables = Vec<(String, String)>;

/// For a job that uses file transfer, `Iwd` must already be set to `scratch`.
pub fn build_launch(
    job: &Ad,
    slot: &Ad,
    scratch: &str,
    runtimes: &ContainerRuntimes,
    policy: &LaunchPolicy,
) -> Result<Launch, RunOutcome> {
    let iwd = job.string(&*attr::IWD).filter(|iwd| iwd.starts_with('/'));
    let iwd = iwd.ok_or_else(|| hold_for_attribute(BAD_IWD, "Iwd", "it is not an absolute path"))?;
    let get_attribute = |name| job.string(name).filter(|path| !path.is_empty());
    let get_path = |name| get_attribute(name).map(|path| Path::new(&iwd).join(path));
    let get_stream_path = |name| get_path(name).filter(|path| path != Path::new(attr::NULL_DEVICE));
    let container = job_container::build_container(job, slot, &iwd, scratch, runtimes, policy)?;
    let program = match container.as_ref().is_none_or(|container| container.mounts_program) {
        true => get_path("Cmd").ok_or_else(|| hold_for_attribute(CANNOT_START, "Cmd", "it is not a path"))?,
        false => get_attribute("Cmd").unwrap_or_default().into(),
    };
    let uses_file_transfer = iwd == scratch;
    let mut launch = Launch {
        program,
        arguments: parse_arguments(job)?,
        environment: Vec::new(),
        input: get_stream_path("In"),
        output: get_stream_path("Out"),
        error: get_stream_path("Err"),
        iwd: get_path("RemoteIwd").filter(|_| !uses_file_transfer).unwrap_or_else(|| PathBuf::from(&iwd)),
        scratch: scratch.into(),
        uses_file_transfer,
        umask: Umask::from_job(job),
        wrapper: policy.get_wrapper()?,
        nice_increment: policy.get_nice_increment(job, slot),
        container,
        ..Launch::default()
    };
    launch.environment = build_environment(&launch, job, slot)?;
    Ok(launch)
}

/// Sets the privileges and `HOME` of `launch` from `identity`.
pub fn apply_identity(launch: &mut Launch, identity: &JobIdentity) {
    launch.privileges = identity.privileges.clone();
    if let Privileges::Landlock(rules) = &mut launch.privileges {
        rules.exclude_devices(&std::mem::take(&mut launch.hidden_devices));
    }
    let home = identity.home.clone().unwrap_or_else(|| launch.scratch.to_string_lossy().into_owned());
    // Inserted first, so that any other value overrides it.
    launch.environment.insert(0, ("HOME".to_owned(), home));
}

/// Returns the job's environment. For a container job, paths are those inside the container.
fn build_environment(launch: &Launch, job: &Ad, slot: &Ad) -> Result<Variables, RunOutcome> {
    let scratch = launch.container.as_ref().map_or(&launch.scratch, |container| &container.inner_scratch);
    let [iwd, scratch] =
        [if launch.uses_file_transfer { scratch } else { &launch.iwd }, scratch].map(|path| path.to_string_lossy());
    let job_variables = words::split_environment(&job.string(&*attr::ENVIRONMENT).unwrap_or_default());
    let mut variables = get_default_variables(slot, launch.uses_file_transfer.then_some(&scratch));
    let is_scheduler_job = job.int(&*attr::JOB_UNIVERSE) == Some(kuntur_model::SCHEDULER_UNIVERSE);
    if is_scheduler_job {
        // The jobs that it submits with `getenv` would inherit its thread counts.
        variables.clear();
    }
    // A container has its image's `PATH`.
    variables.extend(launch.container.is_none().then(|| ("PATH".to_owned(), DEFAULT_PATH.to_owned())));
    variables.extend(job_variables.map_err(|message| hold_for_attribute(CANNOT_START, "Environment", message))?);
    variables.extend(get_fixed_variables(slot, &scratch, &iwd));
    if is_scheduler_job {
        variables.extend(slot.string(super::local::POOL_DIRECTORY).map(|path| ("KUNTUR_DIR".to_owned(), path)));
    }
    variables.extend(get_gang_variables(job));
    // The user's home directory is not mounted in a container.
    variables.extend(launch.container.as_ref().map(|_| ("HOME".to_owned(), scratch.into_owned())));
    Ok(variables)
}

fn parse_arguments(job: &Ad) -> Result<Vec<String>, RunOutcome> {
    match job.string(&*attr::ARGUMENTS) {
        Some(text) => {
            words::split_arguments(&text).map_err(|message| hold_for_attribute(CANNOT_START, "Arguments", message))
        }
        None => Ok(job.string(&*attr::ARGS).unwrap_or_default().split_ascii_whitespace().map(str::to_owned).collect()),
    }
}

/// Returns the variables that the job's `Environment` may override.
fn get_default_variables(slot: &Ad, home: Option<&str>) -> Variables {
    let cores = slot.int(&*attr::CPUS).unwrap_or(1).to_string();
    let variables =
        THREAD_COUNT_VARIABLES.into_iter().map(|name| (name, cores.as_str())).chain(home.map(|home| ("HOME", home)));
    variables.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}

/// Returns the variables that the job's `Environment` may not override, because `getenv` would copy the submitter's
/// values.
fn get_fixed_variables(slot: &Ad, scratch_directory: &str, iwd: &str) -> Variables {
    let slot_name = slot.string(&*attr::NAME).unwrap_or_default();
    let variables = [
        ("BATCH_SYSTEM", "HTCondor".to_owned()),
        ("_CONDOR_JOB_AD", format!("{scratch_directory}/{}", scratch::JOB_AD_FILE)),
        ("_CONDOR_MACHINE_AD", format!("{scratch_directory}/{}", scratch::MACHINE_AD_FILE)),
        ("_CONDOR_JOB_IWD", iwd.to_owned()),
        ("_CONDOR_SLOT", slot_name.split('@').next().unwrap_or_default().to_owned()),
    ];
    let temporary_variables =
        [scratch::ENVIRONMENT_VARIABLE, "TMPDIR", "TMP", "TEMP"].map(|name| (name, scratch_directory.to_owned()));
    let variables = variables.into_iter().chain(temporary_variables).map(|(name, value)| (name.to_owned(), value));
    variables.chain(get_assigned_resource_variables(slot)).collect()
}

fn get_gang_variables(job: &Ad) -> Variables {
    let Some(node) = get_node_number(job) else { return Vec::new() };
    let variables = [
        ("_CONDOR_PROCNO", Some(node.to_string())),
        ("_CONDOR_NPROCS", job.int(&*attr::GANG_SIZE).map(|size| size.to_string())),
        ("KUNTUR_GANG_HOSTS", job.string(&*attr::GANG_HOSTS).filter(|hosts| hosts.len() <= MAX_VARIABLE_BYTES)),
    ];
    variables.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
}

fn get_assigned_resource_variables(slot: &Ad) -> Variables {
    let mut variables = Vec::new();
    for name in Resources::from_ad(slot).iter().map(|resource| resource.name.as_str()) {
        let ids = slot.string(&format!("Assigned{name}"));
        if name.eq_ignore_ascii_case("GPUs") {
            // HTCondor's `CUDA0` is device 0, and an empty list hides all devices.
            let visible_devices =
                if has_gpus(slot) { ids.as_ref().map(|ids| ids.replace("CUDA", "")) } else { Some(String::new()) };
            variables.extend(visible_devices.map(|ids| ("CUDA_VISIBLE_DEVICES".to_owned(), ids)));
        }
        variables.extend(ids.map(|ids| (format!("_CONDOR_Assigned{name}"), ids)));
    }
    variables
}

pub fn hold_for_attribute(code: i64, attribute: &str, message: impl std::fmt::Display) -> RunOutcome {
    RunOutcome::Held {
        code,
        subcode: Errno::EINVAL as i64,
        reason: format!("cannot use the job's {attribute}: {message}"),
    }
}
