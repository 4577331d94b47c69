//! Sending a job's inputs from the schedd. The submitter chose their paths, so symlinks are followed.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use kuntur_model::transfer::TransferError;
use kuntur_model::{OFlags, open_user_file};
use nix::libc::ENOENT;

use crate::pack::Packer;
use crate::{Manifest, Section, describe_io_error};

/// Writes the archive of a job's inputs and of the files in `saved`. If a file cannot be read, the archive ends with
/// the error. After a transient error it is left truncated, so that the receiver retries.
pub fn send_inputs(manifest: &Manifest, saved: &Path, output: &mut dyn Write) -> io::Result<()> {
    let mut packer = Packer::new(output, &open_input);
    let transfer_error = add_inputs(&mut packer, manifest, saved)?;
    finish_archive(packer, transfer_error.as_ref())
}

/// Like [`send_inputs`], but fails if a file cannot be read.
pub fn send_complete_inputs(manifest: &Manifest, saved: &Path, output: &mut dyn Write) -> io::Result<()> {
    let mut packer = Packer::new(output, &open_input);
    match add_inputs(&mut packer, manifest, saved)? {
        Some(transfer_error) => Err(io::Error::other(transfer_error.reason)),
        None => packer.finish(None),
    }
}

/// Returns the error that invalidates the archive, if any.
fn add_inputs(packer: &mut Packer, manifest: &Manifest, saved: &Path) -> io::Result<Option<TransferError>> {
    if let Err(error) = manifest.iwd.join(".").metadata() {
        return Ok(Some(describe_io_error("use the initialdir", &manifest.iwd)(error)));
    }
    for item in manifest.executable.iter().chain(&manifest.stdin).chain(&manifest.inputs) {
        if packer.first_omission.is_none() {
            packer.add(Section::Files, &manifest.iwd.join(&item.source), &item.name)?;
        }
    }
    if saved.exists() {
        packer.add(Section::Saved, saved, Path::new(""))?;
    }
    Ok(packer.fatal_error.take().or(packer.first_omission.take()))
}

/// Writes an archive that contains only `transfer_error`.
pub fn send_input_error(transfer_error: &TransferError, output: &mut dyn Write) -> io::Result<()> {
    finish_archive(Packer::new(output, &open_input), Some(transfer_error))
}

fn finish_archive(packer: Packer, transfer_error: Option<&TransferError>) -> io::Result<()> {
    match transfer_error {
        Some(transfer_error) if transfer_error.is_transient() => Err(io::Error::other(transfer_error.reason.clone())),
        // A remote submitter can see a file that the schedd cannot.
        Some(TransferError { errno, reason }) if *errno == i64::from(ENOENT) => {
            packer.finish(Some(&TransferError { errno: *errno, reason: format!("{reason} on the schedd's host") }))
        }
        _ => packer.finish(transfer_error),
    }
}

fn open_input(path: &Path) -> io::Result<File> {
    open_user_file(path, OFlags::RDONLY)
}
