//! The file transfer settings in a job ad.

use std::path::{Component, Path, PathBuf};

use kuntur_classad::Ad;
use kuntur_model::Umask;
use kuntur_model::attr::NULL_DEVICE;
use kuntur_model::file_lists::{parse_file_list, parse_remap_list};
use kuntur_model::transfer::Stream;

#[derive(Clone)]
pub struct Manifest {
    pub(crate) iwd: PathBuf,
    pub(crate) executable: Option<TransferItem>,
    pub(crate) stdin: Option<TransferItem>,
    pub(crate) inputs: Vec<TransferItem>,
    /// The inputs that the startd downloads itself.
    pub urls: Vec<String>,
    /// `None` selects all new and modified files at the top level of the scratch directory.
    pub(crate) outputs: Option<Vec<TransferItem>>,
    pub(crate) remaps: Vec<(PathBuf, PathBuf)>,
    /// The destinations of stdout and stderr, and whether each is streamed.
    streams: [Option<(PathBuf, bool)>; 2],
    pub(crate) log: Option<PathBuf>,
    pub output_transfer_mode: OutputTransferMode,
    pub umask: Umask,
}

/// A file or directory, and its name in the archive. The name is empty if only a directory's contents are transferred.
#[derive(Clone)]
pub(crate) struct TransferItem {
    pub source: PathBuf,
    pub name: PathBuf,
}

/// The value of `when_to_transfer_output`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OutputTransferMode {
    OnExit,
    OnExitOrEvict,
    OnSuccess,
}

impl OutputTransferMode {
    fn from_ad(job: &Ad) -> OutputTransferMode {
        match job.string("WhenToTransferOutput").map(|value| value.to_ascii_uppercase()).as_deref() {
            Some("ON_EXIT_OR_EVICT") => OutputTransferMode::OnExitOrEvict,
            Some("ON_SUCCESS") => OutputTransferMode::OnSuccess,
            _ => OutputTransferMode::OnExit,
        }
    }
}

impl Manifest {
    pub fn from_ad(job: &Ad) -> Manifest {
        let iwd = PathBuf::from(job.string("Iwd").unwrap_or_default());
        let is_transferred = |flag_attribute| !job.contains(flag_attribute) || job.holds(flag_attribute);
        let path = |name, flag_attribute| {
            job.string(name).filter(|path| is_transferred(flag_attribute) && !["", NULL_DEVICE].contains(&&**path))
        };
        let item = |path_text: String| TransferItem::new(&path_text, job.holds("PreserveRelativePaths"));
        let remaps = parse_remaps(&job.string("TransferOutputRemaps").unwrap_or_default());
        let stream = |name, flag_attribute, streaming_attribute| {
            let path_text = PathBuf::from(path(name, flag_attribute)?);
            let remapped = remaps.iter().find(|(from, _)| *from == path_text).map(|(_, to)| iwd.join(to));
            let remapped =
                remapped.map(|to| if to.is_dir() { to.join(path_text.file_name().unwrap_or_default()) } else { to });
            Some((remapped.unwrap_or_else(|| iwd.join(path_text)), job.holds(streaming_attribute)))
        };
        let (urls, inputs): (Vec<_>, _) =
            get_file_list(job, "TransferInput").into_iter().flatten().partition(|path_text| path_text.contains("://"));
        Manifest {
            executable: path("Cmd", "TransferExecutable").map(|path_text| TransferItem::new(&path_text, false)),
            stdin: path("In", "TransferIn").map(item),
            inputs: inputs.into_iter().map(item).collect(),
            urls,
            outputs: get_file_list(job, "TransferOutput").map(|outputs| outputs.into_iter().map(item).collect()),
            streams: [stream("Out", "TransferOut", "StreamOut"), stream("Err", "TransferErr", "StreamErr")],
            log: job.string("UserLog").map(|log| iwd.join(log)),
            output_transfer_mode: OutputTransferMode::from_ad(job),
            umask: Umask::from_job(job),
            remaps,
            iwd,
        }
    }

    /// Returns true if `job` uses file transfer when it runs in `slot`.
    pub fn is_needed(job: &Ad, slot: &Ad) -> bool {
        let domain = |ad: &Ad| ad.string("FileSystemDomain").map(|domain| domain.to_ascii_lowercase());
        match job.string("ShouldTransferFiles").map(|value| value.to_ascii_uppercase()).as_deref() {
            Some("YES") => true,
            Some("IF_NEEDED") => domain(job) != domain(slot),
            _ => false,
        }
    }

    /// Returns `job` with its paths rewritten for `scratch_directory`.
    pub fn relocate(&self, job: &Ad, scratch_directory: &str) -> Ad {
        let mut ad = job.clone().with("OrigIwd", self.iwd.to_string_lossy().as_ref()).with("Iwd", scratch_directory);
        for (attribute, item) in [("Cmd", &self.executable), ("In", &self.stdin)] {
            ad.extend(item.as_ref().map(|item| (attribute, format!("{scratch_directory}/{}", item.name.display()))));
        }
        for (attribute, stream) in [("Out", Stream::Out), ("Err", Stream::Err)] {
            ad.extend(self.get_scratch_file_name(stream).map(|name| (attribute, name)));
        }
        ad
    }

    /// Returns the file in the scratch directory to which `stream` is written, or `None` if it is not transferred.
    pub fn get_scratch_file_name(&self, stream: Stream) -> Option<&'static str> {
        let path = self.get_destination(stream)?;
        Some(get_stream_file_name(if self.get_destination(Stream::Out) == Some(path) { Stream::Out } else { stream }))
    }

    pub fn get_destination(&self, stream: Stream) -> Option<&Path> {
        self.streams[stream as usize].as_ref().map(|(path, _)| &**path)
    }

    /// Returns the streams that are transferred while the job runs if `is_streamed`, and otherwise those that are
    /// transferred at its end. Two streams with one destination count as stdout.
    pub fn list_streams(&self, is_streamed: bool) -> impl Iterator<Item = Stream> {
        [Stream::Out, Stream::Err].into_iter().filter(move |stream| {
            self.get_scratch_file_name(*stream) == Some(get_stream_file_name(*stream))
                && self.streams[*stream as usize]
                    .as_ref()
                    .is_some_and(|(_, stream_is_streamed)| *stream_is_streamed == is_streamed)
        })
    }
}

pub(crate) fn get_stream_file_name(stream: Stream) -> &'static str {
    match stream {
        Stream::Out => "_condor_stdout",
        Stream::Err => "_condor_stderr",
    }
}

impl TransferItem {
    fn new(path_text: &str, preserves_directories: bool) -> TransferItem {
        let source = PathBuf::from(path_text);
        let name = match normalize_relative_path(&source).filter(|_| preserves_directories) {
            Some(relative_path) => relative_path,
            None if path_text.ends_with('/') => PathBuf::new(),
            None => source.file_name().unwrap_or_default().into(),
        };
        TransferItem { source, name }
    }
}

/// Returns `path` without its `.` components, or `None` if it is absolute or contains `..`.
pub(crate) fn normalize_relative_path(path: &Path) -> Option<PathBuf> {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    parts.map(|part| matches!(part, Component::Normal(_)).then_some(part)).collect()
}

fn get_file_list(job: &Ad, attribute: &str) -> Option<Vec<String>> {
    Some(parse_file_list(&job.string(attribute)?).map(str::to_owned).collect())
}

fn parse_remaps(text: &str) -> Vec<(PathBuf, PathBuf)> {
    parse_remap_list(text).flatten().map(|(from, to)| (from.into(), to.into())).collect()
}
