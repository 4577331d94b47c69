//! The fair shares and share limits in account ads.

use kuntur_model::AccountEdit;

use crate::fixture::*;

fn get_share_limit(pool: &mut Fixture, submitter: &str) -> Option<String> {
    let name = Some(format!("{submitter}@pool"));
    pool.0
        .list_accounts()
        .unwrap()
        .into_iter()
        .find(|account| account.string("Name") == name)
        .unwrap()
        .string("ShareLimitedBy")
}

#[test]
fn jobs_that_no_machine_can_run_are_not_demand() {
    let unrunnable_jobs = [
        "RequestMemory = 500000",
        "Requirements = false",
        "Unwelcome = true",
        "JobUniverse = 11; MinHosts = 5; MaxHosts = 5",
        r#"Affinity = "db""#,
    ];
    for attributes in unrunnable_jobs {
        let mut pool = Fixture::new("START = TARGET.Unwelcome =!= true", &[4]);
        pool.submit("ana", 6, HOUR, attributes);
        pool.submit("ben", 6, HOUR, "");
        pool.advance(2);
        let shares = ["ana", "ben"].map(|user| pool.get_account_value(user, "DueShare").round());
        assert_eq!((shares, get_share_limit(&mut pool, "ana")), ([0.0, 4.0], None), "{attributes}");
    }
}

#[test]
fn an_account_reports_what_limits_its_share() {
    let cases = [
        ("", "", None),
        (r#"RANK = TARGET.Owner == "ben""#, "", Some("machine-rank")),
        ("", r#"JobLabels = "web"; AntiAffinity = "web""#, Some("placement-rules")),
        ("", "Requirements = TARGET.TotalSlotCpus == 2", Some("requirements")),
    ];
    for (config, attributes, expected) in cases {
        let mut pool = Fixture::new(config, &[2, 14]);
        pool.submit("ben", 40, MINUTE, "");
        pool.advance(1);
        pool.submit("ana", 40, HOUR, attributes);
        pool.advance(if expected.is_some() { MINUTE + 5 } else { 5 });
        assert!(
            pool.count_running("ana") <= 2 && pool.get_account_value("ana", "DueShare") > 7.0,
            "{config}{attributes}"
        );
        assert_eq!(get_share_limit(&mut pool, "ana").as_deref(), expected);
        assert_eq!(get_share_limit(&mut pool, "ben"), None);
    }
}

#[test]
fn a_ceiling_covers_the_users_nice_jobs() {
    let mut pool = Fixture::new("", &[8]);
    pool.0.edit_account("ana@pool", AccountEdit::Ceiling(Some(3.0))).unwrap();
    pool.submit("ana", 6, HOUR, r#"AccountingGroup = "nice-user.ana""#);
    pool.advance(1);
    pool.submit("ana", 2, 2 * HOUR, "");
    pool.advance(1);
    assert_eq!((pool.count_running("ana"), pool.count_running("nice-user.ana")), (0, 3));
    assert_eq!(["ana", "nice-user.ana"].map(|user| pool.get_account_value(user, "DueShare").round()), [2.0, 1.0]);
    pool.advance(HOUR + MINUTE);
    assert_eq!((pool.count_running("ana"), pool.count_running("nice-user.ana")), (2, 1));
    pool.run_until_idle();
}

#[test]
fn an_edit_finds_the_account_whatever_the_case_of_its_group() {
    let mut pool = Fixture::new("GROUP_NAMES = cms, cms.Prod; GROUP_QUOTA_cms = 2; GROUP_QUOTA_cms.Prod = 2", &[2]);
    for (given, expected) in [("CMS.Ana", "cms.Ana"), ("CMS.prod.ben", "cms.Prod.ben"), ("CMSx.cho", "CMSx.cho")] {
        pool.0.edit_account(given, AccountEdit::Factor(50.0)).unwrap();
        assert_eq!(pool.get_account_value(expected, "PriorityFactor"), 50.0);
    }
}
