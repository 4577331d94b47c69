//! The job's universe and container image.

use kuntur_config::Error;
use kuntur_model::{LOCAL_UNIVERSE, PARALLEL_UNIVERSE, SCHEDULER_UNIVERSE, attr};

use super::files::{get_iwd, set_path, should_check_file, to_absolute_path};
use super::transfer::get_url_scheme;
use crate::command_value::CommandValue;
use crate::commands;
use crate::job::JobBuilder;

const VANILLA: i64 = 5;
const NAMES: [&str; 6] = ["vanilla", "container", "docker", "parallel", "local", "scheduler"];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Universe {
    Vanilla,
    /// The local and the scheduler universe.
    Local,
    Docker,
    Container(Image),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Image {
    Registry,
    Sif,
    Directory,
}

impl Universe {
    /// An image without a `universe` command makes a container job.
    pub fn from_job(job: &JobBuilder<'_>) -> Result<Self, Error> {
        let name = job.get_choice(commands::UNIVERSE, &NAMES)?;
        match (name, job.get_value(commands::CONTAINER_IMAGE)?, job.get_value(commands::DOCKER_IMAGE)?) {
            ("vanilla" | "parallel", None, None) => Ok(Self::Vanilla),
            ("local" | "scheduler", None, None) => Ok(Self::Local),
            (_, None, None) => Err(job.origin.error(format!("universe = {name} needs {name}_image"))),
            (_, Some(_), Some(docker)) => Err(docker.error("set docker_image or container_image, not both")),
            ("local" | "scheduler", Some(image), _) | ("local" | "scheduler", _, Some(image)) => {
                Err(image.error(format!("a job of the {name} universe cannot have a container")))
            }
            (_, Some(image), None) => Image::from_value(&image).map(Self::Container),
            (_, None, Some(_)) => Ok(Self::Docker),
        }
    }

    pub fn has_image(self) -> bool {
        matches!(self, Self::Docker | Self::Container(_))
    }
}

impl Image {
    fn from_value(value: &CommandValue<'_>) -> Result<Self, Error> {
        match get_url_scheme(value.strip_quotes()) {
            Some("docker") => Ok(Self::Registry),
            Some(other) => Err(value.error(format!("{other}:// is not supported; use docker://, or a path"))),
            None if value.strip_quotes().ends_with(".sif") => Ok(Self::Sif),
            None => Ok(Self::Directory),
        }
    }

    /// Returns the job attribute that requests this image type, and the slot attribute that advertises it.
    pub fn get_attribute_names(self) -> (&'static str, &'static str) {
        match self {
            Self::Registry => ("WantDockerImage", "HasDockerURL"),
            Self::Sif => ("WantSIF", "HasSIF"),
            Self::Directory => ("WantSandboxImage", "HasSandboxImage"),
        }
    }
}

pub fn set_universe(job: &mut JobBuilder<'_>) -> Result<(), Error> {
    let universe = Universe::from_job(job)?;
    job.variables.is_gang.set(is_parallel(job)?);
    let number = match universe {
        Universe::Local if job.get_choice(commands::UNIVERSE, &NAMES)? == "scheduler" => SCHEDULER_UNIVERSE,
        Universe::Local => LOCAL_UNIVERSE,
        _ if job.variables.is_gang.get() => PARALLEL_UNIVERSE,
        _ => VANILLA,
    };
    job.set(&*attr::JOB_UNIVERSE, number);
    if let Some(value) = job.get_value(commands::DOCKER_IMAGE)? {
        job.set(&*attr::WANT_DOCKER, true);
        job.set("DockerImage", value.strip_quotes().trim_start_matches("docker://"));
    }
    if let (Universe::Container(image), Some(value)) = (universe, job.get_value(commands::CONTAINER_IMAGE)?) {
        job.set(&*attr::WANT_CONTAINER, true);
        job.set(image.get_attribute_names().0, true);
        match image {
            Image::Registry => job.set("ContainerImage", value.strip_quotes()),
            Image::Sif | Image::Directory => set_image_path(job, &value)?,
        }
    }
    if let Some(value) = job.get_value(commands::CONTAINER_TARGET_DIR)? {
        if !value.strip_quotes().starts_with('/') {
            return Err(value.error("expected an absolute path in the container"));
        }
        job.set("ContainerTargetDir", value.strip_quotes());
    }
    job.set_from_commands(
        &[(commands::DOCKER_OVERRIDE_ENTRYPOINT, "DockerOverrideEntrypoint")],
        CommandValue::parse::<bool>,
    )
}

/// Each member of a parallel job is like a job of the vanilla or a container universe.
pub fn is_parallel(job: &JobBuilder<'_>) -> Result<bool, Error> {
    Ok(job.get_choice(commands::UNIVERSE, &NAMES)? == "parallel")
}

/// An image with an absolute path need only exist on the execute machines.
fn set_image_path(job: &mut JobBuilder<'_>, value: &CommandValue<'_>) -> Result<(), Error> {
    let name = value.strip_quotes();
    let path = to_absolute_path(&get_iwd(job)?, value.strip_quotes());
    if has_relative_image(job)? && should_check_file(job, name)? && !path.exists() {
        let hint = format!("for an image in a registry, write docker://{name}");
        return Err(value.error(format!("there is no {}; {hint}", path.display())));
    }
    set_path(job, "ContainerImage", &path)
}

/// Returns whether the image has a relative path, which is valid only on the submitter's file system.
pub fn has_relative_image(job: &JobBuilder<'_>) -> Result<bool, Error> {
    let value = job.get_value(commands::CONTAINER_IMAGE)?;
    Ok(value
        .is_some_and(|value| get_url_scheme(value.strip_quotes()).is_none() && !value.strip_quotes().starts_with('/')))
}
