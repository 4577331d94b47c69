//! Reads a file of ads, which may be HTCondor's history file.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use kuntur_classad::{Ad, read_ads};

/// The prefix of the line that follows each ad in HTCondor's history file.
const BANNER: &[u8] = b"***";
const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];

pub struct ScanSummary {
    /// True for HTCondor's history file.
    has_banners: bool,
    /// True if the last line is incomplete, or the last ad of a history file has no banner.
    pub is_truncated: bool,
}

/// Replaces each banner with the blank line that separates ads.
struct BannerFilter {
    input: BufReader<File>,
    line: Cursor<Vec<u8>>,
    summary: ScanSummary,
}

impl Read for BannerFilter {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.line.fill_buf()?.is_empty() {
            self.line.set_position(0);
            let line = self.line.get_mut();
            line.clear();
            self.input.read_until(b'\n', line)?;
            if line.starts_with(BANNER) {
                self.summary = ScanSummary { has_banners: true, is_truncated: false };
                *line = b"\n".into();
            } else if let Some(last_byte) = line.trim_ascii_end().last() {
                let is_complete = line.ends_with(b"\n") || b"]}".contains(last_byte);
                self.summary.is_truncated = self.summary.has_banners || !is_complete;
            }
        }
        self.line.read(buffer)
    }
}

/// Calls `visit` for each ad in the file at `path`, in the file's order.
pub fn scan_ads(path: &Path, mut visit: impl FnMut(Ad) -> Result<()>) -> Result<ScanSummary> {
    let mut scan = || {
        let mut input = BufReader::new(File::open(path)?);
        ensure!(!input.fill_buf()?.starts_with(GZIP_MAGIC), "it is compressed; unpack it with gunzip");
        let summary = ScanSummary { has_banners: false, is_truncated: false };
        let mut filter = BannerFilter { input, line: Cursor::default(), summary };
        for (ad, number) in read_ads(BufReader::new(&mut filter)).zip(1u64..) {
            visit(ad?).with_context(|| format!("ad {number}"))?;
        }
        Ok(filter.summary)
    };
    scan().with_context(|| format!("cannot read {}", path.display()))
}

/// Reads all ads in `path`. HTCondor's history file is oldest first, and the output of `history` is newest first.
pub fn read_newest_first(path: &Path) -> Result<Vec<Ad>> {
    let mut ads = Vec::new();
    let summary = scan_ads(path, |ad| {
        ads.push(ad);
        Ok(())
    })?;
    if summary.has_banners {
        ads.reverse();
    }
    Ok(ads)
}
