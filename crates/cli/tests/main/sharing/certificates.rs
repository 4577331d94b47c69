//! A site's certificate chain: what join tokens pin, renewals, and expiry.

use nix::sys::signal::Signal::SIGTERM;

use super::fixture::SharedPoolFixture;
use crate::harness::assert_contains;

/// Writes `NAME.key` and `NAME.pem`. The certificate `host` is for 127.0.0.1, and any other is an authority's.
fn issue_certificate(pool: &SharedPoolFixture, name: &str, issuer: &str) {
    pool.run_ok(&format_issue_command(name, issuer));
}

fn format_issue_command(name: &str, issuer: &str) -> String {
    let extensions = match name {
        "host" => "-addext basicConstraints=CA:false -addext subjectAltName=IP:127.0.0.1 -days 90",
        _ => "-days 3650",
    };
    let issuer = if issuer.is_empty() { String::new() } else { format!("-CA {issuer}.pem -CAkey {issuer}.key") };
    format!(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} {issuer} {extensions} \
         -keyout {name}.key -out {name}.pem"
    )
}

fn create_fixture() -> SharedPoolFixture {
    let pool = SharedPoolFixture::new();
    for (name, issuer) in [("root", ""), ("first", "root"), ("second", "root"), ("host", "first")] {
        issue_certificate(&pool, name, issuer);
    }
    let [chain, key] = ["chain.pem", "host.key"].map(|name| pool.path(name).display().to_string());
    pool.configure(&format!("TLS_CERTIFICATE_FILE = {chain}\nTLS_KEY_FILE = {key}"));
    pool
}

#[test]
#[ignore = "needs root and OpenSSL"]
fn the_root_is_pinned_so_a_renewal_may_change_the_intermediate() {
    let pool = create_fixture();
    for (files, missing_issuer) in [("host.pem", "CN=first"), ("host.pem first.pem", "CN=root")] {
        pool.run_ok(&format!("cat {files} > chain.pem"));
        let error = pool.run_expecting_failure("on pool kuntur manager");
        assert_contains(&error, "TLS_CERTIFICATE_FILE");
        assert_contains(&error, &format!("append the certificate of its issuer, {missing_issuer:?}"));
    }
    pool.run_ok("cat root.pem >> chain.pem");
    let manager = pool.start_manager();
    let _worker = pool.start_worker("w1", "");
    manager.stop(SIGTERM);

    issue_certificate(&pool, "host", "second");
    pool.run_ok("cat host.pem second.pem root.pem > chain.pem");
    let _manager = pool.start_manager();
    pool.wait_until("kuntur status -af Machine", "w1\n");
    assert!(!pool.read("pool.log").contains("expires"));
}

#[test]
#[ignore = "needs root and OpenSSL"]
fn a_pool_that_has_pinned_an_intermediate_keeps_running_and_is_warned() {
    let pool = create_fixture();
    pool.run_ok("cat host.pem first.pem root.pem > chain.pem");
    pool.start_manager().stop(SIGTERM);
    pool.run_ok(
        "pin=$(openssl x509 -in first.pem -outform der | sha256sum | cut -c -64)
         sed -i \"s/[0-9a-f]\\{64\\}/$pin/\" pool/pool.json && cat host.pem first.pem > chain.pem",
    );
    let _manager = pool.start_manager();
    let _worker = pool.start_worker("w1", "");
    pool.wait_until_logged("pool", "a renewal under another issuer locks it out");
}

#[test]
#[ignore = "needs root, OpenSSL, libfaketime and curl"]
fn a_certificate_near_its_expiry_is_reported() {
    let pool = create_fixture();
    let backdate = "LD_PRELOAD=$(ls /usr/lib/*/faketime/libfaketime.so.1) FAKETIME=-80d";
    pool.run_ok(&format!("{backdate} {}", format_issue_command("host", "first")));
    pool.run_ok("cat host.pem first.pem root.pem > chain.pem");
    let _manager = pool.start_manager();
    let warning = r#"the certificate "CN=host" in TLS_CERTIFICATE_FILE expires at"#;
    pool.wait_until_logged("pool", warning);
    assert_contains(&pool.run_expecting_failure("kuntur doctor"), warning);
    let expiry = pool.run_ok("date +%s -d \"$(openssl x509 -in host.pem -noout -enddate | cut -d= -f2)\"");
    let metrics = pool.run_ok("curl -sS --unix-socket pool/schedd.sock http://localhost/metrics");
    assert_contains(&metrics, &format!("\nkuntur_certificate_expiry_timestamp_seconds {expiry}"));
}
