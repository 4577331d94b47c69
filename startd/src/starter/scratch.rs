//! A job's scratch directory.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use cap_std::fs::Dir;
use kuntur_model::UnixUser;
use nix::unistd::geteuid;

use super::Privileges;

/// The environment variable that contains its path.
pub const ENVIRONMENT_VARIABLE: &str = "_CONDOR_SCRATCH_DIR";
pub const JOB_AD_FILE: &str = ".job.ad";
pub const MACHINE_AD_FILE: &str = ".machine.ad";

const PRIVATE_MODE: u32 = 0o700;
/// Longer paths are renamed during deletion, so that appending a file name cannot exceed `PATH_MAX`.
const MAX_PATH_BYTES: usize = 3000;

/// A scratch directory with the job ad and machine ad files. Dropping it deletes it.
///
/// Creating and deleting one costs about half as much as starting a process, so an unmodified one is renamed for the
/// next job.
pub struct ScratchDirectory {
    directory: PathBuf,
    ad_files: Vec<File>,
    /// `None` for the startd's own user.
    owner: Option<UnixUser>,
    /// The fingerprints of the directory and `ad_files` when the job started.
    fingerprints: Vec<FileFingerprint>,
}

/// The metadata fields of which at least one changes when a file is modified.
#[derive(PartialEq)]
struct FileFingerprint([u64; 7]);

impl FileFingerprint {
    fn from_metadata(file: Metadata) -> FileFingerprint {
        let [mode, owner] = [file.mode(), file.uid()].map(u64::from);
        FileFingerprint([
            file.ino(),
            file.nlink(),
            file.len(),
            mode,
            owner,
            file.ctime() as u64,
            file.ctime_nsec() as u64,
        ])
    }
}

impl ScratchDirectory {
    /// Creates `directory`, or renames `reusable` to it, and writes `texts` to the job ad and machine ad files.
    pub fn prepare(
        reusable: Option<ScratchDirectory>,
        directory: &Path,
        texts: [&str; 2],
        privileges: &Privileges,
    ) -> io::Result<ScratchDirectory> {
        let owner = privileges.get_user();
        let reusable = reusable.filter(|reusable| is_reusable_under(privileges) && reusable.owner.as_ref() == owner);
        let reused = reusable.and_then(|reusable| reusable.rename(directory.to_owned()));
        let is_new = reused.is_none();
        let mut scratch = reused.map_or_else(|| ScratchDirectory::new(directory), Ok)?;
        for (file, text) in scratch.ad_files.iter().zip(texts) {
            file.write_all_at(text.as_bytes(), 0)?;
            if file.metadata()?.len() > text.len() as u64 {
                file.set_len(text.len() as u64)?;
            }
        }
        if is_new {
            // The directory is chowned last, because from then on the job's user can change its contents.
            scratch.get_paths().iter().rev().try_for_each(|path| privileges.chown(path))?;
            scratch.owner = owner.cloned();
        }
        scratch.fingerprints = scratch.read_fingerprints()?;
        Ok(scratch)
    }

    /// Renames the directory for reuse if the job did not modify it, and deletes it otherwise.
    pub fn recycle_if_unmodified(self) -> Option<ScratchDirectory> {
        let is_unmodified = self.read_fingerprints().ok()? == self.fingerprints
            && fs::read_dir(&self.directory).ok()?.count() == self.ad_files.len();
        let name = self.directory.with_added_extension("recycled");
        if is_unmodified { self.rename(name) } else { None }
    }

    fn new(directory: &Path) -> io::Result<ScratchDirectory> {
        create(directory)?;
        let mut scratch = ScratchDirectory {
            directory: directory.to_owned(),
            ad_files: Vec::new(),
            owner: None,
            fingerprints: Vec::new(),
        };
        for name in [JOB_AD_FILE, MACHINE_AD_FILE] {
            scratch.ad_files.push(File::create_new(directory.join(name))?);
        }
        Ok(scratch)
    }

    fn rename(mut self, directory: PathBuf) -> Option<ScratchDirectory> {
        fs::rename(&self.directory, &directory).ok()?;
        self.directory = directory;
        Some(self)
    }

    fn get_paths(&self) -> [PathBuf; 3] {
        [self.directory.clone(), self.directory.join(JOB_AD_FILE), self.directory.join(MACHINE_AD_FILE)]
    }

    fn read_fingerprints(&self) -> io::Result<Vec<FileFingerprint>> {
        self.get_paths().iter().map(|path| path.symlink_metadata().map(FileFingerprint::from_metadata)).collect()
    }
}

impl Drop for ScratchDirectory {
    fn drop(&mut self) {
        // On NFS, an open file prevents the deletion of its directory.
        self.ad_files.clear();
        if let Err(error) = remove(&self.directory) {
            let _ = writeln!(io::stderr(), "kuntur starter: cannot delete {:?}: {error}", self.directory);
        }
    }
}

/// Returns true if jobs with equal `privileges` have no secrets from each other, and so may use one directory in turn.
pub fn is_reusable_under(privileges: &Privileges) -> bool {
    matches!(privileges, Privileges::Daemon | Privileges::Submitter(_))
}

/// Writes the job ad and machine ad files into a `directory` that the startd created.
pub fn write_ads(directory: &Path, texts: [&str; 2]) -> io::Result<()> {
    [JOB_AD_FILE, MACHINE_AD_FILE]
        .into_iter()
        .zip(texts)
        .try_for_each(|(name, text)| fs::write(directory.join(name), text))
}

pub fn create(directory: &Path) -> io::Result<()> {
    DirBuilder::new().mode(PRIVATE_MODE).create(directory)
}

/// Deletes a file or a directory tree of any depth, even if the job has removed its own permissions from parts of it.
pub fn remove(path: &Path) -> io::Result<()> {
    let remove = || match path.symlink_metadata()? {
        directory if directory.is_dir() => {
            run_as_owner(&directory, || remove_contents(path)).and_then(|()| fs::remove_dir(path))
        }
        _ => fs::remove_file(path),
    };
    ignore_not_found(remove())
}

/// Returns the disk usage of the files under `root` that its owner can access.
pub fn measure_used_bytes(root: &Path) -> io::Result<u64> {
    /// 4 KiB, so that a limit on disk space also limits the inodes that empty files take.
    const MIN_BLOCKS_PER_FILE: u64 = 8;
    let count = || {
        let mut directories = vec![root.to_owned()];
        let mut seen_inodes = HashSet::new();
        let mut blocks = 0;
        while let Some(directory) = directories.pop() {
            for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
                let Ok(file) = entry.metadata() else { continue };
                directories.extend(file.is_dir().then(|| entry.path()));
                if file.is_dir() || file.nlink() == 1 || seen_inodes.insert(file.ino()) {
                    blocks += file.blocks().max(MIN_BLOCKS_PER_FILE);
                }
            }
        }
        Ok(blocks * 512)
    };
    run_as_owner(&root.symlink_metadata()?, count)
}

/// Runs `action` as the owner of `file` if this process is root, so that a symlink cannot grant access to other users'
/// files.
pub fn run_as_owner<T>(file: &Metadata, action: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    // An owner can change a file's group only to one of their own groups.
    let owner = UnixUser { uid: file.uid(), gid: file.gid(), groups: Vec::new() };
    if geteuid().is_root() { owner.run_as(action)? } else { action() }
}

/// Deletes the contents of `path`. It cannot escape `path`, even if a surviving process replaces entries with symlinks.
fn remove_contents(path: &Path) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(PRIVATE_MODE))?;
    let root = Dir::open_ambient_dir(path, cap_std::ambient_authority())?;
    let mut directories = vec![PathBuf::from(".")];
    let mut next_index = 0;
    while let Some(directory) = directories.get(next_index).cloned() {
        let mut delete_files = || {
            if next_index > 0 {
                root.set_permissions(
                    &directory,
                    cap_std::fs::Permissions::from_std(Permissions::from_mode(PRIVATE_MODE)),
                )?;
            }
            if directory.as_os_str().len() > MAX_PATH_BYTES {
                directories[next_index] = format!("{:x}", fastrand::u128(..)).into();
                root.rename(&directory, &root, &directories[next_index])?;
            }
            root.read_dir(&directories[next_index])?.try_for_each(|entry| match entry? {
                entry if entry.file_type()?.is_dir() => {
                    directories.push(directories[next_index].join(entry.file_name()));
                    Ok(())
                }
                entry => ignore_not_found(entry.remove_file()),
            })
        };
        ignore_not_found(delete_files())?;
        next_index += 1;
    }
    directories[1..].iter().rev().try_for_each(|directory| ignore_not_found(root.remove_dir(directory)))
}

/// The startd and a starter may delete the same directory concurrently.
fn ignore_not_found(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
