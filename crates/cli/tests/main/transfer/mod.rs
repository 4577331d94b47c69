//! File transfer.

mod outputs;
mod urls;

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use kuntur_client::{HttpTransport, PoolDir};
use kuntur_model::transfer::{Stream, UploadOutputs};
use kuntur_model::{JobId, RunId};
use kuntur_protocol::Daemon;
use kuntur_protocol::credentials::{Identity, Role};
use kuntur_protocol::transfer::{AppendStream, DownloadInputs};
use nix::sys::signal::Signal::{SIGKILL, SIGTERM};

use crate::harness::{TestDirectory, assert_contains, wait_until};

/// Submits `script` with file transfer. In it, `await NAME` waits for a file in the test directory.
fn submit(directory: &TestDirectory, script: &str, lines: &str) {
    let wait = format!(
        "for n in $(seq 1200); do [ -e '{}'$1 ] && return; sleep 0.05; done; exit 9",
        directory.path("").display()
    );
    directory.write("job.sh", &format!("#!/bin/sh\nawait() {{ {wait}; }}\n{script}\n"));
    let common_lines =
        "executable = job.sh\nshould_transfer_files = YES\nrequest_disk = 1M\noutput = out\nerror = err\nlog = log";
    directory.write("job.sub", &format!("{common_lines}\n{lines}\nqueue\n"));
    directory.run_ok("chmod +x job.sh; kuntur submit job.sub");
}

/// Starts a server that responds to `/data` with 200 and to other paths with 404. Returns its URL.
fn start_web_server() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let head: Vec<_> =
                BufReader::new(&client).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let status = if head[0].starts_with("GET /data") { "200 OK" } else { "404 Not Found" };
            write!(client, "HTTP/1.0 {status}\r\nContent-Length: 8\r\n\r\nfetched\n").unwrap();
        }
    });
    format!("http://{address}")
}

#[test]
#[ignore = "needs curl"]
fn files_go_to_a_machine_that_shares_no_file_system_and_leave_nothing_there() {
    let directory = TestDirectory::new();
    let url = start_web_server();
    let _pool = directory.start_pool();
    directory.run_ok("mkdir tree; seq 300000 > tree/large; echo typed > in");
    let lines = format!(
        "should_transfer_files = IF_NEEDED\n+FileSystemDomain = \"elsewhere\"\ninput = in\ntransfer_input_files = tree, {url}/data?key=1"
    );
    submit(&directory, r#"cat - data; cp tree/large copy; [ "$HOME" = "$PWD" ] && echo "$PWD" >&2"#, &lines);
    directory.wait_until("kuntur history -af ExitCode", "0\n");
    assert_eq!(
        directory.run_ok("cat out; cmp copy tree/large; test ! -e data; ls -A | grep staging || true"),
        "typed\nfetched\n"
    );
    wait_until(|| directory.path(directory.read("err").trim()).exists(), false);

    submit(&directory, "", &format!("transfer_input_files = {url}/absent?key=secret"));
    directory.wait_until("kuntur q -af HoldReasonCode HoldReasonSubCode", "13 22\n");
    assert_contains(&directory.run_ok("kuntur q -af HoldReason"), "/absent?***: curl: (22)");
}

#[test]
fn only_a_job_that_succeeded_is_held_for_a_missing_output() {
    let cases = [
        ("exit 3", "", "kuntur history -af ExitCode", "3\n", "some\n"),
        ("kill -9 $$", "", "kuntur history -af ExitSignal", "9\n", "some\n"),
        ("exit 3", "when_to_transfer_output = ON_SUCCESS", "kuntur history -af ExitCode", "3\n", ""),
        ("exit 0", "transfer_output_remaps = \"made = job.sh/made\"", "kuntur q -af HoldReasonCode", "12\n", ""),
        ("exit 0", "", "kuntur q -af HoldReasonCode HoldReasonSubCode", "12 2\n", "some\n"),
    ];
    for (last_command, lines, query, expected, expected_contents) in cases {
        let directory = TestDirectory::new();
        let _pool = directory.start_pool();
        submit(
            &directory,
            &format!("echo some > made; echo why >&2; {last_command}"),
            &format!("transfer_output_files = never, made\n{lines}"),
        );
        directory.wait_until(query, expected);
        assert_eq!(
            (directory.read("err"), directory.read("made")),
            ("why\n".into(), expected_contents.into()),
            "{last_command} {lines}"
        );
    }
}

#[test]
fn a_job_that_is_stopped_returns_what_it_printed_and_no_results() {
    for (stop, query, status) in [("rm", "history", "3\n"), ("hold", "q", "5\n")] {
        let directory = TestDirectory::new();
        let _pool = directory.start_pool();
        submit(&directory, "echo half > result; echo so far; echo oh >&2; await never", "");
        directory.wait_until("kuntur tail 1 -stderr", "so far\noh\n");
        assert_eq!(directory.run_ok("kuntur tail -maxbytes 4 1.0"), "far\n");
        directory.run_ok(&format!("kuntur {stop} 1"));
        directory.wait_until(&format!("kuntur {query} -af JobStatus"), status);
        directory.wait_until("cat out err result", "so far\noh\n");
        assert_contains(&directory.run_expecting_failure("kuntur tail 1"), "not running");
    }
}

#[test]
fn an_evicted_job_resumes_from_its_spooled_files() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    let script = "trap 'echo saved >> state; exit' TERM; echo run >> state; cat state; await go";
    submit(&directory, script, "when_to_transfer_output = ON_EXIT_OR_EVICT");
    directory.wait_until("kuntur tail 1", "run\n");
    directory.run_ok("kuntur vacate_job 1");
    directory.wait_until("kuntur tail 1", "run\nsaved\nrun\n");
    assert!(!directory.path("state").exists());
    directory.write("go", "");
    directory.wait_until("kuntur history -af ExitCode", "0\n");
    assert_eq!(directory.run_ok("cat state; ls -A pool/spool"), "run\nsaved\nrun\n");
}

#[test]
fn streams_and_outputs_survive_a_schedd_crash() {
    let directory = TestDirectory::new();
    let daemon = |name| directory.start(&format!("kuntur {name} --config pool.conf --log-level error"));
    let _negotiator = daemon("negotiator");
    let schedd = daemon("schedd");
    let _startd = daemon("startd");
    directory.wait_until_ready();
    directory.write("out", "an earlier and longer text\n");
    let done = directory.path("done");
    submit(
        &directory,
        &format!("echo early; await go; echo late | tee result; touch {done:?}"),
        "stream_output = true",
    );
    wait_until(|| directory.read("out"), "early\n".to_owned());
    schedd.stop(SIGKILL);
    directory.write("go", "");
    wait_until(|| done.exists(), true);
    let _schedd = daemon("schedd");
    directory.wait_until("kuntur history -af ExitCode NumJobStarts", "0 1\n");
    assert_eq!(directory.run_ok("cat out result"), "early\nlate\nlate\n");
}

#[test]
fn a_starting_schedd_deletes_the_staging_directory_of_a_removed_job() {
    let directory = TestDirectory::new();
    let pool = directory.start_pool();
    submit(&directory, "echo up; await never", "");
    directory.wait_until("kuntur tail 1", "up\n");
    directory.run_ok("kuntur rm 1");
    directory.wait_until("kuntur history -af JobStatus", "3\n");
    let staging = directory.run_ok("printf .kuntur-staging-1.0-$(kuntur history -af QDate)-$(stat -c %i pool/spool)");
    pool.stop(SIGTERM);
    directory.run_ok(&format!("mkdir -p {staging}/1.0.files"));
    let _pool = directory.start_pool();
    wait_until(|| directory.path(&staging).exists(), false);
}

#[test]
fn a_schedd_that_starts_deletes_only_the_output_indexes_of_finished_clusters() {
    let directory = TestDirectory::new();
    let pool = directory.start_pool();
    directory.write_submit_file("", "hold = true\nqueue 2");
    directory.run_ok("kuntur submit job.sub; kuntur submit job.sub; kuntur rm 1 2.0");
    let index_names = [1, 2]
        .map(|cluster| directory.run_ok(&format!("printf {cluster}-$(kuntur history {cluster}.0 -af QDate).outputs")));
    pool.stop(SIGTERM);
    directory.run_ok(&format!("cd pool/spool; mkdir {}", index_names.join(" ")));
    let _pool = directory.start_pool();
    directory.wait_until("ls pool/spool", &format!("{}\n", index_names[1]));
}

#[tokio::test]
async fn only_the_machine_that_has_the_run_can_access_its_files() {
    let directory = TestDirectory::new();
    directory.configure("STARTD_NAME = node");
    let _pool = directory.start_pool();
    submit(&directory, "echo up; await go", "");
    directory.wait_until("kuntur tail 1", "up\n");
    let pool_dir = PoolDir::new(directory.path("pool")).unwrap();
    let cases = [
        ("node", Role::Machine, 1, 200),
        ("node", Role::Machine, 2, 403),
        ("other", Role::Machine, 1, 403),
        ("node", Role::Admin, 1, 403),
    ];
    for (name, role, attempt, status) in cases {
        let token = pool_dir.load_key().unwrap().issue_self_token(&Identity { name: name.into(), role });
        let transport = HttpTransport::default();
        let schedd = pool_dir.get_daemon_address(Daemon::Schedd, &token).unwrap();
        let run = RunId { job: JobId { cluster: 1, proc: 0 }, attempt };
        let append = AppendStream { run, stream: Stream::Out, offset: 0 };
        assert_eq!(
            transport.post(&schedd, &DownloadInputs(run), "".into()).await.unwrap().status(),
            status,
            "{name} {attempt}"
        );
        assert_eq!(transport.post(&schedd, &append, "".into()).await.unwrap().status(), status, "{name} {attempt}");
        let uploaded =
            transport.post(&schedd, &UploadOutputs { run, sequence_number: 0 }, "".into()).await.unwrap().status();
        assert_eq!(uploaded == 403, status == 403, "{name} {attempt}");
    }
}
