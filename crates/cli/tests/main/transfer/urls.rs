//! Input URLs, against mock servers on loopback.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc;

use super::submit;
use crate::harness::{TestDirectory, assert_contains, find_free_port, wait_until};

const SUCCESS: &str =
    "HTTP/1.1 200 OK\r\nContent-Length: 5\r\nLast-Modified: Thu, 01 Jan 1970 00:16:40 GMT\r\n\r\ndata\n";

/// Returns the server's address. `respond` gets a request's path, its header lines and the number of earlier requests
/// for that path.
fn start_server(respond: impl Fn(&str, &[String], usize) -> String + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let mut request_counts = HashMap::new();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let path = head[0].split([' ', '?']).nth(1).unwrap();
            let request_count = request_counts.entry(path.to_owned()).or_insert(0);
            _ = client.write_all(respond(path, &head, *request_count).as_bytes());
            *request_count += 1;
        }
    });
    address.to_string()
}

fn format_response(status: u16, header: &str) -> String {
    format!("HTTP/1.1 {status} X\r\n{header}\r\nContent-Length: 11\r\n\r\nerror page\n")
}

#[test]
#[ignore = "needs curl"]
fn a_transient_failure_is_retried_and_a_redirect_is_followed() {
    let address = start_server(|path, head, request_count| match (path, request_count) {
        ("/truncated", 0) => "HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\na longer first part".into(),
        ("/empty", 0) => String::new(),
        ("/busy", 0) => format_response(503, "Retry-After: 0"),
        ("/redirect", _) => format_response(302, "Location: /private"),
        ("/private", _) if !head.iter().any(|line| line.starts_with("Authorization")) => format_response(401, "A: b"),
        _ => SUCCESS.into(),
    });
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    let urls = ["truncated", "empty", "busy", "redirect"].map(|path| format!("http://ana:secret@{address}/{path}"));
    let script = "cat truncated empty busy redirect; stat -c %Y busy";
    submit(&directory, script, &format!("transfer_input_files = {}", urls.join(",")));
    directory.wait_until("kuntur history -af ExitCode", "0\n");
    assert_eq!(directory.read("out"), "data\ndata\ndata\ndata\n1000\n");
}

#[test]
#[ignore = "needs curl"]
fn a_response_that_is_not_the_file_holds_the_job_without_leaking_credentials() {
    let address = start_server(|path, _, _| match path {
        "/later" => format_response(503, "Retry-After: 3600"),
        "/cycle" => format_response(302, "Location: /cycle"),
        "/file" => format_response(302, "Location: file:///dev/null"),
        _ => format_response(path[1..].parse().unwrap(), "A: b"),
    });
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    let cases = [
        ("/300", "HTTP status 300"),
        ("/302", "HTTP status 302"),
        ("/202", "HTTP status 202"),
        ("/206", "HTTP status 206"),
        ("/404", "404"),
        ("/later", "a retry after 3600 s would exceed the limit"),
        ("/cycle", "more than 50 redirects"),
        ("/file", "curl: (1)"),
        ("", "does not end in a file name"),
    ];
    for (cluster, (path, expected)) in (1..).zip(cases) {
        submit(&directory, "", &format!("transfer_input_files = http://ana:secret@{address}{path}?signature=secret"));
        directory.wait_until(&format!("kuntur q {cluster} -af HoldReasonCode"), "13\n");
        let reason = directory.run_ok(&format!("kuntur q {cluster} -af HoldReason"));
        assert_contains(&reason, expected);
        assert!(!reason.contains("secret"), "{reason}");
    }
    directory.wait_until("grep -c '^012' log", &format!("{}\n", cases.len()));
    assert!(!directory.read("log").contains("secret"));
}

#[test]
#[ignore = "needs curl"]
fn a_url_is_not_on_the_command_line() {
    let (sender, command_lines) = mpsc::channel();
    let address = start_server(move |_, _, _| {
        let processes = std::fs::read_dir("/proc").unwrap().flatten();
        let all_lines = processes.filter_map(|process| std::fs::read_to_string(process.path().join("cmdline")).ok());
        sender.send(all_lines.filter(|line| line.starts_with("curl\0")).collect::<String>()).unwrap();
        SUCCESS.into()
    });
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    submit(&directory, "", &format!("transfer_input_files = http://ana:secret@{address}/data?signature=secret"));
    directory.wait_until("kuntur history -af ExitCode", "0\n");
    let command_lines = command_lines.recv().unwrap();
    assert!(!command_lines.is_empty() && !command_lines.contains("secret"), "{command_lines:?}");
}

#[test]
#[ignore = "needs curl and openssl"]
fn https_does_not_redirect_to_http() {
    let directory = TestDirectory::new();
    let port = find_free_port();
    let address = start_server(move |path, _, _| match path {
        "/upgrade" => format_response(302, &format!("Location: https://127.0.0.1:{port}/downgrade")),
        _ => SUCCESS.into(),
    });
    directory.write("downgrade", &format_response(302, &format!("Location: http://{address}/data?signature=secret")));
    directory.run_ok(
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=mock -addext subjectAltName=IP:127.0.0.1 -keyout key -out cert",
    );
    let _server =
        directory.start(&format!("openssl s_server -quiet -HTTP -accept 127.0.0.1:{port} -key key -cert cert"));
    wait_until(|| TcpStream::connect(("127.0.0.1", port)).is_ok(), true);
    let _pool = directory.start("env CURL_CA_BUNDLE=$PWD/cert kuntur pool --config pool.conf --log-level error");
    directory.wait_until_ready();
    submit(&directory, "", &format!("transfer_input_files = http://{address}/upgrade"));
    directory.wait_until("kuntur q -af HoldReasonCode", "13\n");
    assert_contains(&directory.run_ok("kuntur q -af HoldReason"), &format!("from https to http://{address}/data?***"));
}
