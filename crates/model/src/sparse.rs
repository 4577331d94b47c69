//! Finding the data in a sparse file.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

/// Bounds the memory for one file. Any later holes are sent as zeros.
const MAX_EXTENT_COUNT: usize = 1 << 20;

/// Returns the byte ranges of `file` that hold data, or `None` if it has no hole.
pub fn find_extents(file: &File, metadata: &Metadata) -> io::Result<Option<Vec<Range<u64>>>> {
    let length = metadata.len();
    if !may_have_holes(metadata) || seek(file, SeekFrom::Hole(0)).is_ok_and(|offset| offset >= length) {
        return Ok(None);
    }
    let mut extents = Vec::new();
    let mut end = 0;
    while end < length {
        let start = match seek(file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => break,
            // The file system does not support `SEEK_DATA`.
            Err(Errno::INVAL) => return Ok(None),
            start => start?.min(length),
        };
        end = if extents.len() < MAX_EXTENT_COUNT { seek(file, SeekFrom::Hole(start))?.min(length) } else { length };
        extents.push(start..end);
    }
    Ok(Some(extents))
}

/// Returns the number of bytes that a transfer of the file at `path` writes, which excludes its holes.
pub fn count_data_bytes(path: &Path, metadata: &Metadata) -> u64 {
    let file = (metadata.is_file() && may_have_holes(metadata)).then(|| File::open(path).ok()).flatten();
    let extents = file.and_then(|file| find_extents(&file, metadata).ok()?);
    extents.map_or(metadata.len(), |extents| extents.iter().map(|extent| extent.end - extent.start).sum())
}

/// Copies `source` to the empty file `destination`, and keeps its holes.
pub fn copy_sparse_file(mut source: &File, mut destination: &File) -> io::Result<()> {
    let metadata = source.metadata()?;
    let Some(extents) = find_extents(source, &metadata)? else {
        // The search for holes moves the file offset.
        seek(source, SeekFrom::Start(0))?;
        return io::copy(&mut source, &mut destination).map(drop);
    };
    for extent in extents {
        seek(source, SeekFrom::Start(extent.start))?;
        seek(destination, SeekFrom::Start(extent.start))?;
        io::copy(&mut source.take(extent.end - extent.start), &mut destination)?;
    }
    destination.set_len(metadata.len())
}

fn may_have_holes(metadata: &Metadata) -> bool {
    metadata.blocks().saturating_mul(512) < metadata.len()
}
