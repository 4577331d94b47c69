//! Extracts the input as an input archive and as an output archive, and checks that no file is created outside the
//! destination.

#![no_main]

use std::fs;
use std::path::Path;

use kuntur_classad::Ad;
use kuntur_model::transfer::UploadOutputs;
use kuntur_model::{JobId, RunId};
use kuntur_sandbox::{CommitReport, Manifest, OutputSelection, OutputStaging, Sandbox};

const DIRECTORIES: [&str; 3] = ["/pool/home", "/pool/scratch", "/pool/spool"];
const BLOCK_BYTES: usize = 512;

libfuzzer_sys::fuzz_target!(init: kuntur_fuzz::enter_chroot(), |input: &[u8]| {
    let [home, scratch, spool] = DIRECTORIES;
    DIRECTORIES.iter().try_for_each(fs::create_dir_all).unwrap();
    let archive = fix_checksums(input);
    let root_entry_count = count_entries("/");
    let job = Ad::new().with("Iwd", home).with("Out", "out").with("TransferOutputRemaps", "a = b; c = d/; e = b");

    let mut sandbox = Sandbox::new(Manifest::from_ad(&job.clone().with("TransferOutput", ".")), scratch.as_ref(), &[]).unwrap();
    if sandbox.receive_inputs(&mut &*archive).is_ok() {
        sandbox.send_outputs(OutputSelection::Results, &mut std::io::sink()).unwrap();
    }
    let upload = UploadOutputs { run: RunId { job: JobId { cluster: 1, proc: 0 }, attempt: 1 }, sequence_number: 0 };
    let staging = OutputStaging::new(upload.run.job, &job, spool.as_ref());
    if staging.stage(upload, &mut &*archive).is_ok() {
        _ = staging.move_staged_files(upload, true, &mut CommitReport::default());
    }

    assert_eq!((count_entries("/"), count_entries("/pool")), (root_entry_count, DIRECTORIES.len()));
    fs::remove_dir_all("/pool").unwrap();
});

/// Recomputes the tar header checksums, which random mutations would almost always invalidate.
fn fix_checksums(input: &[u8]) -> Vec<u8> {
    let mut archive = input.to_vec();
    for block in archive.as_chunks_mut::<BLOCK_BYTES>().0.iter_mut().filter(|block| block[257..].starts_with(b"ustar"))
    {
        let mut header = tar::Header::from_byte_slice(block).clone();
        header.set_cksum();
        block.copy_from_slice(header.as_bytes());
    }
    archive
}

fn count_entries(directory: impl AsRef<Path>) -> usize {
    fs::read_dir(directory).unwrap().count()
}
