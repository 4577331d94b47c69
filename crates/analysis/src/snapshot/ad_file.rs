//! Reads a file of ads. A large file in the long form is parsed by several threads.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::num::NonZero;
use std::path::Path;
use std::thread;

use anyhow::{Context, Result};
use kuntur_classad::{Ad, read_ads};

/// The output of `condor_q -global` when there are no jobs.
const NO_JOBS: &[u8] = b"All queues are empty";
const BUFFER_BYTES: usize = 1 << 16;
/// Each thread has its own parser caches, which cost more than a smaller part saves.
const MIN_BYTES_PER_THREAD: u64 = 16 << 20;

pub fn read_file(path: &Path) -> Result<Vec<Ad>> {
    let read = || {
        let mut file = BufReader::with_capacity(BUFFER_BYTES, File::open(path)?);
        let size = file.get_ref().metadata()?.len();
        let start = file.fill_buf()?.trim_ascii();
        if start == NO_JOBS {
            return Ok(Vec::new());
        }
        let is_long_form = start.first().is_some_and(u8::is_ascii_alphabetic) || start.starts_with(b"--");
        let thread_count =
            (size / MIN_BYTES_PER_THREAD).min(thread::available_parallelism().map_or(1, NonZero::get) as u64);
        // An error's line number is relative to its part, so a file with an error is read again as a whole.
        if is_long_form
            && thread_count > 1
            && let Ok(ads) = read_in_parallel(path, size, thread_count)
        {
            return Ok(ads);
        }
        anyhow::Ok(read_ads(file).collect::<Result<_, _>>()?)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

fn read_in_parallel(path: &Path, size: u64, thread_count: u64) -> Result<Vec<Ad>> {
    let read_part = |index: u64| -> Result<Vec<Ad>> {
        let mut file = BufReader::with_capacity(BUFFER_BYTES, File::open(path)?);
        let end = seek_to_next_ad(&mut file, size * (index + 1) / thread_count)?;
        let start = seek_to_next_ad(&mut file, size * index / thread_count)?;
        Ok(read_ads(file.take(end.saturating_sub(start))).collect::<Result<_, _>>()?)
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (1..thread_count).map(|index| scope.spawn(move || read_part(index))).collect();
        let mut ads = read_part(0)?;
        for thread in threads {
            ads.append(&mut thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
        }
        Ok(ads)
    })
}

/// Moves `file` to the start of an ad at or after `offset`, or else to its end. Returns the new position.
fn seek_to_next_ad(file: &mut BufReader<File>, offset: u64) -> Result<u64> {
    file.seek(SeekFrom::Start(offset))?;
    if offset > 0 {
        file.skip_until(b'\n')?;
        let mut line = Vec::new();
        while file.read_until(b'\n', &mut line)? > 0 && !line.trim_ascii().is_empty() {
            line.clear();
        }
    }
    Ok(file.stream_position()?)
}
