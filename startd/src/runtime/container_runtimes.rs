//! Detects usable container runtimes by running a test container with each.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use kuntur_classad::Ad;
use kuntur_config::Config;
use kuntur_model::attr;
use kuntur_protocol::messages::RunOutcome;
use tokio::time::{sleep, timeout};

use super::execute::ExecuteEnvironment;
use super::input::{EventSender, Input};
use super::signals::RunSignals;
use super::starter_process::Starter;
use super::tool::Tool;
use crate::machine::get_directory_list;
use crate::starter::Launch;
use crate::starter::container::{Container, ContainerRuntime, Image, Mount, format_label};

/// In order of preference for a registry image.
const RUNTIME_KNOBS: [(ContainerRuntime, &str); 3] = [
    (ContainerRuntime::Docker, "DOCKER"),
    (ContainerRuntime::Podman, "PODMAN"),
    (ContainerRuntime::Apptainer, "SINGULARITY"),
];
/// Delays the probes so that they do not slow the first jobs. A pool that stops within this time never probes.
const PROBE_DELAY: Duration = Duration::from_millis(500);
/// Mounted into the probe's empty image, so that the probe needs no network and runs the host's shell.
const SYSTEM_DIRECTORIES: [&str; 4] = ["/bin", "/lib", "/lib64", "/usr"];

#[derive(Clone, Default)]
pub struct ContainerRuntimes {
    tools: Vec<(ContainerRuntime, Tool)>,
    binds: Vec<Mount>,
}

impl ContainerRuntimes {
    /// Returns the installed runtimes, without probing them.
    pub fn find_installed(config: &Config) -> Result<ContainerRuntimes> {
        let mut runtimes = ContainerRuntimes::default();
        for (runtime, knob) in RUNTIME_KNOBS {
            runtimes.tools.extend(Tool::from_knob(config, knob)?.map(|tool| (runtime, tool)));
        }
        let binds = get_directory_list(config, "CONTAINER_BINDS")?;
        runtimes.binds =
            binds.iter().map(|(directory, is_writable)| Mount::at_same_path(directory, *is_writable)).collect();
        Ok(runtimes)
    }

    /// Returns a container that uses the preferred runtime for `image`, or `None` if no runtime supports it.
    /// With `prefers_apptainer`, that runtime comes first for a registry image too, and Docker is not used.
    pub fn create_container(&self, image: Image, scratch: &str, prefers_apptainer: bool) -> Option<Container> {
        let (runtime, tool) = match image {
            Image::Registry(_) if !prefers_apptainer => self.tools.first(),
            Image::Registry(_) | Image::Directory(_) => {
                self.tools.last().filter(|(runtime, _)| *runtime != ContainerRuntime::Docker)
            }
            Image::Sif(_) => self.tools.last().filter(|(runtime, _)| *runtime == ContainerRuntime::Apptainer),
        }?;
        Some(Container {
            runtime: *runtime,
            tool: tool.program.clone(),
            image,
            scratch: scratch.into(),
            inner_scratch: scratch.into(),
            binds: self.binds.clone(),
            optional_binds: Vec::new(),
            is_machine_image: false,
            mounts_program: false,
            keeps_entrypoint: false,
            gpus: Vec::new(),

            shared_memory_mib: 1,
        })
    }

    /// Returns the slot attributes to publish during the probes, so that container jobs are not reported as
    /// unschedulable.
    pub fn get_pending_attributes(&self) -> Option<Ad> {
        (!self.tools.is_empty()).then(|| Ad::new().with(&*attr::BEING_PROBED, self.get_capabilities()))
    }

    fn get_capabilities(&self) -> Ad {
        let get_extra_attributes = |runtime| match runtime {
            ContainerRuntime::Docker => &[][..],
            ContainerRuntime::Podman => &["HasSandboxImage"],
            ContainerRuntime::Apptainer => &["HasSandboxImage", "HasSIF", "HasSingularity"],
        };
        let names = self.tools.iter().flat_map(|(runtime, _)| {
            ["HasContainer", "HasDocker", "HasDockerURL"].iter().chain(get_extra_attributes(*runtime))
        });
        names.map(|name| (*name, true)).collect()
    }

    pub async fn probe_all(mut self, execute: Arc<ExecuteEnvironment>, event_sender: EventSender) {
        sleep(PROBE_DELAY).await;
        let mut attributes = Ad::new();
        for (runtime, tool) in std::mem::take(&mut self.tools) {
            let name =
                if runtime == ContainerRuntime::Apptainer { "Singularity".to_owned() } else { format!("{runtime:?}") };
            let version = timeout(tool.timeout, probe_runtime(runtime, &tool, &execute)).await;
            match version.unwrap_or_else(|_| bail!("the probe timed out after {:?}", tool.timeout)) {
                Ok(version) => {
                    attributes.set(format!("{name}Version"), version);
                    self.tools.push((runtime, tool));
                }
                Err(error) => {
                    tracing::info!("{runtime:?} is not offered to jobs: {error:#}");
                    attributes.set(format!("{name}Problem"), format!("{error:#}"));
                }
            }
        }
        attributes.update(&self.get_capabilities());
        event_sender.send(Input::Probed(self, attributes));
    }
}

/// Runs a test container, and returns the runtime's version.
async fn probe_runtime(runtime: ContainerRuntime, tool: &Tool, execute: &ExecuteEnvironment) -> Result<String> {
    execute.identity_mapper.check_runtime_allowed(runtime)?;
    let scratch = format!("{}/probe_{runtime:?}", execute.directory);
    let identity = execute.identity_mapper.get_anonymous_identity(Path::new(&scratch))?;
    let home = tempfile::Builder::new().prefix("probe").tempdir_in(&execute.directory)?;
    let get_path = |name: &str| format!("{}/{name}", home.path().display());
    if runtime != ContainerRuntime::Apptainer {
        remove_stale_containers(tool, execute).await?;
    }
    let image = create_empty_image(runtime, tool, &get_path("image")).await?;
    let directories = SYSTEM_DIRECTORIES.iter().map(Path::new).filter(|directory| directory.exists());
    let binds = directories.map(|directory| Mount::at_same_path(directory, false)).collect();
    if let Image::Sif(file) = &image {
        identity.privileges.chown(Path::new(file))?;
        identity.privileges.chown(home.path())?;
    }
    let launch = Launch {
        program: "/bin/sh".into(),
        arguments: ["-c", "echo > \"$0/written\" && echo > written", &scratch].map(String::from).into(),
        iwd: home.path().into(),
        error: Some(get_path("errors").into()),
        container: ContainerRuntimes { tools: vec![(runtime, tool.clone())], binds }.create_container(
            image.clone(),
            &scratch,
            false,
        ),
        scratch: scratch.into(),
        privileges: identity.privileges.clone(),
        ..Launch::default()
    };
    let (_signal_sender, mut signals) = RunSignals::channel();
    let result = Starter::spawn(execute)?.run(launch, &mut signals, || ()).await;
    if let Image::Registry(name) = &image {
        drop(tool.run(&["rmi", name]).await);
    }
    match result.context("its starter was killed")?.0 {
        RunOutcome::Exited(0) if Path::new(&get_path("written")).exists() => tool.run(&["--version"]).await,
        RunOutcome::Held { reason, .. } | RunOutcome::Refused { reason } => bail!(reason),
        _ => bail!(
            "the test container could not write to its scratch directory: {}",
            fs::read_to_string(get_path("errors"))?.trim()
        ),
    }
}

/// Containers remain only if a previous startd was killed together with its starters.
async fn remove_stale_containers(tool: &Tool, execute: &ExecuteEnvironment) -> Result<()> {
    let label_filter = format!("--filter=label={}", format_label(Path::new(&execute.directory)));
    for id in tool.run(&["ps", "--all", "--quiet", &label_filter]).await?.lines() {
        let _ = tool.run(&["rm", "--force", "--volumes", id]).await.inspect_err(|error| tracing::warn!("{error:#}"));
    }
    Ok(())
}

/// Creates an empty image in the most demanding format that `runtime` supports without a registry.
async fn create_empty_image(runtime: ContainerRuntime, tool: &Tool, path: &str) -> Result<Image> {
    match runtime {
        ContainerRuntime::Podman => Ok(fs::create_dir(path).map(|()| Image::Directory(path.to_owned()))?),
        ContainerRuntime::Apptainer => {
            let file = format!("{path}.sif");
            fs::create_dir(path)?;
            tool.run(&["--silent", "--nocolor", "build", &file, path]).await.map(|_| Image::Sif(file))
        }
        ContainerRuntime::Docker => {
            // Two blocks of zeros are an empty tar archive.
            let name = format!("localhost/kuntur-probe:{}", std::process::id());
            fs::write(path, [0; 1024])?;
            tool.run(&["import", path, &name]).await.map(|_| Image::Registry(name))
        }
    }
}
