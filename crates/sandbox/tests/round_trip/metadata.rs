//! Modes, modification times, holes and symlinks.

use std::os::unix::fs::MetadataExt;

use kuntur_model::transfer::{Stream, StreamChunk};
use kuntur_sandbox::{Manifest, OutputSelection, append_stream};

use crate::{Fixture, UPLOAD, run_shell};

fn list_modes(fixture: &Fixture, directory: &str) -> String {
    let listing = run_shell(&fixture.path(directory), "find . -mindepth 1 -printf '%P %m\\n' | sort");
    listing.lines().collect::<Vec<_>>().join(", ")
}

#[test]
fn an_output_is_no_more_accessible_than_the_job_or_its_user_made_it() {
    let private_directory = "put d/a; chmod 700 d";
    #[rustfmt::skip]
    let cases = [
        (0o022, "", "d", private_directory, "d 700, d/a 644"),
        (0o022, "", "d/", private_directory, "a 600"),
        (0o022, "", "d/a", private_directory, "a 600"),
        (0o022, "mkdir d", "d", private_directory, "d 755, d/a 600"),
        (0o022, "mkdir -p e/d", "e", "put e/d/a e/b; chmod 750 e/d", "e 755, e/b 644, e/d 755, e/d/a 640"),
        (0o022, "put a b c; chmod 600 a; chmod 640 b", "a, b, c", "put a b c; chmod 755 b; chmod 600 c", "a 600, b 750, c 600"),
        (0o077, "", "d", "put d/a", "d 700, d/a 600"),
        (0o002, "", "d", "umask 0; put d/a", "d 775, d/a 664"),
        (0o022, "", "a", "put a; chmod 4755 a", "a 755"),
    ];
    for (umask, files, outputs, script, expected) in cases {
        let fixture = Fixture::new(files, &format!("JobUmask = {umask}; TransferOutput = {outputs:?}"));
        assert_eq!(fixture.run_and_commit(script, OutputSelection::Results), "");
        assert_eq!(list_modes(&fixture, "home"), expected, "{umask:o} {files} {outputs}");
    }
    let fixture = Fixture::new("", r#"JobUmask = 18; TransferOutput = "d/a"; PreserveRelativePaths = true"#);
    fixture.run_and_commit(private_directory, OutputSelection::Results);
    assert_eq!(list_modes(&fixture, "home"), "d 700, d/a 600");
}

#[test]
fn streams_and_remap_directories_get_the_umask_and_staging_is_private() {
    let attributes = r#"JobUmask = 23; Out = "o"; StreamOut = true; Err = "e"; TransferOutputRemaps = "a = r/a""#;
    let fixture = Fixture::new("", attributes);
    append_stream(&Manifest::from_ad(&fixture.job), Stream::Out, &StreamChunk::default()).unwrap();
    fixture
        .create_staging()
        .stage(UPLOAD, &mut &*fixture.run_job("put a _condor_stderr", OutputSelection::Results).0)
        .unwrap();
    assert_eq!(run_shell(&fixture.path("home"), "stat -c %a .kuntur-* r/.kuntur-*"), "700\n700\n");
    fixture.create_staging().move_staged_files(UPLOAD, true, &mut Default::default()).unwrap();
    assert_eq!(list_modes(&fixture, "home"), "e 640, o 640, r 750, r/a 640");
}

#[test]
fn inputs_and_saved_files_keep_their_modes() {
    let files = "put run d/a b; chmod 600 run; chmod 750 d; chmod 664 d/a";
    let fixture = Fixture::new(files, r#"Cmd = "run"; TransferInput = "d, b""#);
    fixture.run_and_commit("echo more >> b; chmod 600 b", OutputSelection::Checkpoint);
    assert_eq!(list_modes(&fixture, "spool"), "1.0 700, 1.0/b 600");
    fixture.receive_inputs().unwrap();
    assert_eq!(list_modes(&fixture, "scratch"), "b 600, d 750, d/a 664, run 700");
}

#[test]
#[ignore = "needs root"]
fn a_replaced_output_keeps_its_group() {
    let fixture = Fixture::new("put a; chgrp 4242 a; chmod 640 a", "");
    fixture.run_and_commit("put a", OutputSelection::Results);
    assert_eq!(run_shell(&fixture.path("home"), "stat -c '%g %a' a"), "4242 640\n");
}

#[test]
fn modification_times_survive_both_directions() {
    let timestamp_script = "touch -d @1000.000000002 a; touch -d @1000.000000001 d/b; touch -d @-5.5 d";
    let list_times = |fixture: &Fixture, directory| run_shell(&fixture.path(directory), "stat -c %y a d/b d");
    let fixture = Fixture::new(&format!("put a d/b; {timestamp_script}"), r#"TransferInput = "a, d""#);
    fixture.receive_inputs().unwrap();
    assert_eq!(list_times(&fixture, "scratch"), list_times(&fixture, "home"));

    let fixture = Fixture::new("", r#"TransferOutput = "a, d""#);
    fixture.run_and_commit(&format!("put a d/b; {timestamp_script}"), OutputSelection::Results);
    assert_eq!(list_times(&fixture, "home"), list_times(&fixture, "scratch"));
}

#[test]
fn a_write_of_the_same_size_to_a_new_input_is_detected() {
    let fixture = Fixture::new("mkdir d", r#"TransferInput = "d/a""#);
    std::fs::write(fixture.path("home/d/a"), "old").unwrap();
    fixture.run_and_commit("printf new > a", OutputSelection::Results);
    assert_eq!(fixture.list_files("home"), "a: new, d/a: old");
}

#[test]
fn sparse_files_keep_their_holes() {
    let sparse_file_script = "truncate -s 1M a; seq 100000 >> a; truncate -s 9M a; echo last >> a; truncate -s 16M a";
    let fixture =
        Fixture::new(&format!("{sparse_file_script}; mkdir d; mv a d; truncate -s 1T d/b"), r#"TransferInput = "d/""#);
    let (archive, _) = fixture.run_job("touch a b", OutputSelection::Results);
    assert!(archive.len() < 1 << 20, "{}", archive.len());
    fixture.create_staging().stage(UPLOAD, &mut &*archive).unwrap();
    fixture.create_staging().move_staged_files(UPLOAD, true, &mut Default::default()).unwrap();
    run_shell(&fixture.path("home"), "cmp a d/a");
    for (path, expected_length) in [("scratch/a", 16 << 20), ("home/a", 16 << 20), ("home/b", 1 << 40)] {
        let metadata = fixture.path(path).metadata().unwrap();
        assert_eq!((metadata.len(), metadata.blocks() * 512 < 1 << 20), (expected_length, true), "{path}");
    }
}

#[test]
fn symlinks_that_stay_inside_the_scratch_directory_are_followed() {
    #[rustfmt::skip]
    let cases = [
        ("", r#"put s/a; ln -s "$PWD/s/a" b"#, "b: a"),
        (r#"TransferOutput = "d""#, r#"put d/s/a; ln -s "$PWD/d/s" d/t; ln -s t/../s/a d/b"#, "d/b: a, d/s/a: a, d/t/a: a"),
        (r#"TransferOutput = "d""#, r#"put d/a; ln -s "$PWD/d" d/cycle; ln -s "$PWD/missing" d/dangling"#, "d/a: a"),
        ("", r#"ln -s "$PWD/../other/secret" a; ln -s "${PWD}2/a" b; ln -s "$PWD/c" c"#, ""),
    ];
    for (attributes, script, expected) in cases {
        let fixture = Fixture::new("", attributes);
        assert_eq!(
            (fixture.run_and_commit(script, OutputSelection::Results), fixture.list_files("home")),
            ("".into(), expected.into()),
            "{script}"
        );
    }
}

#[test]
fn a_symlink_through_a_containers_mount_point_is_followed() {
    let fixture = Fixture::new("", r#"TransferOutput = "b""#);
    let mut archive = Vec::new();
    let mut sandbox = fixture.receive_inputs().unwrap();
    sandbox.add_alias("/srv".as_ref());
    run_shell(&fixture.path("scratch"), "put a; ln -s /srv/a b");
    let summary = sandbox.send_outputs(OutputSelection::Results, &mut archive).unwrap();
    assert_eq!((summary.byte_count, summary.first_omission), (2, None));
}

/// Encodes `(tag, permissions, id)` entries in the kernel's xattr format.
fn encode_acl(entries: &[(u16, u16, u32)]) -> Vec<u8> {
    let encode_entry = |(tag, permissions, id): &(u16, u16, u32)| {
        [&tag.to_le_bytes()[..], &permissions.to_le_bytes(), &id.to_le_bytes()].concat()
    };
    2u32.to_le_bytes().into_iter().chain(entries.iter().flat_map(encode_entry)).collect()
}

#[test]
#[ignore = "needs a file system with POSIX ACLs"]
fn access_and_default_acls_still_restrict_outputs() {
    use rustix::fs::{XattrFlags, getxattr, setxattr};
    let (owner, user, group, mask, other, no_id) = (1, 2, 4, 16, 32, u32::MAX);
    let access_acl =
        encode_acl(&[(owner, 6, no_id), (user, 4, 4242), (group, 0, no_id), (mask, 4, no_id), (other, 0, no_id)]);
    let default_acl = encode_acl(&[(owner, 7, no_id), (group, 5, no_id), (other, 0, no_id)]);
    let fixture = Fixture::new("put a", "JobUmask = 0");
    setxattr(fixture.path("home/a"), "system.posix_acl_access", &access_acl, XattrFlags::empty()).unwrap();
    setxattr(fixture.path("home"), "system.posix_acl_default", &default_acl, XattrFlags::empty()).unwrap();
    fixture.run_and_commit("umask 0; echo new > a; put b", OutputSelection::Results);
    assert_eq!(
        (fixture.list_files("home"), list_modes(&fixture, "home")),
        ("a: new, b: b".into(), "a 640, b 640".into())
    );
    let mut acl = [0; 64];
    let length = getxattr(fixture.path("home/a"), "system.posix_acl_access", &mut acl).unwrap();
    assert_eq!(acl[..length], access_acl);
}
