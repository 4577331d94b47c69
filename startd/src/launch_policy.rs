//! The knobs with which a machine changes how its jobs are started.

use std::path::{Path, PathBuf};

use kuntur_classad::{Ad, Context, Expr};
use kuntur_config::{Config, Error};
use kuntur_protocol::messages::RunOutcome;
use nix::unistd::{AccessFlags, access};

use crate::starter::container::Mount;

const MAX_NICE_INCREMENT: i64 = 19;

pub struct LaunchPolicy {
    wrapper: Option<PathBuf>,
    nice_increment: Expr,
    requires_container: Expr,
    image: Expr,
    binds: Expr,
    /// The volumes of `DOCKER_MOUNT_VOLUMES`, each with its condition.
    docker_volumes: Vec<(Mount, Expr)>,
    pub container_target_directory: Option<PathBuf>,
}

/// The container that `SINGULARITY_JOB` requires for a job.
pub struct ContainerChoice {
    /// `None` if `SINGULARITY_IMAGE_EXPR` is not a string.
    pub image: Option<String>,
    /// Whether `image` is the same for every job, so that a problem with it is the machine's.
    pub is_machine_image: bool,
}

impl LaunchPolicy {
    pub fn from_config(config: &Config) -> Result<LaunchPolicy, Error> {
        let target_directory = config.get_text("SINGULARITY_TARGET_DIR");
        if let Some(path) = &target_directory {
            check_target_directory(path).map_err(|message| config.error("SINGULARITY_TARGET_DIR", message))?;
        }
        Ok(LaunchPolicy {
            wrapper: config.get_text("USER_JOB_WRAPPER").map(PathBuf::from),
            nice_increment: config.get_required("JOB_RENICE_INCREMENT")?,
            requires_container: config.get_required("SINGULARITY_JOB")?,
            image: config.get_required("SINGULARITY_IMAGE_EXPR")?,
            binds: config.get_required("SINGULARITY_BIND_EXPR")?,
            docker_volumes: config
                .get_list("DOCKER_MOUNT_VOLUMES")
                .iter()
                .map(|name| read_volume(config, name))
                .collect::<Result<_, _>>()?,
            container_target_directory: target_directory.map(PathBuf::from),
        })
    }

    /// Returns a warning if `USER_JOB_WRAPPER` cannot be executed. It is not an error, because the file system that has
    /// the wrapper may be mounted later.
    pub fn check_wrapper(&self, config: &Config) -> Option<Error> {
        let is_executable =
            |path: &Path| path.is_absolute() && path.is_file() && access(path, AccessFlags::X_OK).is_ok();
        let path = self.wrapper.as_ref().filter(|path| !is_executable(path))?.display();
        let message = format!("`{path}` is not the absolute path of an executable file, so no job can start");
        Some(config.error("USER_JOB_WRAPPER", message))
    }

    /// Fails for a relative path, which would name a file in the job's working directory.
    pub fn get_wrapper(&self) -> Result<Option<PathBuf>, RunOutcome> {
        match &self.wrapper {
            Some(path) if path.is_relative() => {
                Err(RunOutcome::Refused { reason: format!("USER_JOB_WRAPPER {path:?} is not an absolute path") })
            }
            wrapper => Ok(wrapper.clone()),
        }
    }

    pub fn get_nice_increment(&self, job: &Ad, slot: &Ad) -> i32 {
        let increment = Context::new(job).target(slot).evaluate(&self.nice_increment).as_number().unwrap_or(0.0);
        (increment as i64).clamp(0, MAX_NICE_INCREMENT) as i32
    }

    /// Returns `None` unless `SINGULARITY_JOB` is true for `job`.
    pub fn choose_container(&self, job: &Ad, slot: &Ad) -> Option<ContainerChoice> {
        let context = Context::new(slot).target(job);
        context.evaluate(&self.requires_container).holds().then(|| {
            let image = context.evaluate(&self.image);
            let is_machine_image = Context::new(slot).evaluate(&self.image).as_str() == image.as_str();
            ContainerChoice { image: image.as_str().map(str::to_owned), is_machine_image }
        })
    }

    /// Returns the value of `SINGULARITY_BIND_EXPR`, or an empty string.
    pub fn get_binds(&self, job: &Ad, slot: &Ad) -> String {
        Context::new(slot).target(job).evaluate(&self.binds).as_str().unwrap_or_default().to_owned()
    }

    /// Iterates over the volumes whose conditions are true for `job`.
    pub fn iter_docker_volumes(&self, job: &Ad) -> impl Iterator<Item = Mount> {
        let volumes = self.docker_volumes.iter();
        volumes.filter(|(_, condition)| Context::new(job).evaluate(condition).holds()).map(|(mount, _)| mount.clone())
    }
}

fn read_volume(config: &Config, name: &str) -> Result<(Mount, Expr), Error> {
    let knob = format!("DOCKER_VOLUME_DIR_{name}");
    let text =
        config.get_text(&knob).ok_or_else(|| config.error("DOCKER_MOUNT_VOLUMES", format!("{knob} is not set")))?;
    let message = || {
        format!(
            "`{text}` is not SOURCE[:DESTINATION[:OPTIONS]] with absolute paths and the options ro, rw, slave or rslave"
        )
    };
    let mount = Mount::parse(&text).ok_or_else(|| config.error(&knob, message()))?;
    Ok((mount, config.get_required(&format!("{knob}_MOUNT_IF"))?))
}

/// Fails if the scratch directory cannot be mounted at `path` in a container.
pub fn check_target_directory(path: &str) -> Result<(), &'static str> {
    let is_valid = path.starts_with('/') && !path.contains(':') && Path::new(path).parent().is_some();
    is_valid.ok_or("it must be an absolute path below /, with no colon")
}
