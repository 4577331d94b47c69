//! Keeps the jobs of one cluster, or the members of one gang, from overwriting each other's outputs.
//!
//! An index in the spool records which of them first delivered to each path. The others deliver to that path with a
//! suffix. The index is a directory of 256 append-only buckets, so that a delivery reads only a small part of it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use kuntur_classad::Ad;
use kuntur_model::transfer::TransferError;
use kuntur_model::{Gang, JobId, Umask, attr, get_node_number};
use ring::digest::{SHA256, digest};

use crate::{describe_io_error, describe_spool_error};

/// A record is part of a path's SHA-256, and then the little-endian `u32` of its writer. The last one for a path counts.
const KEY_BYTES: usize = 12;
const RECORD_BYTES: usize = KEY_BYTES + 4;
/// A writer is a job's `ProcId`, or a gang member's node number with this bit set.
const NODE_BIT: u32 = 1 << 31;
const NODE_0: u32 = NODE_BIT;
/// Linux's `NAME_MAX`.
const MAX_NAME_BYTES: usize = 255;

pub struct OutputIndex {
    directory: PathBuf,
    job: JobId,
    writer: u32,
}

#[derive(Default)]
struct Bucket {
    writers: HashMap<[u8; KEY_BYTES], u32>,
    new_records: Vec<u8>,
}

impl OutputIndex {
    /// Returns true if `job` is a gang, or shares its cluster with other jobs.
    pub fn is_needed(job: &Ad) -> bool {
        Gang::is_gang_job(job) || job.int("TotalSubmitProcs") > Some(1)
    }

    pub fn new(id: JobId, job: &Ad, spool: &Path) -> OutputIndex {
        let name = format!("{}-{}.outputs", id.cluster, job.int(&*attr::Q_DATE).unwrap_or(0));
        let writer = get_node_number(job).map_or(id.proc, |node| node as u32 | NODE_BIT);
        OutputIndex { directory: spool.join(name), job: id, writer }
    }

    pub fn remove_directory(&self) {
        _ = fs::remove_dir_all(&self.directory);
    }

    /// Renames each file under `staged` whose path under `destination` belongs to another writer, and adds the new
    /// paths to `renamed`. The caller keeps the returned lock until it has moved the files.
    pub(crate) fn resolve_collisions(
        &self,
        staged: &Path,
        destination: &Path,
        renamed: &mut Vec<PathBuf>,
    ) -> Result<Option<File>, TransferError> {
        let lock_index = || {
            Umask::PRIVATE.create_directories(&self.directory, 0o700)?;
            // On NFS an exclusive lock needs a descriptor that is open for writing.
            let lock = File::create(self.directory.join("lock"))?;
            lock.lock().map(|()| lock)
        };
        let lock = lock_index().map_err(describe_spool_error(&self.directory))?;
        let mut buckets = HashMap::new();
        self.claim_tree(staged, destination, &mut buckets, renamed)?;
        for (path, bucket) in buckets.iter().filter(|(_, bucket)| !bucket.new_records.is_empty()) {
            let file = File::options().append(true).create(true).open(path);
            file.and_then(|mut file| file.write_all(&bucket.new_records)).map_err(describe_spool_error(path))?;
        }
        // Only in a gang can another writer move a delivered file.
        Ok((self.writer & NODE_BIT != 0).then_some(lock))
    }

    fn claim_tree(
        &self,
        staged: &Path,
        destination: &Path,
        buckets: &mut HashMap<PathBuf, Bucket>,
        renamed: &mut Vec<PathBuf>,
    ) -> Result<(), TransferError> {
        let entries = fs::read_dir(staged).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        for entry in entries.map_err(describe_io_error("list", staged))? {
            let source = entry.path();
            let path = destination.join(entry.file_name());
            if entry.file_type().map_err(describe_io_error("stat", &source))?.is_dir() {
                self.claim_tree(&source, &path, buckets, renamed)?;
                continue;
            }
            match self.claim_path(&path, buckets).map_err(describe_spool_error(&self.directory))? {
                previous_writer if previous_writer == self.writer => {}
                previous_writer if self.has_priority_over(previous_writer) => {
                    let new_path = self.add_suffix(&path, previous_writer);
                    match fs::rename(&path, &new_path) {
                        Err(error) if error.kind() == ErrorKind::NotFound => {}
                        result => renamed.push(result.map(|()| new_path).map_err(describe_io_error("rename", &path))?),
                    }
                }
                _ => {
                    fs::rename(&source, self.add_suffix(&source, self.writer))
                        .map_err(describe_io_error("rename", &source))?;
                    renamed.push(self.add_suffix(&path, self.writer));
                }
            }
        }
        Ok(())
    }

    /// Returns the previous writer of `path`, or `self.writer` if it has none.
    fn claim_path(&self, path: &Path, buckets: &mut HashMap<PathBuf, Bucket>) -> io::Result<u32> {
        let hash = digest(&SHA256, path.as_os_str().as_encoded_bytes());
        let [bucket_number, key @ ..] =
            *hash.as_ref().first_chunk::<{ KEY_BYTES + 1 }>().expect("SHA-256 has 32 bytes");
        let bucket = match buckets.entry(self.directory.join(bucket_number.to_string())) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let bucket = read_bucket(entry.key())?;
                entry.insert(bucket)
            }
        };
        let previous_writer = bucket.writers.get(&key).copied();
        if previous_writer.is_none_or(|previous_writer| self.has_priority_over(previous_writer)) {
            bucket.new_records.extend(key.into_iter().chain(self.writer.to_le_bytes()));
        }
        Ok(previous_writer.unwrap_or(self.writer))
    }

    /// Node 0's file gets the plain name, whichever member exits first.
    fn has_priority_over(&self, other_writer: u32) -> bool {
        self.writer == NODE_0 && other_writer > NODE_0
    }

    /// If the name would exceed `MAX_NAME_BYTES`, a hash of it replaces its end.
    fn add_suffix(&self, path: &Path, writer: u32) -> PathBuf {
        let mut suffix = match writer & NODE_BIT {
            0 => format!(".job-{}", self.job),
            _ => format!(".job-{}.node-{}", self.job, writer & !NODE_BIT),
        };
        let mut name = path.file_name().unwrap_or_default().as_bytes();
        if name.len() + suffix.len() > MAX_NAME_BYTES {
            let hash = *digest(&SHA256, name).as_ref().first_chunk().expect("SHA-256 has 32 bytes");
            suffix = format!("~{:016x}{suffix}", u64::from_be_bytes(hash));
            let length = MAX_NAME_BYTES - suffix.len();
            name = &name[..str::from_utf8(name).map_or(length, |text| text.floor_char_boundary(length))];
        }
        path.with_file_name(OsStr::from_bytes(&[name, suffix.as_bytes()].concat()))
    }
}

fn read_bucket(path: &Path) -> io::Result<Bucket> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        bytes => bytes?,
    };
    let parse_record = |&[key @ .., a, b, c, d]: &[u8; RECORD_BYTES]| (key, u32::from_le_bytes([a, b, c, d]));
    Ok(Bucket { writers: bytes.as_chunks().0.iter().map(parse_record).collect(), new_records: Vec::new() })
}
