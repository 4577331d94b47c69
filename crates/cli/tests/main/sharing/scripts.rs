//! Submitting to a shared pool with `curl`, as documented.

use kuntur_client::PoolDir;
use kuntur_protocol::Daemon;

use super::fixture::SharedPoolFixture;
use crate::harness::{ANA, BEN, assert_contains};
use crate::monitoring::CURL;

#[test]
#[ignore = "needs root"]
fn a_job_submitted_as_text_is_owned_by_the_caller() {
    let pool = SharedPoolFixture::new();
    let _manager = pool.start_manager();
    let _worker = pool.start_worker("w1", "");
    let request = |user: &str, lines: &str| {
        let text = format!("shell = id -un\nrequest_disk = 1M\noutput = who\n{lines}\nqueue");
        format!("-d '{}'", serde_json::json!({"folder": pool.path(user), "text": text}))
    };

    let socket = pool.path("pool/schedd.sock");
    let local_curl = format!("curl -sS --noproxy '*' --unix-socket {} http://localhost/jobs/submit", socket.display());
    assert_contains(&pool.run_ok(&format!("{local_curl} {}", request("ana", ""))), "root may not submit");
    assert_contains(
        &pool.run_ok(&format!("as ana {local_curl} {}", request("ana", "accounting_group = lab"))),
        "may not charge",
    );
    assert_contains(
        &pool.run_ok(&format!("as ana {local_curl} {}", request("ana", "include : /etc/passwd"))),
        "text:4: include: ",
    );
    assert_contains(&pool.run_ok(&format!("as ana {local_curl} {}", request("ana", ""))), r#""cluster":1,"#);

    pool.run_ok(&format!("kuntur invite user {BEN} | KUNTUR_DIR=laptop kuntur join"));
    pool.run_ok(
        "KUNTUR_DIR=laptop kuntur pass --schedd pool > kuntur.token; openssl x509 -in pool/schedd.pem > schedd.crt",
    );
    let port = PoolDir::new(pool.path("pool")).unwrap().read_address(Daemon::Schedd).unwrap().unwrap().port();
    let remote_curl =
        format!("{CURL} --cacert schedd.crt --connect-to ::127.0.0.1: https://schedd.kuntur.invalid:{port}");
    assert_contains(&pool.run_ok(&format!("{remote_curl}/jobs/submit {}", request("ben", ""))), r#""cluster":2,"#);

    pool.wait_until("kuntur history -af ExitCode", "0\n0\n");
    assert_eq!(pool.run_ok("cat ana/who ben/who"), format!("{ANA}\n{BEN}\n"));
}
