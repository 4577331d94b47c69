//! Read access to a scratch directory that no path or symlink can escape.

use std::fs::File;
use std::io;
use std::path::{Component, Path, PathBuf};

use cap_std::fs::{Dir, Metadata, OpenOptions, OpenOptionsExt};
use nix::libc::{ELOOP, O_NOCTTY, O_NONBLOCK};

/// The kernel's limit for one path.
const MAX_SYMLINK_COUNT: u32 = 40;

pub struct ScratchDirectory {
    directory: Dir,
    /// The absolute paths under which the job can see the directory.
    pub aliases: Vec<PathBuf>,
}

impl ScratchDirectory {
    pub fn open(path: &Path) -> io::Result<ScratchDirectory> {
        let directory = Dir::open_ambient_dir(path, cap_std::ambient_authority())?;
        Ok(ScratchDirectory { directory, aliases: vec![path.to_owned(), path.canonicalize()?] })
    }

    pub fn list_names(&self) -> io::Result<Vec<PathBuf>> {
        self.directory.entries()?.map(|entry| Ok(entry?.file_name().into())).collect()
    }

    pub fn open_file(&self, path: &Path) -> io::Result<File> {
        let mut options = OpenOptions::new();
        options.read(true).custom_flags(O_NONBLOCK | O_NOCTTY);
        self.access_path(path, |path| Ok(self.directory.open_with(path, &options)?.into_std()))
    }

    pub fn get_metadata(&self, path: &Path) -> io::Result<Metadata> {
        self.access_path(path, |path| self.directory.metadata(path))
    }

    /// `Dir` rejects every absolute symlink, with an error that has no errno. The operation is then repeated on the
    /// resolved path, and still through `Dir`, so a symlink that changes in between cannot escape either.
    fn access_path<T>(&self, path: &Path, operation: impl Fn(&Path) -> io::Result<T>) -> io::Result<T> {
        match operation(path) {
            Err(error) if error.raw_os_error().is_none() => {
                operation(&Path::new(".").join(self.resolve_path(PathBuf::new(), path, &mut 0)?))
            }
            result => result,
        }
    }

    /// Appends `path` to `resolved`, which is relative to the scratch directory, and expands all symlinks in it.
    fn resolve_path(&self, mut resolved: PathBuf, mut path: &Path, symlink_count: &mut u32) -> io::Result<PathBuf> {
        let create_escape_error = || io::Error::other("it is outside the scratch directory");
        if path.is_absolute() {
            path =
                self.aliases.iter().find_map(|alias| path.strip_prefix(alias).ok()).ok_or_else(create_escape_error)?;
            resolved.clear();
        }
        for component in path.components().filter(|component| *component != Component::CurDir) {
            let next = resolved.join(component);
            if component == Component::ParentDir {
                resolved.pop().ok_or_else(create_escape_error)?;
            } else if !self.directory.symlink_metadata(&next)?.is_symlink() {
                resolved = next;
            } else if *symlink_count == MAX_SYMLINK_COUNT {
                return Err(io::Error::from_raw_os_error(ELOOP));
            } else {
                *symlink_count += 1;
                resolved = self.resolve_path(resolved, &self.directory.read_link_contents(next)?, symlink_count)?;
            }
        }
        Ok(resolved)
    }
}
