//! Authorization and request limits of every route.

use std::collections::BTreeSet;

use futures_util::StreamExt;
use kuntur_client::{HttpTransport, PoolDir};
use kuntur_model::{ClaimId, ClaimInfo};
use kuntur_protocol::credentials::{Identity, PoolKey, Role};
use kuntur_protocol::membership::JoinToken;
use kuntur_protocol::messages::{Claim, LinkEvent, NegotiatorToStartd, STARTD_LINK, StartdToNegotiator};
use kuntur_protocol::{Daemon, DaemonAddress};
use kuntur_server::link;
use kuntur_server::link::Links;
use kuntur_server::tls::CertificateChain;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::fixture::SharedPoolFixture;
use crate::harness::{ANA, assert_contains};

/// Each route, with the roles that are authorized to call it.
const NEGOTIATOR_ROUTES: &[(&str, &str)] = &[
    ("/links/startd", "machine"),
    ("/links/schedd", "schedd"),
    ("/slots", "user admin machine"),
    ("/accounts", "user admin"),
    ("/groups", "user admin"),
    ("/limits", "user admin"),
    ("/config", "user admin"),
    ("/dashboard", "user admin"),
    ("/schedds", "user admin"),
    ("/schedds/locate", "user admin"),
    ("/accounts/edit", "admin"),
    ("/accounts/import", "admin"),
    ("/accounts/reset", "admin"),
    ("/negotiator", "user admin"),
    ("/victims", "user admin"),
    ("/machines/order", "admin machine"),
    ("/reconfig", "admin machine"),
    ("/tokens", "admin"),
    ("/tokens/invite", "admin"),
    ("/tokens/revoke", "admin"),
    ("/tokens/join", "guest"),
    ("/metrics", "user admin"),
    ("/health", "user admin"),
    ("/openapi.json", "user admin"),
];
const SCHEDD_ROUTES: &[(&str, &str)] = &[
    ("/links/work", "machine"),
    ("/runs/inputs", "machine"),
    ("/runs/outputs", "machine"),
    ("/runs/stream", "machine"),
    ("/runs/submitter", "machine"),
    ("/clusters/new", "user admin"),
    ("/clusters/return", "user admin"),
    ("/clusters/submit", "user admin"),
    ("/clusters/watch", "user admin"),
    ("/dags/update", "user admin"),
    ("/dags/journal", "user admin"),
    ("/dags/control", "user admin"),
    ("/jobs", "user admin"),
    ("/jobs/submit", "user admin"),
    ("/jobs/act", "user admin"),
    ("/jobs/act/each", "user admin"),
    ("/jobs/groups", "user admin"),
    ("/jobs/tail", "user admin"),
    ("/jobs/browse", "user admin"),
    ("/owners", "user admin"),
    ("/schedd", "user admin"),
    ("/users", "user admin"),
    ("/users/edit", "admin"),
    ("/history", "user admin"),
    ("/vouch", "user admin"),
    ("/metrics", "user admin"),
    ("/health", "user admin"),
    ("/openapi.json", "user admin"),
];
const GET_ROUTES: [&str; 3] = ["/metrics", "/health", "/openapi.json"];

fn get_daemon_address(pool: &SharedPoolFixture, daemon: Daemon, token: String) -> DaemonAddress {
    let dir = PoolDir::new(pool.path("pool")).unwrap();
    let pin = match daemon {
        Daemon::Negotiator => dir.load_membership().unwrap().pin,
        Daemon::Schedd => CertificateChain::load_or_generate(&dir, "schedd.pem", false).unwrap().get_leaf_pin(),
    };
    DaemonAddress {
        address: format!("127.0.0.1:{}", dir.read_address(daemon).unwrap().unwrap().port()),
        pin: Some(pin),
        token,
    }
}

fn issue_token(pool: &SharedPoolFixture, role: Role) -> String {
    PoolDir::new(pool.path("pool")).unwrap().load_key().unwrap().issue_self_token(&Identity { name: ANA.into(), role })
}

async fn send_request(
    transport: &HttpTransport,
    address: &DaemonAddress,
    path: &str,
    body: impl Into<reqwest::Body>,
) -> (u16, String) {
    let (client, request) = transport.build_request(address, path).body(body).build_split();
    let mut request = request.unwrap();
    if path.starts_with("/links") || GET_ROUTES.contains(&path) {
        *request.method_mut() = reqwest::Method::GET;
    }
    if address.token.is_empty() {
        request.headers_mut().clear();
    }
    let response = client.execute(request).await.unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_daemon_with_another_protocol_version_is_rejected_by_name() {
    let pool = SharedPoolFixture::new();
    let _manager = pool.start_manager();
    let address = get_daemon_address(&pool, Daemon::Negotiator, issue_token(&pool, Role::Machine));
    let handshake = [
        ("connection", "upgrade"),
        ("upgrade", "websocket"),
        ("sec-websocket-version", "13"),
        ("sec-websocket-key", "AAAAAAAAAAAAAAAAAAAAAA=="),
    ];
    let newer = [("kuntur-protocol", "999"), ("kuntur-version", "7.0.0")];
    for (headers, version, older) in [(&[][..], "1,", "machine"), (&newer[..], "999 (Kuntur 7.0.0),", "the daemon")] {
        let mut request = HttpTransport::default().build_request(&address, STARTD_LINK);
        for (name, value) in handshake.iter().chain(headers) {
            request = request.header(*name, *value);
        }
        let (client, request) = request.build_split();
        let mut request = request.unwrap();
        *request.method_mut() = reqwest::Method::GET;
        let text = client.execute(request).await.unwrap().text().await.unwrap();
        assert_contains(&text, &format!("protocol version mismatch: machine {ANA} uses version {version}"));
        assert_contains(&text, &format!("; upgrade {older}"));
    }
    pool.wait_until_logged("pool", "protocol version mismatch");
}

#[tokio::test]
#[ignore = "needs root"]
async fn every_route_accepts_only_its_roles() {
    let pool = SharedPoolFixture::new();
    let transport = HttpTransport::default();
    let _manager = pool.start_manager();
    let foreign_token = PoolKey::new(&[1; 32]).issue_self_token(&Identity { name: "root".into(), role: Role::Admin });
    for (daemon, table) in [(Daemon::Negotiator, NEGOTIATOR_ROUTES), (Daemon::Schedd, SCHEDD_ROUTES)] {
        let (_, text) = send_request(
            &transport,
            &get_daemon_address(&pool, daemon, issue_token(&pool, Role::User)),
            "/openapi.json",
            "",
        )
        .await;
        let described = &serde_json::from_str::<Value>(&text).unwrap()["paths"];
        let listed: BTreeSet<&str> = described.as_object().unwrap().keys().map(String::as_str).collect();
        assert_eq!(
            listed,
            table.iter().map(|(path, _)| *path).collect(),
            "the table is missing a route of the {daemon}"
        );
        for (path, allowed) in table {
            let operation = described[path].as_object().unwrap().values().next().unwrap();
            assert_eq!(operation["x-role"].as_str(), allowed.split(' ').next(), "{path}");
            assert_eq!(operation["x-own-machine"] == true, allowed.ends_with(" machine"), "{path}");
            for role in Role::INVITABLE.into_iter().chain([Role::Guest]) {
                // The body is malformed, so an authorized request has no effect.
                let (status, text) =
                    send_request(&transport, &get_daemon_address(&pool, daemon, issue_token(&pool, role)), path, "?")
                        .await;
                let is_allowed = allowed.split(' ').any(|name| name == role.to_string());
                let expected = if !is_allowed {
                    403
                } else if GET_ROUTES.contains(path) {
                    200
                } else {
                    400
                };
                assert_eq!(status, expected, "{path} as {role}: {text}");
                assert!(is_allowed || text.contains("`kuntur invite"), "{text}");
            }
            for token in ["", "nonsense", &foreign_token] {
                let (status, text) =
                    send_request(&transport, &get_daemon_address(&pool, daemon, token.into()), path, "null").await;
                assert_eq!(status, 401, "{path} with {token:?}: {text}");
            }
        }
    }
    assert_contains(&pool.read("pool.log"), "refused /links/startd from 127.0.0.1: \"this needs the machine role");
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_schedds_key_signs_only_user_tokens_for_the_negotiator() {
    let pool = SharedPoolFixture::new();
    let transport = HttpTransport::default();
    let _manager = pool.start_manager();
    pool.add_host("other", "");
    pool.run_ok(&format!("on other kuntur {} -no-start", pool.invite("schedd")));
    let credentials = PoolDir::new(pool.path("other")).unwrap().load_credentials(Role::Schedd).unwrap().unwrap();
    let key = PoolKey::new(&credentials.key);
    let id = credentials.credential.id;
    let now = kuntur_model::Clock::unix();
    let attested_token = key.attest_user(ANA.into(), id, now);
    let cases = [
        (key.issue_self_token(&Identity { name: "root".into(), role: Role::Admin }), "/schedds", 401),
        (key.attest_user(ANA.into(), kuntur_protocol::credentials::TokenId::SELF_ISSUED, now), "/schedds", 401),
        (key.attest_user(ANA.into(), id, now - 7200), "/schedds", 401),
        (attested_token.clone(), "/tokens", 403),
        (attested_token.clone(), "/schedds", 200),
    ];
    for (token, path, expected) in cases {
        assert_eq!(
            send_request(&transport, &get_daemon_address(&pool, Daemon::Negotiator, token), path, "null").await.0,
            expected
        );
    }
    assert_eq!(
        send_request(&transport, &get_daemon_address(&pool, Daemon::Schedd, attested_token.clone()), "/history", "?")
            .await
            .0,
        401
    );
    pool.run_ok("kuntur revoke other");
    assert_eq!(
        send_request(&transport, &get_daemon_address(&pool, Daemon::Negotiator, attested_token), "/schedds", "null")
            .await
            .0,
        401
    );
    let remote_user = get_daemon_address(&pool, Daemon::Schedd, issue_token(&pool, Role::User));
    assert_eq!(send_request(&transport, &remote_user, "/vouch", "null").await.0, 403);
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_schedd_rejects_a_revoked_token_after_restarting_without_a_negotiator() {
    let pool = SharedPoolFixture::new();
    let transport = HttpTransport::default();
    let manager = pool.start_manager();
    pool.add_host("laptop", "");
    pool.run_ok(&format!("on laptop kuntur {}", pool.invite(&format!("user {ANA}"))));
    let token = PoolDir::new(pool.path("laptop")).unwrap().load_credentials(Role::User).unwrap().unwrap().token;
    let (_, scoped_address) =
        send_request(&transport, &get_daemon_address(&pool, Daemon::Negotiator, token), "/schedds/locate", "{}").await;
    let scoped_address: DaemonAddress = serde_json::from_str(&scoped_address).unwrap();
    assert_eq!(send_request(&transport, &scoped_address, "/clusters/new", "null").await.0, 200);

    pool.run_ok(&format!("kuntur revoke {ANA}"));
    pool.wait_until("test -e pool/revoked.json && echo stored", "stored\n");
    drop(manager);
    let _schedd = pool.start_daemon("pool", "schedd");
    pool.wait_until("kuntur q > /dev/null && echo up", "up\n");
    let (status, text) = send_request(&HttpTransport::default(), &scoped_address, "/clusters/new", "null").await;
    assert_eq!(status, 401);
    assert_contains(&text, &format!("has been revoked; `kuntur invite user {ANA}`"));
}

#[tokio::test]
#[ignore = "needs root"]
async fn requests_over_a_limit_are_rejected_without_affecting_others() {
    let pool = SharedPoolFixture::new();
    let transport = HttpTransport::default();
    let _manager = pool.start_manager();
    let user = get_daemon_address(&pool, Daemon::Schedd, issue_token(&pool, Role::User));

    let too_many = format!(r#"{{"clusters": [{{"id": 1, "ad": {{}}, "jobs": [{}{{}}]}}]}}"#, "{},".repeat(5_000_000));
    assert_contains(&send_request(&transport, &user, "/clusters/submit", too_many).await.1, "at most 5000000 jobs");
    let oversized_request = transport.build_request(&user, "/jobs").header("content-length", 5 << 20);
    let pending_body = || reqwest::Body::wrap_stream(futures_util::stream::pending::<std::io::Result<Vec<u8>>>());
    assert_contains(
        &oversized_request.body(pending_body()).send().await.unwrap().text().await.unwrap(),
        "exceeds the limit of 4 MiB",
    );

    // A request whose body never arrives keeps its connection, so only a rejection gets a response. On a busy machine
    // some requests fail to connect in time, and later ones replace them.
    let line: JoinToken = pool.run_ok("kuntur invite machine").parse().unwrap();
    let guest = get_daemon_address(&pool, Daemon::Negotiator, line.invitation);
    let calls = futures_util::stream::iter(0..5000)
        .map(|_| transport.build_request(&guest, "/tokens/join").body(pending_body()).send());
    let mut responses = calls.buffer_unordered(257).filter_map(|response| std::future::ready(response.ok()));
    let rejection = responses.next().await.unwrap();
    assert_eq!(rejection.status(), 429);
    assert_contains(&rejection.text().await.unwrap(), "exceeded the limit of 256 connections");
    pool.run_ok("as ben kuntur status");
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_machine_token_cannot_access_other_machines() {
    let pool = SharedPoolFixture::new();
    let transport = HttpTransport::default();
    let _manager = pool.start_manager();
    // Two machines are named after other machines' slots, and one of them never starts.
    let _workers = [pool.start_worker("w1", ""), pool.start_worker("w2", "")];
    pool.add_host("namesake", "");
    let _same_name_worker = pool.start_daemon("namesake", &pool.invite("machine slot1@w1"));
    pool.add_host("absent", "");
    pool.run_ok(&format!("on absent kuntur {} -no-start", pool.invite("machine slot1@w2")));
    pool.wait_until("kuntur status -af Name | xargs", "slot1@slot1@w1 slot1@w1 slot1@w2\n");
    let call = async |host: &str, path: &str, request: Value| {
        let token = PoolDir::new(pool.path(host)).unwrap().load_credentials(Role::Machine).unwrap().unwrap().token;
        send_request(&transport, &get_daemon_address(&pool, Daemon::Negotiator, token), path, request.to_string()).await
    };

    for (host, query, expected) in [
        ("w1", json!({}), "slot1@w1"),
        ("w1", json!({"names": ["W1", "w2"], "constraint": "true"}), "slot1@w1"),
        ("w1", json!({"names": ["slot1@w1"]}), "slot1@w1"),
        ("w1", json!({"names": ["w2", "slot1@w2", "slot1@slot1@w1", ""]}), ""),
        ("w1", json!({"constraint": "Machine == \"w2\""}), ""),
        ("namesake", json!({"names": ["w1", "slot1@w1"]}), "slot1@slot1@w1"),
        ("absent", json!({}), ""),
    ] {
        let slots: Vec<Value> = serde_json::from_str(&call(host, "/slots", query.clone()).await.1).unwrap();
        assert_eq!(slots.iter().map(|slot| slot["Name"].as_str().unwrap()).collect::<String>(), expected, "{query}");
    }
    let drain = json!({"Drain": {"haste": "Fast", "resume": false, "reason": "x".repeat(100_000)}});
    let move_command =
        json!({"Move": {"slot": "slot1@w2", "job": {"cluster": 1, "proc": 0}, "started": 0, "reason": ""}});
    for (host, name, command, expected) in [
        ("w1", "w2", &drain, "is valid only for that machine and its slots"),
        ("w1", "slot1@w2", &drain, "is valid only for that machine and its slots"),
        ("w1", "nowhere", &drain, "is valid only for that machine and its slots"),
        ("w1", "w1", &move_command, "only an admin may move a job"),
        ("w1", "w1", &json!({"Vacate": {"slot": "slot1@w2", "haste": "Fast"}}), "there is no slot"),
        ("absent", "slot1@w2", &drain, "startd slot1@w2 is not connected"),
        ("w1", "slot1@w1", &drain, r#"[["startd w1",{"Ok":[]}]]"#),
    ] {
        assert_contains(&call(host, "/machines/order", json!({"name": name, "order": command})).await.1, expected);
    }
    pool.wait_until("kuntur status -constraint Draining -af Name", "slot1@w1\n");
    assert_contains(&call("absent", "/reconfig", Value::Null).await.1, "is not connected");
    assert!(pool.read("pool/audit.log").lines().map(str::len).max().unwrap() < 3000);

    let flood = futures_util::stream::iter(0..5000).then(|_| call("absent", "/reconfig", Value::Null));
    let rejection = std::pin::pin!(flood.filter(|(status, _)| std::future::ready(*status == 429))).next().await;
    assert_contains(&rejection.unwrap().1, "exceeded the limit of 2 requests a second");
    assert_eq!(call("w2", "/slots", json!({})).await.0, 200);
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_machine_cannot_report_a_claim_that_no_match_made() {
    let pool = SharedPoolFixture::new();
    let _manager = pool.start_manager();
    pool.add_host("w1", "");
    pool.run_ok(&format!("on w1 kuntur {} -no-start", pool.invite("machine")));
    let token = PoolDir::new(pool.path("w1")).unwrap().load_credentials(Role::Machine).unwrap().unwrap().token;
    let negotiator = get_daemon_address(&pool, Daemon::Negotiator, token);
    for (id, weight, slot) in [(u64::MAX, 1.0, "slot1@w1"), (1, -1.0, "slot1@w1"), (1, 1.0, "slot1@w2")] {
        let schedd = "pool".into();
        let submitter = "ana@site".into();
        let info = ClaimInfo { weight, ..ClaimInfo::default() };
        let claim = Claim {
            id: ClaimId(id),
            schedd,
            submitter,
            parent_slot: slot.into(),
            slot: slot.into(),
            job: None,
            info,
            gang_position: None,
        };
        let mut links = Links::default();
        let (sender, mut signals) = mpsc::unbounded_channel();
        let address = negotiator.clone();
        let deliver = move |signal| drop(sender.send(signal));
        let connector =
            tokio::spawn(link::maintain_link("it".into(), move || vec![address.clone()], STARTD_LINK, deliver));
        loop {
            match links.handle_notification(signals.recv().await.unwrap()) {
                Some((_, LinkEvent::Opened)) => {
                    links.send("it", StartdToNegotiator::Hello { slots: Vec::new(), claims: vec![claim.clone()] })
                }
                Some((_, LinkEvent::Received(message))) => {
                    break assert!(matches!(message, NegotiatorToStartd::Rejected(_)), "{message:?}");
                }
                _ => {}
            }
        }
        connector.abort();
    }
}
