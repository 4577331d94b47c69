//! Builds a [`Container`] from a job ad and the machine's `SINGULARITY_*` and `DOCKER_*` knobs.

use std::path::Path;

use kuntur_classad::Ad;
use kuntur_model::attr;
use kuntur_model::hold_code::CANNOT_START;
use kuntur_protocol::messages::RunOutcome;

use super::container_runtimes::ContainerRuntimes;
use super::job_gpus::get_container_gpus;
use super::job_process::hold_for_attribute;
use crate::launch_policy::{ContainerChoice, LaunchPolicy, check_target_directory};
use crate::starter::container::{Container, ContainerRuntime, Image, Mount};

/// Returns `None` if neither the job nor the machine requests a container.
pub fn build_container(
    job: &Ad,
    slot: &Ad,
    iwd: &str,
    scratch: &str,
    runtimes: &ContainerRuntimes,
    policy: &LaunchPolicy,
) -> Result<Option<Container>, RunOutcome> {
    let is_docker = job.holds(&*attr::WANT_DOCKER);
    let has_own_image = is_docker || job.holds(&*attr::WANT_CONTAINER);
    let choice = policy.choose_container(job, slot).filter(|_| !is_docker);
    let is_required = choice.is_some();
    let (attribute, text, is_machine_image) = match choice {
        Some(ContainerChoice { image: Some(text), is_machine_image }) => {
            ("image from SINGULARITY_IMAGE_EXPR", text, is_machine_image)
        }
        _ if has_own_image => {
            let attribute = if is_docker { "DockerImage" } else { "ContainerImage" };
            (attribute, job.string(attribute).unwrap_or_default(), false)
        }
        Some(_) => return Err(refuse("SINGULARITY_JOB is true, but SINGULARITY_IMAGE_EXPR is not a string".into())),
        None => return Ok(None),
    };
    let hold_for_image = |message| match is_machine_image {
        true => refuse(format!("cannot use SINGULARITY_IMAGE_EXPR {text:?}: {message}")),
        false => hold_for_attribute(CANNOT_START, attribute, message),
    };
    let image = parse_image(&text, is_docker, iwd).map_err(hold_for_image)?;
    let refuse_image = || refuse("no container runtime on the machine supports this image type".into());
    let mut container = runtimes.create_container(image, scratch, is_required).ok_or_else(refuse_image)?;
    container.is_machine_image = is_machine_image;
    if is_required || container.runtime == ContainerRuntime::Apptainer {
        container.optional_binds = parse_binds(&policy.get_binds(job, slot))?;
        if let Some(target) = &policy.container_target_directory {
            container.inner_scratch = target.clone();
        }
    }
    if is_docker {
        container.optional_binds.extend(policy.iter_docker_volumes(job));
    }
    if matches!((&container.image, container.runtime), (Image::Directory(path), ContainerRuntime::Podman) if path.contains(','))
    {
        return Err(hold_for_image("Podman cannot use a directory with a comma in its path"));
    }
    if let Some(target) = job.string(&*attr::CONTAINER_TARGET_DIR) {
        check_target_directory(&target)
            .map_err(|message| hold_for_attribute(CANNOT_START, "ContainerTargetDir", message))?;
        container.inner_scratch = target.into();
    }
    let has_program = job.string(&*attr::CMD).is_some_and(|program| !program.is_empty());
    container.mounts_program =
        has_program && (!job.contains(&*attr::TRANSFER_EXECUTABLE) || job.holds(&*attr::TRANSFER_EXECUTABLE));
    container.keeps_entrypoint = !has_program || (is_docker && !job.holds(&*attr::DOCKER_OVERRIDE_ENTRYPOINT));
    container.gpus = get_container_gpus(slot);
    container.shared_memory_mib = slot.int(&*attr::MEMORY).unwrap_or(1);
    Ok(Some(container))
}

fn refuse(reason: String) -> RunOutcome {
    RunOutcome::Refused { reason }
}

fn parse_binds(text: &str) -> Result<Vec<Mount>, RunOutcome> {
    let parse_bind = |bind| {
        let form = "SOURCE[:DESTINATION[:ro]] with absolute paths";
        Mount::parse(bind).ok_or_else(|| refuse(format!("{bind:?} in SINGULARITY_BIND_EXPR is not {form}")))
    };
    text.split([',', ' ', '\t']).filter(|bind| !bind.is_empty()).map(parse_bind).collect()
}

fn parse_image(text: &str, is_docker: bool, iwd: &str) -> Result<Image, &'static str> {
    let is_valid_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@".contains(c))
    };
    let get_path = || Path::new(iwd).join(text).to_string_lossy().into_owned();
    match text.strip_prefix("docker://").or(is_docker.then_some(text)) {
        Some(name) if is_valid_name(name) => Ok(Image::Registry(name.to_owned())),
        Some(_) => Err("it is not a valid image name"),
        None if text.is_empty() || text.contains("://") => Err("it is not a docker:// URL, a .sif file or a directory"),
        None if text.ends_with(".sif") => Ok(Image::Sif(get_path())),
        None => Ok(Image::Directory(get_path())),
    }
}
