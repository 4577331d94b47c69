//! Maps each output's name in the archive to its destination on the submit host.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use kuntur_model::attr::NULL_DEVICE;

use crate::Manifest;
use crate::manifest::{get_stream_file_name, normalize_relative_path};

pub struct OutputRemaps {
    pub iwd: PathBuf,
    /// The targets of the declared outputs and remaps, by archive name.
    targets: HashMap<PathBuf, Target>,
    /// The files that are written while the job runs, which no output may replace.
    pub in_use: HashSet<PathBuf>,
}

struct Target {
    destination: PathBuf,
    /// Whether a file is moved into `destination` instead of replacing it.
    is_directory: bool,
}

/// Resolves the symlinks in a `path` that the submitter chose. Symlinks in any other path are not followed.
fn resolve_path(path: &Path) -> PathBuf {
    let resolve_parent = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
    path.canonicalize().ok().or_else(resolve_parent).unwrap_or_else(|| path.to_owned())
}

impl OutputRemaps {
    pub fn new(manifest: &Manifest) -> OutputRemaps {
        let create_target = |path: &Path, is_remap: bool| {
            let absolute_path = manifest.iwd.join(path);
            let is_directory =
                is_remap && (path.as_os_str().as_encoded_bytes().ends_with(b"/") || absolute_path.is_dir());
            Target { destination: resolve_path(&absolute_path), is_directory }
        };
        let outputs = || manifest.outputs.iter().flatten().filter(|item| !item.name.is_empty());
        let mut targets: HashMap<_, _> =
            outputs().map(|item| (item.name.clone(), create_target(&item.name, false))).collect();
        let archive_names: HashMap<_, _> = outputs().map(|item| (&item.source, &item.name)).collect();
        for (from, to) in &manifest.remaps {
            let name = normalize_relative_path(archive_names.get(from).copied().unwrap_or(from))
                .filter(|name| !name.is_empty());
            targets.extend(name.map(|name| (name, create_target(to, true))));
        }
        let streams = |is_streamed| {
            manifest.list_streams(is_streamed).filter_map(|stream| Some((stream, manifest.get_destination(stream)?)))
        };
        targets.extend(
            streams(false).map(|(stream, path)| (get_stream_file_name(stream).into(), create_target(path, false))),
        );
        let in_use = streams(true).map(|(_, path)| path).chain(manifest.log.as_deref()).map(resolve_path).collect();
        OutputRemaps { iwd: resolve_path(&manifest.iwd), targets, in_use }
    }

    /// Returns every directory that `find_destination` can return.
    pub fn list_directories(&self) -> impl Iterator<Item = &Path> {
        self.targets.values().flat_map(|target| target.destination.ancestors().take(2)).chain([&*self.iwd])
    }

    /// Returns the directory into which the entry `name` is moved and its relative path there, or `None` if it is
    /// discarded.
    pub fn find_destination(&self, name: &Path, is_directory: bool) -> io::Result<Option<(PathBuf, PathBuf)>> {
        let matched =
            name.ancestors().find_map(|prefix| Some((self.targets.get(prefix)?, name.strip_prefix(prefix).ok()?)));
        let Some((Target { destination, is_directory: is_target_directory }, rest)) = matched else {
            return Ok(Some((self.iwd.clone(), name.to_owned())));
        };
        let is_single_file = !is_directory && rest.is_empty();
        let file_type = destination.metadata().map(|metadata| metadata.file_type()).ok();
        Ok(Some(match (destination.parent(), destination.file_name()) {
            _ if destination == NULL_DEVICE => return Ok(None),
            _ if is_single_file && *is_target_directory => {
                (destination.clone(), name.file_name().unwrap_or_default().into())
            }
            _ if !is_single_file && file_type.is_some_and(|file_type| file_type.is_dir()) => {
                (destination.clone(), rest.to_owned())
            }
            (Some(directory), Some(file_name))
                if file_type.is_none_or(|file_type| file_type.is_file() || file_type.is_dir()) =>
            {
                (directory.to_owned(), Path::new(file_name).components().chain(rest.components()).collect())
            }
            _ => return Err(io::Error::other(format!("{destination:?} is not a file"))),
        }))
    }
}
