//! The size limits of an archive. The sender and the receiver apply the same limits, so only a faulty sender is
//! rejected.

use std::cell::Cell;
use std::io::{self, Read};
use std::path::Path;

use kuntur_model::file_lists::MAX_ENTRIES;

const MAX_NAME_BYTES: usize = 4096;
/// Both ends keep every name in memory.
const MAX_TOTAL_NAME_BYTES: usize = 128 << 20;
const MAX_DEPTH: usize = 100;
/// The limit on all headers of one entry. The tar crate reads long names and pax records into memory.
const MAX_HEADER_BYTES: usize = 64 << 10;

/// The totals of an archive's entries so far.
#[derive(Default)]
pub struct ArchiveLimits {
    entry_count: usize,
    name_bytes: usize,
}

impl ArchiveLimits {
    /// Counts the entry `name`, and fails if it exceeds a limit.
    pub fn count_entry(&mut self, name: &Path) -> io::Result<()> {
        if name.as_os_str().len() > MAX_NAME_BYTES {
            return Err(io::Error::other(format!("its name is longer than {MAX_NAME_BYTES} bytes")));
        } else if name.components().count() > MAX_DEPTH {
            return Err(io::Error::other(format!("it is more than {MAX_DEPTH} directories deep")));
        }
        self.entry_count += 1;
        self.name_bytes += name.as_os_str().len();
        if self.is_exceeded() {
            let limit =
                format!("{MAX_ENTRIES} files and directories, with {} MiB of names", MAX_TOTAL_NAME_BYTES >> 20);
            return Err(io::Error::other(format!("a transfer may have {limit}; pack them into one file with tar")));
        }
        Ok(())
    }

    pub fn is_exceeded(&self) -> bool {
        self.entry_count > MAX_ENTRIES || self.name_bytes > MAX_TOTAL_NAME_BYTES
    }
}

/// The number of bytes that may still be read from a stream, or `None` while it is unbounded.
#[derive(Default)]
pub struct HeaderGuard(Cell<Option<usize>>);

impl HeaderGuard {
    pub fn wrap_reader<'a>(&'a self, stream: &'a mut dyn Read) -> impl Read + 'a {
        BoundedReader { stream, guard: self }
    }

    /// Runs `next_entry` with the stream limited to `MAX_HEADER_BYTES`, and fails if it reaches that limit.
    pub fn read_bounded<T>(&self, next_entry: impl FnOnce() -> T) -> io::Result<T> {
        self.0.set(Some(MAX_HEADER_BYTES));
        let entry = next_entry();
        if self.0.take() == Some(0) {
            return Err(io::Error::other(format!("an entry's headers are longer than {} KiB", MAX_HEADER_BYTES >> 10)));
        }
        Ok(entry)
    }
}

struct BoundedReader<'a> {
    stream: &'a mut dyn Read,
    guard: &'a HeaderGuard,
}

impl Read for BoundedReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(remaining_bytes) = self.guard.0.get() else { return self.stream.read(buffer) };
        let count = self.stream.take(remaining_bytes as u64).read(buffer)?;
        self.guard.0.set(Some(remaining_bytes - count));
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_bound_the_entry_count_and_the_total_name_length() {
        for (name, expected_count) in [("a".into(), MAX_ENTRIES), ("a".repeat(4096), MAX_TOTAL_NAME_BYTES / 4096)] {
            let mut limits = ArchiveLimits::default();
            assert_eq!((0..).position(|_| limits.count_entry(name.as_ref()).is_err()), Some(expected_count));
            assert!(limits.is_exceeded());
        }
    }
}
