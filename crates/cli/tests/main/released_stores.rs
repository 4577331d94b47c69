//! Stores that released versions wrote must open without data loss. `tests/released_stores/write-stores` made the
//! archives.

use serde_json::{Map, Value};

use crate::etcd::Etcd;
use crate::harness::{TestDirectory, assert_contains, find_free_port};

const ARCHIVES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released_stores");
const LISTINGS: [(&str, &str); 5] = [
    ("jobs", "q -allusers"),
    ("history", "history"),
    ("accounts", "userprio -allusers"),
    ("limits", "userprio -limits"),
    ("tokens", "tokens"),
];
/// These depend on the time or on the last cycle, and not only on the store.
const VOLATILE_ATTRIBUTES: &str = "WaitingReason WaitingCode ServerTime DueShare IdleJobs \
    Priority RealPriority WeightedAccumulatedUsage LastUsageTime";

fn extract_archive(name: &str) -> TestDirectory {
    let directory = TestDirectory::new();
    directory.run_ok(&format!("tar --extract --gzip --no-same-owner --file '{ARCHIVES}/{name}.tar.gz'"));
    let port = find_free_port();
    directory.run_ok(&format!("sed -i 's/9702/{port}/' manager/pool.conf */pool.json && mv manager pool"));
    directory
}

fn assert_stores_are_intact(directory: &TestDirectory) {
    let _manager = directory.start("kuntur manager --log-level error");
    directory.wait_until("kuntur status -schedd -af Name", "manager\n");
    for (name, command) in LISTINGS {
        let parse_ads = |text: &str| serde_json::from_str::<Vec<Map<String, Value>>>(text).unwrap();
        let expected_ads = parse_ads(&directory.read(&format!("expected/{name}.json")));
        let ads = parse_ads(&directory.run_ok(&format!("kuntur {command} -json")));
        assert_eq!(ads.len(), expected_ads.len(), "{name}: {ads:?}");
        for (ad, mut expected_ad) in ads.iter().zip(expected_ads) {
            expected_ad.retain(|attribute, _| !VOLATILE_ATTRIBUTES.split(' ').any(|volatile| volatile == attribute));
            for (attribute, expected) in &expected_ad {
                assert_eq!(ad.get(attribute), Some(expected), "{name}: {attribute} in {ad:?}");
            }
        }
    }

    let cases = [
        ("q -allusers -af:j JobStatus", "2.0 2\n2.1 1\n3.0 2\n4.0 1\n4.1 5\n"),
        ("q -allusers 3 -af GangSize", "2\n"),
        ("history -af:j JobStatus | sort", "1.0 4\n1.1 4\n4.2 3\n"),
        ("userprio -limits -af Name InUse", "licence 1.0\n"),
        ("userprio -allusers -constraint 'WeightedAccumulatedUsage > 0' -af PriorityFactor", "250.0\n"),
    ];
    for (command, expected) in cases {
        assert_eq!(directory.run_ok(&format!("kuntur {command}")), expected, "{command}");
    }

    directory.run_ok("KUNTUR_DIR=user kuntur release 4.1");
    assert_eq!(directory.run_ok("KUNTUR_DIR=user kuntur q -allusers 4.1 -af JobStatus"), "1\n");
    assert_contains(&directory.run_expecting_failure("KUNTUR_DIR=revoked kuntur userprio"), "revoked");
    directory.run_ok("echo 'START = false' >> worker/pool.conf && chmod 755 .");
    let _worker = directory.start("env KUNTUR_DIR=worker kuntur startd --log-level error");
    // The worker has lost its jobs, so the stored claims end and the jobs become idle.
    directory.wait_until("kuntur q -allusers -af JobStatus | uniq", "1\n");
    directory.wait_until("kuntur userprio -limits -af InUse", "0.0\n");
}

#[test]
fn sqlite_stores_of_e113b35_open_intact() {
    assert_stores_are_intact(&extract_archive("e113b35-sqlite"));
}

#[test]
#[ignore = "needs etcd and curl"]
fn etcd_store_of_e113b35_opens_intact() {
    let directory = extract_archive("e113b35-etcd");
    let etcd = Etcd::start(&directory);
    let dump: Value = serde_json::from_str(&directory.read("etcd.json")).unwrap();
    for pair in dump["kvs"].as_array().unwrap() {
        let request = serde_json::json!({ "key": pair["key"], "value": pair["value"] });
        directory.run_ok(&format!("curl -sS --fail --noproxy '*' -d '{request}' {}/v3/kv/put", etcd.url));
    }
    directory.run_ok(&format!("echo 'ETCD_ENDPOINTS = {}' >> pool/pool.conf", etcd.url));
    assert_stores_are_intact(&directory);
}
