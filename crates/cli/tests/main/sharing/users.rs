//! Isolation between users, and between users and the schedd's privileges.

use super::fixture::SharedPoolFixture;
use crate::harness::{ANA, BEN, UNMATCHABLE, assert_contains};

#[test]
#[ignore = "needs root"]
fn a_user_changes_only_their_own_jobs_and_sees_no_others_environment() {
    let pool = SharedPoolFixture::new();
    let _manager = pool.start_manager();
    pool.write_submit_file(
        "",
        &format!("{UNMATCHABLE}\nenvironment = WORD=hush$(Process)\n+Owner = \"{BEN}\"\nqueue 2"),
    );
    pool.run_unchecked("as ana kuntur submit ../job.sub");
    assert_eq!(pool.run_ok(&format!("kuntur q {BEN} -af ProcId")), "");
    pool.write_submit_file("", &format!("{UNMATCHABLE}\nenvironment = WORD=hush$(Process)\nqueue 2"));
    pool.run_ok("kuntur rm -all; as ana kuntur submit ../job.sub");
    assert_contains(&pool.run_expecting_failure("kuntur submit job.sub"), "root may not submit");

    let constraint = format!("-constraint 'Owner == \"{ANA}\"'");
    for command in ["rm", "hold", "vacate_job", "prio -p 5"] {
        assert_contains(
            &pool.run_expecting_failure(&format!("as ben kuntur {command} {constraint}")),
            "owned by another user",
        );
    }
    assert_contains(
        &pool.run_expecting_failure(&format!("as ben kuntur qedit {constraint} Rank 1")),
        "owned by another user",
    );
    assert_contains(&pool.run_expecting_failure("as ben kuntur userprio -setfactor me 1"), "needs the admin role");
    for attribute in ["Owner", "User", "AccountingGroup", "AcctGroup", "MATCH_EXP_Owner"] {
        assert_contains(
            &pool.run_expecting_failure(&format!("as ana kuntur qedit {constraint} {attribute} '\"x\"'")),
            attribute,
        );
    }

    let probe = "-constraint 'regexp(\"hush\", Environment)'";
    assert_contains(&pool.run_expecting_failure(&format!("as ben kuntur hold {probe}")), "not found");
    for listing in ["q -allusers", "history -limit 2"] {
        assert!(!pool.run_ok(&format!("as ben kuntur {listing} -long")).contains("hush"));
        assert_eq!(pool.run_ok(&format!("as ben kuntur {listing} {probe} -af ProcId")), "");
        for viewer in ["as ana", ""] {
            assert_eq!(
                pool.run_ok(&format!("{viewer} kuntur {listing} -af Environment | sort")),
                "WORD=hush0\nWORD=hush1\n"
            );
        }
        pool.run_ok("kuntur rm -all");
    }
    pool.run_ok("as ana kuntur submit ../job.sub; kuntur qedit -constraint true Environment '\"WORD=hush\"'");
    assert_contains(&pool.read("pool/audit.log"), r#"{"Edit":{"attributes":{"Environment":null}}}"#);
    assert_contains(&pool.read("pool/audit.log"), r#""call":"/jobs/act","error":null,"from":"local","name":"root""#);
}

#[test]
#[ignore = "needs root"]
fn only_authorized_users_can_charge_an_account() {
    let pool = SharedPoolFixture::new();
    pool.configure(&format!("MAY_CHARGE_lab = @{ANA}\nMAY_CHARGE_robot = {ANA}\nTRUSTED_SUBMITTERS = {BEN}"));
    pool.configure("GROUP_NAMES = lab, lab.wet, lab.wet.cold, lab.closed\nMAY_CHARGE_lab.closed = nobody");
    pool.configure("MAX_JOBS_PER_SUBMISSION = 10\nMAX_JOBS_PER_OWNER = 12");
    let _manager = pool.start_manager();
    let cases = [
        ("accounting_group = lab", ""),
        ("accounting_group = lab.wet.cold", ""),
        ("accounting_group = lab.closed", "MAY_CHARGE_lab.closed and run"),
        ("accounting_group = lab.invented", "MAY_CHARGE_lab.invented and run"),
        ("accounting_group_user = robot", ""),
        ("nice_user = true", ""),
        ("accounting_group = physics", "MAY_CHARGE_physics and run `kuntur reconfig`"),
        ("accounting_group = lab\naccounting_group_user = somebody", "may not charge \"lab.somebody\""),
        ("accounting_group_user = fresh", "may not charge"),
        (&format!("+AccountingGroup = \"{ANA}@fresh\""), "may not charge"),
        ("+AccountingGroup = ifThenElse(time() < 0, Owner, \"fresh\")", "may not charge \"fresh\""),
        ("+AcctGroup = \"physics\"", "must be parts of the account"),
        ("queue\naccounting_group = physics", "may not charge"),
        ("queue 10", "more than 10 jobs"),
        ("queue 9", "would exceed MAX_JOBS_PER_OWNER"),
    ];
    for (lines, expected_error) in cases {
        pool.write_submit_file("", &format!("{lines}\nqueue"));
        let output = pool.run_unchecked("as ana kuntur submit ../job.sub");
        assert_eq!(output.status.success(), expected_error.is_empty(), "{lines}: {output:?}");
        assert_contains(&String::from_utf8_lossy(&output.stderr), expected_error);
    }
    pool.write_submit_file("", "accounting_group = physics\naccounting_group_user = somebody\nqueue");
    pool.run_ok("as ben kuntur submit ../job.sub");
    assert_eq!(pool.run_ok("kuntur q -allusers -af ProcId | wc -l"), "5\n");

    assert_contains(
        &pool.run_expecting_failure(&format!("as ana kuntur qusers -disable {BEN}")),
        "needs the admin role",
    );
    pool.run_ok(&format!("kuntur qusers -disable {BEN}"));
    assert_contains(
        &pool.run_expecting_failure("as ben kuntur submit ../job.sub"),
        "may not submit jobs: disabled by root",
    );
}

#[test]
#[ignore = "needs root"]
fn the_schedd_accesses_files_with_the_owners_permissions() {
    let pool = SharedPoolFixture::new();
    let _manager = pool.start_manager();
    let _worker = pool.start_worker("w1", "");
    pool.run_ok("echo private > ben/secret; ln -s ../pool/pool.key ana/key; ln -s ../ben/secret ana/link");
    let cases = [
        ("transfer_input_files = key", "HoldReason"),
        ("transfer_input_files = ../ben/secret", "HoldReason"),
        ("input = link", "HoldReason"),
        ("output = ../ben/secret", "HoldReason"),
        ("output = link\nstream_output = true", "HoldReason"),
        ("transfer_output_remaps = \"made = ../ben/secret\"", "HoldReason"),
        ("transfer_output_remaps = \"made = ../new\"", "HoldReason"),
        ("log = link", "UserLogError"),
    ];
    for (lines, attribute) in cases {
        pool.write_submit_file("echo mine | tee made", &format!("skip_filechecks = true\n{lines}\nqueue"));
        let job = pool.run_ok("as ana kuntur submit -terse ../job.sub | cut -d' ' -f1");
        let query_command = format!("(kuntur q {0} -af {attribute}; kuntur history {0} -af {attribute})", job.trim());
        pool.wait_until(
            &format!("{query_command} | grep -v undefined | sed \"s/.*Permission denied.*/denied/\""),
            "denied\n",
        );
    }
    assert_eq!(pool.run_ok("cat ben/secret; ls new 2> /dev/null; true"), "private\n");

    pool.write_submit_file("", "skip_filechecks = true\ntransfer_input_files = /proc/self/cwd/job.sh\nqueue");
    pool.run_ok("kuntur rm -all; as ana kuntur submit ../job.sub");
    pool.wait_until("kuntur q -allusers -af HoldReasonCode", "13\n");

    pool.write_submit_file(
        "mkdir made; touch made/file",
        "transfer_output_files = made\noutput = out\nlog = log\nqueue",
    );
    pool.run_ok("rm -f ana/made; as ana kuntur run ../job.sub");
    assert_eq!(pool.run_ok("cd ana; stat -c %U:%G made made/file out log | uniq"), format!("{ANA}:{ANA}\n"));
}

#[test]
#[ignore = "needs root"]
fn no_job_makes_the_schedd_work_or_store_without_bound() {
    let pool = SharedPoolFixture::new();
    let manager = pool.start_manager();
    let _worker = pool.start_worker("w1", "FILESYSTEM_DOMAIN = pool");
    let doubling: String = (1..17).map(|n| format!("+A{n} = A{0} + A{0}\n", n - 1)).collect();
    let long = format!("+X = \"{}\"\n+A0 = 0\n{doubling}", "x".repeat(40_000));
    let rejected = [
        ("+UserLog = strcat(X, X)".to_owned(), "UserLog must be a literal"),
        (format!("+ConcurrencyLimits = \"{}\"", "name,".repeat(1000)), "ConcurrencyLimits must be a literal"),
        ("+JobPrio = A16".to_owned(), "JobPrio must be an integer"),
    ];
    for (lines, reason) in rejected {
        pool.write_submit_file("", &format!("{long}{lines}\nqueue"));
        assert_contains(&pool.run_expecting_failure("as ana kuntur submit ../job.sub"), reason);
    }
    let held = [
        (format!("+Y = \"{}\"", "$$([X])".repeat(1500)), "values exceed the limit"),
        (format!("should_transfer_files = NO\n+Out = strcat({}X)", "X, ".repeat(120)), "cannot write the output file"),
    ];
    for (lines, reason) in held {
        pool.write_submit_file("", &format!("{long}{lines}\nqueue"));
        pool.run_ok("kuntur rm -all; as ana kuntur submit ../job.sub");
        pool.wait_until("kuntur q -allusers -af JobStatus", "5\n");
        assert_contains(&pool.run_ok("kuntur q -allusers -af HoldReason"), reason);
    }
    drop(manager);
    let _manager = pool.start_manager();
    assert_eq!(pool.run_ok("kuntur q -allusers -af 'size(HoldReason)'"), "2000\n");
}

#[test]
#[ignore = "needs root"]
fn a_urls_credentials_are_shown_only_to_the_jobs_owner() {
    let pool = SharedPoolFixture::new();
    let _manager = pool.start_manager();
    let _worker = pool.start_worker("worker", "STARTD_JOB_ATTRS = Mirror");
    let url = "http://ana:secret@127.0.0.1:1/data?signature=secret";
    let inputs =
        format!("should_transfer_files = YES\ntransfer_input_files = {url}\n{UNMATCHABLE} && Mirror != \"{url}\"");
    pool.write_submit_file("exec sleep 60", &format!("+Mirror = \"{url}\"\nqueue\n{inputs}\nqueue"));
    pool.run_ok("as ana kuntur submit ../job.sub");
    pool.wait_until("kuntur status -run -af Mirror", "http://***@127.0.0.1:1/data?***\n");
    pool.run_ok("kuntur snapshot snapshot");
    let visible = pool.run_ok("as ben kuntur why 1.1; as ben kuntur status -long; cat snapshot/* pool.log");
    assert!(!visible.contains("secret"), "{visible}");

    let probe = "-constraint 'regexp(\"secret\", strcat(TransferInput, Mirror))' -af ProcId";
    for listing in ["q -allusers", "history"] {
        pool.wait_until(&format!("as ana kuntur {listing} 1.1 -af TransferInput"), &format!("{url}\n"));
        let visible = pool.run_ok(&format!("as ben kuntur {listing} -long"));
        assert!(visible.contains("127.0.0.1:1/data") && !visible.contains("secret"), "{visible}");
        assert_eq!(pool.run_ok(&format!("as ben kuntur {listing} {probe}")), "");
        pool.run_unchecked("kuntur rm -all");
    }
}

#[test]
#[ignore = "needs root"]
fn soft_uid_domain_keeps_the_uid_of_a_submitter_without_an_account_unless_another_account_has_it() {
    let pool = SharedPoolFixture::new();
    let _manager = pool.start_manager();
    // On the workers Ana has no account, and Ben's uid belongs to another name.
    // The gid of Ana's group belongs to a group there, so she does not get it.
    pool.run_ok(&format!("sed '/^{ANA}:/d; s/^{BEN}:/other:/' /etc/passwd > passwd"));
    let _workers = [("soft", true), ("strict", false)].map(|(name, is_soft)| {
        pool.add_host(name, &format!("SOFT_UID_DOMAIN = {is_soft}"));
        let join = format!("mount --bind passwd /etc/passwd && exec on {name} kuntur {}", pool.invite("machine"));
        pool.start(&format!("unshare --mount sh -c '{join}' 2> {name}.log"))
    });
    let jobs = "requirements = Machine == \"$(Item)\"\noutput = $(Item)\nqueue in soft, strict";
    pool.write_submit_file("id -u; id -g", jobs);
    pool.run_ok("as ana kuntur submit ../job.sub && as ben kuntur submit ../job.sub");
    pool.wait_until("kuntur history -af ExitCode", "0\n0\n0\n0\n");
    assert_eq!(pool.read("ana/soft"), pool.run_ok(&format!("id -u {ANA}; echo 65534")));
    for name in ["ana/strict", "ben/soft", "ben/strict"] {
        assert!(pool.read(name).starts_with("21000"), "{name}: {}", pool.read(name));
    }
}

#[test]
#[ignore = "needs root"]
fn a_machine_that_forbids_running_as_the_owner_leases_a_uid() {
    let pool = SharedPoolFixture::new();
    let _manager = pool.start_manager();
    pool.add_host("strict", "STARTER_ALLOW_RUNAS_OWNER = false");
    let _worker = pool.start(&format!("on strict kuntur {} 2> strict.log", pool.invite("machine")));
    pool.write_submit_file("id -u", "requirements = Machine == \"strict\"\noutput = uid\nqueue");
    pool.run_ok("as ana kuntur submit ../job.sub");
    pool.wait_until("kuntur history -af ExitCode", "0\n");
    assert!(pool.read("ana/uid").starts_with("21000"), "{}", pool.read("ana/uid"));
}
