//! Round trips of files to a scratch directory and back. Shell scripts simulate the user and the job.

mod lost_outputs;
mod metadata;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use kuntur_classad::Ad;
use kuntur_model::transfer::{Stream, StreamChunk, UploadOutputs};
use kuntur_model::{JobId, RunId};
use kuntur_sandbox::{
    ArchiveError, Manifest, OutputSelection, OutputStaging, Sandbox, append_stream, send_complete_inputs, send_inputs,
};
use tempfile::TempDir;

const JOB: JobId = JobId { cluster: 1, proc: 0 };
const UPLOAD: UploadOutputs = UploadOutputs { run: RunId { job: JOB, attempt: 1 }, sequence_number: 0 };

/// A temporary directory with the submit directory `home`, `spool`, `scratch`, and an unrelated file `other/secret`.
struct Fixture {
    root: TempDir,
    job: Ad,
}

impl Fixture {
    fn new(files: &str, attributes: &str) -> Fixture {
        let root = TempDir::new().unwrap();
        run_shell(root.path(), &format!("mkdir home spool other; echo secret > other/secret; cd home; {files}"));
        let job: Ad = format!("[{attributes}]").parse().unwrap();
        Fixture { job: job.with("Iwd", root.path().join("home").to_str().unwrap()), root }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    fn create_staging(&self) -> OutputStaging {
        OutputStaging::new(JOB, &self.job, &self.path("spool"))
    }

    fn receive_inputs(&self) -> Result<Sandbox, String> {
        run_shell(self.root.path(), "rm -rf scratch; mkdir scratch");
        let manifest = Manifest::from_ad(&self.job);
        let mut archive = Vec::new();
        send_inputs(&manifest, &OutputStaging::get_saved_directory(&self.path("spool"), JOB, &self.job), &mut archive)
            .unwrap();
        let mut sandbox = Sandbox::new(manifest, &self.path("scratch"), &[]).unwrap();
        sandbox.receive_inputs(&mut &*archive).map_err(describe_error)?;
        sandbox.snapshot_inputs().unwrap();
        Ok(sandbox)
    }

    /// Runs `script` as the job. Returns the output archive and the error of its first omitted file.
    fn run_job(&self, script: &str, selection: OutputSelection) -> (Vec<u8>, String) {
        let sandbox = self.receive_inputs().unwrap();
        let mut archive = Vec::new();
        run_shell(&self.path("scratch"), script);
        let omission = sandbox.send_outputs(selection, &mut archive).unwrap().first_omission;
        (archive, omission.map_or_default(|error| error.reason))
    }

    /// Runs `script` as the job and commits its outputs. Returns the first error, or an empty string.
    fn run_and_commit(&self, script: &str, selection: OutputSelection) -> String {
        let (archive, omission) = self.run_job(script, selection);
        let staged = self.create_staging().stage(UPLOAD, &mut &*archive).map_err(describe_error);
        let commit = |()| {
            self.create_staging()
                .move_staged_files(UPLOAD, selection == OutputSelection::Results, &mut Default::default())
                .map_err(|error| error.reason)
        };
        staged.and_then(commit).err().unwrap_or(omission)
    }

    /// Returns the path and contents of each file in `directory`.
    fn list_files(&self, directory: &str) -> String {
        let list =
            r#"find . -type f | sort | while read -r f; do echo "${f#./}:" $(cat "$f"); done | sed 's/-0-[0-9]*//'"#;
        run_shell(&self.path(directory), list).lines().collect::<Vec<_>>().join(", ")
    }
}

fn run_shell(directory: &Path, script: &str) -> String {
    let script = format!(
        r#"umask 022; put() {{ for f; do mkdir -p "$(dirname "$f")"; basename "$f" > "$f"; done; }}; {script}"#
    );
    let output =
        Command::new("/bin/sh").args(["-ec", &script]).current_dir(directory).env("LC_ALL", "C").output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn describe_error(archive_error: ArchiveError) -> String {
    match archive_error {
        ArchiveError::File(error) => error.reason,
        ArchiveError::Machine(error) => format!("machine: {}", error.reason),
        ArchiveError::Stream(error) => format!("broken: {error}"),
    }
}

#[test]
fn inputs_arrive_under_the_names_that_the_job_expects() {
    #[rustfmt::skip]
    let cases = [
        ("put a d/b c", r#"TransferInput = " a , d/b,""#, "a: a, b: b"),
        ("put d/a d/s/b e/c e/s/f", r#"TransferInput = "d, e/""#, "c: c, d/a: a, d/s/b: b, s/f: f"),
        ("put d/a 'two words'", r#"TransferInput = "./d/a, two words, ../other/secret"; PreserveRelativePaths = true"#,
            "d/a: a, secret: secret, two words: two words"),
        ("put run in", r#"Cmd = "run"; In = "in"; TransferInput = "run, ./""#, "in: in, run: run"),
        ("put run in", r#"Cmd = "run"; TransferExecutable = false; In = "/dev/null""#, ""),
        ("ln -s ../other/secret a; ln -s ../other d", r#"TransferInput = "a, d""#, "a: secret, d/secret: secret"),
        ("put d/a d/.kuntur-staging-2.0-5/b", r#"TransferInput = "d""#, "d/a: a"),
    ];
    for (files, attributes, expected) in cases {
        let fixture = Fixture::new(files, attributes);
        fixture.receive_inputs().unwrap();
        assert_eq!(fixture.list_files("scratch"), expected, "{attributes}");
    }
}

#[test]
fn an_input_that_cannot_be_sent_is_named() {
    let cases = [
        ("put a", "a, gone", "gone\": No such file"),
        ("put d/a e/a", "d/a, e/a", "e/a\": another file would arrive under the same name"),
        ("mkfifo pipe", "pipe", "pipe\": it is neither a regular file nor a directory"),
        ("mkdir d; ln -s . d/one; ln -s . d/two", "d", "it is a symlink to a directory that contains it"),
        ("put a", "a/", "a/\": Not a directory"),
    ];
    for (files, inputs, expected) in cases {
        let error =
            Fixture::new(files, &format!("TransferInput = {inputs:?}")).receive_inputs().err().unwrap_or_default();
        assert!(error.contains(expected), "{inputs}: {error}");
    }
}

#[test]
fn outputs_are_delivered_to_their_remapped_destinations() {
    #[rustfmt::skip]
    let cases = [
        ("put d/same d/edit", r#"TransferInput = "d/""#, "echo EDIT > edit; put new sub/no; chmod +x same",
            "d/edit: edit, d/same: same, edit: EDIT, new: new"),
        ("", r#"TransferOutput = "a, s/b, t, u/""#, "put a no s/b t/c u/d", "a: a, b: b, d: d, t/c: c"),
        ("", r#"TransferOutput = "s/b"; PreserveRelativePaths = true"#, "put s/b s/no", "s/b: b"),
        ("", r#"TransferOutput = """#, "put no", ""),
        ("put t/old t/s/old", r#"TransferOutput = "t""#, "put t/s/new", "t/old: old, t/s/new: new, t/s/old: old"),
        ("mkdir r", r#"TransferOutputRemaps = "a = new/x; b=r; c = q/ ; d\\=e = f; g = /dev/null""#, "put a b c d=e g",
            "f: d=e, new/x: a, q/c: c, r/b: b"),
        ("", r#"TransferOutput = "s/a, t"; TransferOutputRemaps = "s/a = x; t = y""#, "put s/a t/b", "x: a, y/b: b"),
        ("mkdir l; put l/o", r#"Out = "l/o"; Err = "e""#, "put _condor_stdout _condor_stderr", "e: _condor_stderr, l/o: _condor_stdout"),
        ("", r#"Out = "o"; Err = "./o""#, "put _condor_stdout", "o: _condor_stdout"),
        ("put d/a; ln -s d/a o; ln -s d t", r#"Out = "o"; TransferOutput = "t""#, "put _condor_stdout t/b", "d/a: _condor_stdout, d/b: b"),
        ("", r#"Out = "o"; TransferOutputRemaps = "o = r""#, "put _condor_stdout", "r: _condor_stdout"),
        ("", r#"Out = "./o""#, "put o _condor_stdout", "o: o, o._condor_stdout: _condor_stdout"),
        ("", r#"TransferOutput = "p, q"; TransferOutputRemaps = "p = z; q = z""#, "put p q", "z: p, z.q: q"),
        ("echo events > log", r#"UserLog = "log""#, "put log", "log: events, log.log: log"),
        ("", "", "put s/a; ln -s s/a near; mkfifo pipe; ln -s nowhere loose", "near: a"),
    ];
    for (files, attributes, script, expected) in cases {
        let fixture = Fixture::new(files, attributes);
        assert_eq!(fixture.run_and_commit(script, OutputSelection::Results), "", "{attributes}");
        let inline_fixture = Fixture::new(files, attributes);
        let (archive, _) = inline_fixture.run_job(script, OutputSelection::Results);
        inline_fixture.create_staging().stage_and_move(UPLOAD, &archive, true, &mut Default::default()).unwrap();
        for fixture in [fixture, inline_fixture] {
            let files = ["home", "spool"].map(|directory| fixture.list_files(directory));
            assert_eq!(files, [expected, ""], "{attributes}");
        }
    }
}

#[test]
fn an_existing_entry_with_the_staged_name_of_a_stream_is_not_opened() {
    for command in ["ln -s ../other/secret", "ln ../other/secret", "mkdir"] {
        let fixture = Fixture::new("", r#"Out = "o""#);
        let pool_id = fixture.path("spool").metadata().unwrap().ino();
        run_shell(&fixture.path("home"), &format!("{command} .kuntur-staging-1.0-0-{pool_id}_condor_stdout"));
        let (archive, _) = fixture.run_job("put _condor_stdout", OutputSelection::Results);
        fixture.create_staging().stage_and_move(UPLOAD, &archive, true, &mut Default::default()).unwrap();
        let files = ["home", "other"].map(|directory| fixture.list_files(directory));
        assert_eq!(files, ["o: _condor_stdout", "secret: secret"], "{command}");
    }
}

#[test]
fn complete_inputs_are_sent_only_if_all_can_be_read() {
    for (files, expected) in [("put a b", true), ("put a", false), ("cd ..; rmdir home", false)] {
        let fixture = Fixture::new(files, r#"TransferInput = "a, b""#);
        let result =
            send_complete_inputs(&Manifest::from_ad(&fixture.job), &fixture.path("spool/1.0"), &mut Vec::new());
        assert_eq!(result.is_ok(), expected, "{files}");
    }
}

#[test]
fn no_path_or_symlink_escapes_the_sandbox() {
    let outside = "it is outside the scratch directory";
    #[rustfmt::skip]
    let cases = [
        ("", r#"Out = "o""#, r#"ln -s ../other/secret a; ln -s "$PWD/../other/secret" b; ln -s ../other/secret _condor_stdout"#, "", ""),
        ("", r#"TransferOutput = "../other/secret, a""#, "put a", outside, "a: a"),
        ("", r#"TransferOutput = "/etc/passwd""#, "", outside, ""),
        ("", r#"TransferOutput = "d""#, "put d/a; ln -s ../../other d/out", outside, "d/a: a"),
        ("ln -s ../other/secret a", "", "put a", "", "a: a"),
        ("mkdir d; ln -s ../../other d/out", r#"TransferOutput = "d""#, "put d/out/secret", "Not a directory",
            "d/.kuntur-staging-1.0/1.0.files/out/secret: secret"),
    ];
    for (files, attributes, script, error, expected) in cases {
        let fixture = Fixture::new(files, attributes);
        let actual_error = fixture.run_and_commit(script, OutputSelection::Results);
        assert!(
            actual_error.contains(error) && actual_error.is_empty() == error.is_empty(),
            "{script}: {actual_error}"
        );
        assert_eq!(
            (fixture.list_files("home"), fixture.list_files("other")),
            (expected.into(), "secret: secret".into()),
            "{script}"
        );
    }
}

#[test]
fn an_archive_holds_only_files_and_directories_within_its_sections() {
    use tar::EntryType::{Fifo, Link, Regular, Symlink};
    let names = ["files/../../other/secret", "/files/a", "a", "files//../a", "files/."].map(|name| (name, Regular));
    for (name, kind) in names.into_iter().chain([Symlink, Link, Fifo].map(|kind| ("files/a", kind))) {
        let fixture = Fixture::new("", "");
        let mut archive = tar::Builder::new(Vec::new());
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_entry_type(kind);
        header.set_size(0);
        header.set_cksum();
        archive.append(&header, std::io::empty()).unwrap();
        let error =
            describe_error(fixture.create_staging().stage(UPLOAD, &mut &*archive.into_inner().unwrap()).unwrap_err());
        assert!(error.contains("is not a file or directory within the sandbox"), "{name}: {error}");
        assert_eq!(fixture.list_files(""), "other/secret: secret");
    }
}

#[test]
fn an_archive_that_exceeds_a_limit_is_rejected_permanently() {
    use std::io::Read;

    use tar::EntryType::{Directory, GNULongLink, GNULongName, Regular, XHeader};
    let stage_invalid_entry = |name: &str, kind, size| {
        let fixture = Fixture::new("", "");
        let mut archive = tar::Builder::new(Vec::new());
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_size(size);
        archive.append_data(&mut header, name, std::io::empty()).unwrap();
        let mut endless = archive.get_ref().chain(std::io::repeat(b'a'));
        let error = describe_error(fixture.create_staging().stage(UPLOAD, &mut endless).unwrap_err());
        assert!(fixture.list_files("home").is_empty() && !error.starts_with("broken"), "{error}");
        error
    };
    for kind in [GNULongName, GNULongLink, XHeader] {
        assert!(stage_invalid_entry("files/a", kind, 1 << 40).contains("headers are longer than 64 KiB"), "{kind:?}");
    }
    assert!(stage_invalid_entry(&format!("files/{}", "a".repeat(4097)), Regular, 0).contains("longer than 4096 bytes"));
    assert!(
        stage_invalid_entry(&format!("files/{}", "a/".repeat(101)), Directory, 0)
            .contains("more than 100 directories deep")
    );
}

#[test]
fn an_output_that_exceeds_a_limit_is_reported_and_the_others_are_delivered() {
    let fixture = Fixture::new("", r#"TransferOutput = "d, a""#);
    let error = fixture.run_and_commit(&format!("put a {}b", "d/".repeat(100)), OutputSelection::Results);
    assert!(error.contains("d/b\": it is more than 100 directories deep"), "{error}");
    assert_eq!(fixture.list_files("home"), "a: a");
}

#[test]
fn no_output_is_visible_until_it_is_complete_and_committed() {
    let fixture = Fixture::new("echo old > a", r#"Out = "o""#);
    let (archive, _) = fixture.run_job("seq 1000 > a; put b _condor_stdout", OutputSelection::Results);
    // The archive closes with two blocks of zeros, after a block that begins with the end entry's four bytes.
    for length in (0..archive.len() - 3 * 512 + 4).rev().step_by(97) {
        assert!(
            matches!(fixture.create_staging().stage(UPLOAD, &mut &archive[..length]), Err(ArchiveError::Stream(_))),
            "{length}"
        );
        assert_eq!(std::fs::read_dir(fixture.path("home")).unwrap().count(), 1, "{length}");
    }
    fixture.create_staging().stage(UPLOAD, &mut &*archive).unwrap();
    assert_eq!(run_shell(&fixture.path("home"), "ls; cat a"), "a\nold\n");
    for _ in 0..2 {
        fixture.create_staging().move_staged_files(UPLOAD, false, &mut Default::default()).unwrap();
        assert_eq!(fixture.list_files("home"), "a: old, o: _condor_stdout");
    }
}

#[test]
fn checkpoint_files_reach_the_next_run_and_then_the_submit_directory() {
    for attributes in ["", r#"TransferOutput = "state, s/early, late""#] {
        let fixture =
            Fixture::new("put d/state", format!(r#"TransferInput = "d/state"; {attributes}"#).trim_end_matches("; "));
        fixture.run_and_commit("echo 1 >> state; put s/early; cp s/early .", OutputSelection::Checkpoint);
        fixture.run_and_commit("echo 2 >> state", OutputSelection::Checkpoint);
        assert_eq!(fixture.list_files("home"), "d/state: state");
        assert_eq!(fixture.run_and_commit("put late", OutputSelection::Results), "");
        assert_eq!(fixture.list_files("home"), "d/state: state, early: early, late: late, state: state 1 2");
        fixture.receive_inputs().unwrap();
        assert!(fixture.list_files("scratch").contains("state: state 1 2"), "a retry starts from what was saved");
        fixture.create_staging().remove_all();
        assert_eq!(fixture.list_files("spool"), "");
    }
}

#[test]
fn two_pools_can_stage_in_one_directory() {
    let fixture = Fixture::new("", "");
    let [first_pool, second_pool] =
        ["spool", "other"].map(|spool| OutputStaging::new(JOB, &fixture.job, &fixture.path(spool)));
    for (staging, script) in [(&first_pool, "put a"), (&second_pool, "put b")] {
        staging.stage(UPLOAD, &mut &*fixture.run_job(script, OutputSelection::Results).0).unwrap();
    }
    first_pool.move_staged_files(UPLOAD, true, &mut Default::default()).unwrap();
    assert_eq!(run_shell(&fixture.path("home"), "ls"), "a\n");
    second_pool.move_staged_files(UPLOAD, true, &mut Default::default()).unwrap();
    assert_eq!(fixture.list_files("home"), "a: a, b: b");
}

#[test]
fn only_an_empty_chunk_at_offset_0_truncates_a_streamed_file() {
    let fixture = Fixture::new("echo an earlier text > o", r#"Out = "o"; StreamOut = true"#);
    for (offset, text) in [(0, ""), (0, "one "), (4, ""), (4, "two"), (0, "one ")] {
        append_stream(&Manifest::from_ad(&fixture.job), Stream::Out, &StreamChunk { offset, bytes: text.into() })
            .unwrap();
    }
    assert_eq!(fixture.list_files("home"), "o: one two");
}
