//! Transforms, submit requirements and priority classes, on submission and on later edits.

use kuntur_config::Config;
use kuntur_protocol::api::{JobAction, JobActionRequest, JobSelection, SubmitRequest};
use kuntur_protocol::credentials::Ticket;
use kuntur_protocol::messages::{CommandId, RunOutcome, ScheddToNegotiator};

use crate::fixture::*;

const MEMORY_LIMIT_CONFIG: &str = r#"SUBMIT_REQUIREMENT_NAMES = Memory
    SUBMIT_REQUIREMENT_Memory = RequestMemory <= 8192
    SUBMIT_REQUIREMENT_Memory_REASON = strcat("ask for at most 8192 MiB, not ", RequestMemory)"#;
const CLASSES_CONFIG: &str = "PRIORITY_CLASS_NAMES = high, patient, low
    PRIORITY_CLASS_high_VALUE = 100
    PRIORITY_CLASS_high_QUOTA_red = 4
    PRIORITY_CLASS_patient_VALUE = 50
    PRIORITY_CLASS_patient_NEVER_PREEMPTS = true
    PRIORITY_CLASS_low_VALUE = -10";
const HIGH_PRIORITY_JOB: &str = r#"PriorityClass = "high"; AccountingGroup = "red.ana"; RequestCpus = 1"#;

/// Returns the configuration of one transform. `lines` are separated by `; `.
fn build_transform_config(lines: &str) -> String {
    format!("JOB_TRANSFORM_NAMES = T\nJOB_TRANSFORM_T @=end\n{}\n@end\n", lines.replace("; ", "\n"))
}

#[track_caller]
fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "expected {expected:?} in: {text}");
}

impl Fixture {
    /// Submits `clusters` in one request, and returns the warnings or the error.
    fn submit_clusters(&mut self, clusters: &[&[&str]]) -> Result<Vec<String>, String> {
        let mut submit = SubmitRequest { clusters: Vec::new() };
        for jobs in clusters {
            let id = self.schedd.reserve_cluster_id(&create_user("ana")).unwrap().cluster;
            submit.clusters.extend(self.create_submission(id, jobs).clusters);
        }
        let submitted = self.schedd.submit(&create_user("ana"), submit, self.now);
        self.flush();
        submitted.map(|submitted| submitted.warnings).map_err(|error| error.to_string())
    }

    #[track_caller]
    fn submit_expecting_error(&mut self, jobs: &[&str]) -> String {
        self.submit_clusters(&[jobs]).unwrap_err()
    }

    #[track_caller]
    fn get_skip_reason(&mut self, job: &str, action: JobAction) -> String {
        self.apply_action_as(&create_user("ana"), job, action).skipped.pop().expect("the job is skipped").0
    }

    fn reconfigure(&mut self, lines: &str) -> Result<Vec<String>, String> {
        let config = Config::parse(&format!("{CONFIG}\n{lines}")).map_err(Into::into);
        let ScheddToNegotiator::CommandResult(_, response) = self.schedd.reconfigure(CommandId(1), config) else {
            unreachable!()
        };
        response
    }
}

#[test]
fn submission_hooks_default_cap_and_cover_later_edits() {
    let mut fixture =
        Fixture::with_config(&(build_transform_config("DEFAULT RequestMemory 1024") + MEMORY_LIMIT_CONFIG));
    let mut jobs = ["RequestMemory = undefined"; 10];
    jobs[7] = "RequestMemory = 16384";
    assert_contains(
        &fixture.submit_expecting_error(&jobs),
        "job 1.7: ask for at most 8192 MiB, not 16384 (SUBMIT_REQUIREMENT_Memory)",
    );
    assert!(fixture.list_jobs().is_empty() && !fixture.get_log_path().exists());
    fixture.submit(&["RequestMemory = undefined", "RequestMemory = 8192"]);
    assert_contains(&fixture.get_skip_reason("2.0", create_edit("RequestMemory = 16384")), "not 16384");
    assert_eq!(fixture.query_queue("RequestMemory"), ["1024", "8192"]);
    assert_eq!(fixture.requests[&parse_job_id("2.0")].1.int("RequestMemory"), Some(1024));
}

#[test]
fn each_transform_command_rewrites_the_job() {
    #[rustfmt::skip]
    let cases: &[(&str, &[&str], &str, &[&str])] = &[
        ("SET A 1; set B = A + 1", &["", "A = 5"], "A B", &["1 2", "1 2"]),
        ("DEFAULT A 1", &["A = 5", "", "A = undefined"], "A", &["5", "1", "1"]),
        ("EVALSET B A * 2; SET A 0", &["A = 1", "A = 2"], "A B", &["0 2", "0 4"]),
        ("EVALSET A ProcId * 10", &["", "", ""], "A", &["0", "10", "20"]),
        ("SET A 1; REQUIREMENTS B > 1", &["B = 2", "B = 1", ""], "A", &["1", "undefined", "undefined"]),
        ("REQUIREMENTS B; SET A 1", &["B = C; C = false", "B = C; C = true"], "A", &["undefined", "1"]),
        ("COPY A B; RENAME C D; DELETE E", &["A = 1; C = 2; E = 3"], "A B C D E", &["1 1 undefined 2 undefined"]),
        ("COPY A B", &["B = 2"], "B", &["2"]),
        ("REQUIREMENTS ProcId == 1; DELETE RequestMemory", &["", "", ""], "RequestMemory", &["128", "undefined", "128"]),
        (r"RENAME /^Old(.*)/ New\1", &["OldA = 1", "OldB = 2"], "NewA NewB OldA", &["1 undefined undefined", "undefined 2 undefined"]),
        ("DELETE /^(Own|Secret)/", &["Secret1 = 1"], "Secret1 Owner", &[r#"undefined "ana""#]),
        (r#"EVALMACRO n A + 1; site = lima; SET B "$(site)-$(n)-$(MY.Owner)@$(UID_DOMAIN)""#, &["A = 1"], "B", &[r#""lima-2-ana@pool""#]),
        ("if defined MY.A; SET B 1; else; SET B 2; endif", &["A = 0", "", "A = undefined"], "B", &["1", "2", "2"]),
        (r#"SET B "<$(MY.A)>""#, &[r#"A = "\" + $(UID_DOMAIN)""#], "B", &[r#""<\" + $(UID_DOMAIN)>""#]),
        ("SET JobPrio ProcId + 5", &["", ""], "JobPrio", &["5", "6"]),
    ];
    for (lines, jobs, names, expected) in cases {
        let mut fixture = Fixture::with_config(&build_transform_config(lines));
        fixture.submit(jobs);
        assert_eq!(fixture.query_queue(names), *expected, "{lines}");
        fixture.restart();
        assert_eq!(fixture.query_queue(names), *expected, "after a restart: {lines}");
    }
}

#[test]
fn transforms_run_in_the_listed_order_and_before_the_requirements() {
    let steps = "JOB_TRANSFORM_Add = EVALSET RequestMemory RequestMemory + 1\nJOB_TRANSFORM_Double = EVALSET RequestMemory RequestMemory * 2";
    let mut fixture =
        Fixture::with_config(&format!("JOB_TRANSFORM_NAMES = double, ADD, Double\n{steps}\n{MEMORY_LIMIT_CONFIG}"));
    fixture.submit(&[""]);
    assert_eq!(fixture.query_queue("RequestMemory"), ["257"]);
    assert_contains(&fixture.submit_expecting_error(&["RequestMemory = 4096"]), "not 8193");
}

#[test]
fn random_values_differ_by_job_and_survive_edits() {
    for lines in ["EVALSET A random(1000000)", "SET A $RANDOM_INTEGER(0, 1000000)"] {
        let mut fixture = Fixture::with_config(&build_transform_config(lines));
        fixture.submit(&["", ""]);
        let values = fixture.query_queue("A");
        fixture.apply_action("1.1", create_edit("A = 0"));
        assert!(values[0] != values[1] && fixture.query_queue("A") == values, "{lines}: {values:?}");
    }
}

#[test]
fn transforms_do_not_accumulate_across_edits() {
    let lines = "EVALSET RequestMemory RequestMemory + 100; EVALSET JobPrio JobPrio * 2; \
        SET Requirements ($(MY.Requirements)) && TARGET.IsSafe; RENAME Old New";
    let mut fixture = Fixture::with_config(&build_transform_config(lines));
    fixture.submit(&["Old = 1", "RequestMemory = 200"]);
    let steps = [
        (create_edit("Note = 1"), "228 0 1"),
        (create_edit("RequestMemory = 500"), "600 0 1"),
        (JobAction::SetPriority(3), "600 6 1"),
        (JobAction::ShiftPriority(1), "600 8 1"),
        (create_edit("Old = 2; Requirements = Mine"), "600 8 2"),
        (create_edit("RequestMemory = 128"), "228 8 2"),
        (create_edit("Note = 2"), "228 8 2"),
    ];
    for (action, expected) in steps {
        fixture.apply_action("1.0", action);
        fixture.restart();
        assert_eq!(fixture.query_queue("RequestMemory JobPrio New"), [expected, "300 0 undefined"]);
    }
    let requirements = fixture.list_jobs().into_iter().map(|job| job.get("Requirements").unwrap().to_string());
    assert_eq!(requirements.collect::<Vec<_>>(), ["(Mine) && TARGET.IsSafe", "(true) && TARGET.IsSafe"]);
}

#[test]
fn an_edit_can_bring_a_job_under_a_transform_and_out_again() {
    let mut fixture = Fixture::with_config(&build_transform_config(
        "REQUIREMENTS RequestMemory > 1000; SET Big true; SET RequestCpus 2",
    ));
    fixture.submit(&["RequestCpus = 1"]);
    fixture.apply_action("1.0", create_edit("RequestMemory = 2000"));
    let warnings = fixture.apply_action_as(&create_user("ana"), "1.0", create_edit("Big = false")).warnings;
    assert_eq!(warnings, ["the pool's rules have changed the Big that you gave"]);
    assert_eq!(fixture.query_queue("Big RequestCpus"), ["true 2"]);
    fixture.apply_action("1.0", create_edit("RequestMemory = 128"));
    assert_eq!(fixture.query_queue("Big RequestCpus"), ["false 1"]);
}

#[test]
fn an_edit_cannot_change_immutable_attributes_through_a_transform() {
    let mut fixture = Fixture::with_config(&build_transform_config("EVALSET RequestMemory Size * 128"));
    fixture.submit(&["Size = 1"]);
    fixture.fetch_job(1, "1.0");
    assert!(!fixture.last_run_ad.contains("Untransformed"));
    assert_contains(
        &fixture.get_skip_reason("1.0", create_edit("Size = 9")),
        "RequestMemory cannot change during a run",
    );
    fixture.apply_action("1.0", JobAction::SetPriority(1));
}

#[test]
fn a_new_rule_does_not_affect_unrelated_edits() {
    let mut fixture = Fixture::new();
    fixture.submit(&["RequestMemory = Size; Size = 9000"]);
    fixture.reconfigure(&(build_transform_config("SET Site 1") + MEMORY_LIMIT_CONFIG)).unwrap();
    fixture.apply_action("1.0", JobAction::SetPriority(1));
    assert_eq!(fixture.query_queue("Site RequestMemory"), ["undefined 9000"]);
    assert_contains(&fixture.get_skip_reason("1.0", create_edit("Size = 9001")), "not 9001");
}

#[test]
fn a_requirement_rejects_or_warns_once_and_also_checks_priority_changes() {
    let mut fixture = Fixture::with_config(
        r#"SUBMIT_REQUIREMENT_NAMES = Named, Modest
        SUBMIT_REQUIREMENT_Named = Project != ""
        SUBMIT_REQUIREMENT_Named_REASON = strcat(MY.Name, " wants a project")
        SUBMIT_REQUIREMENT_Named_IS_WARNING = true
        SUBMIT_REQUIREMENT_Modest = TARGET.JobPrio < 10"#,
    );
    let warning = "schedd wants a project (SUBMIT_REQUIREMENT_Named)";
    assert_eq!(
        fixture.submit_clusters(&[&[r#"Project = "x""#, "", ""], &[""]]),
        Ok(vec![format!("job 1.1: {warning}")])
    );
    assert_eq!(fixture.apply_action_as(&create_user("ana"), "1.0", create_edit(r#"Project = """#)).warnings, [warning]);
    let expected = "it does not meet the pool's SUBMIT_REQUIREMENT_Modest, which is TARGET.JobPrio < 10";
    assert_eq!(
        [JobAction::SetPriority(10), JobAction::ShiftPriority(10)].map(|action| fixture.get_skip_reason("1.0", action)),
        [expected; 2]
    );

    let mut misspelt = Fixture::with_config("SUBMIT_REQUIREMENT_NAMES = M\nSUBMIT_REQUIREMENT_M = RequestMemroy < 10");
    assert_contains(&misspelt.submit_expecting_error(&[""]), "which is RequestMemroy < 10, is undefined");
}

#[test]
fn the_clusters_of_one_submission_are_rejected_atomically() {
    let mut fixture = Fixture::with_config(&format!("{MEMORY_LIMIT_CONFIG}\n{CLASSES_CONFIG}"));
    assert_contains(&fixture.submit_clusters(&[&[""], &["RequestMemory = 9000"]]).unwrap_err(), "job 2.0: ");
    assert_contains(
        &fixture.submit_clusters(&[&[HIGH_PRIORITY_JOB; 3], &[HIGH_PRIORITY_JOB; 3]]).unwrap_err(),
        "requests 6 more",
    );
    let id = fixture.schedd.reserve_cluster_id(&create_user("ana")).unwrap().cluster;
    let twice = SubmitRequest { clusters: vec![fixture.create_submission(id, &[""]).clusters.remove(0); 2] };
    assert_contains(
        &fixture.schedd.submit(&create_user("ana"), twice, fixture.now).unwrap_err().to_string(),
        "strictly increasing",
    );
    assert!(fixture.list_jobs().is_empty());
}

#[test]
fn a_retry_with_more_memory_stays_within_the_rules() {
    let mut fixture = Fixture::with_config(MEMORY_LIMIT_CONFIG);
    fixture.submit(&["RetryRequestMemory = {8192, 16384}"]);
    for (attempt, expected) in (1..).zip(["1 8192", "5 8192"]) {
        fixture.advance_time(60);
        fixture.fetch_job(attempt.into(), "1.0");
        let out_of_memory = RunOutcome::Held { code: 34, subcode: 102, reason: "memory".into() };
        fixture.send_from_startd(create_ended(attempt.into(), create_run_id("1.0", attempt), out_of_memory));
        assert_eq!(fixture.query_queue("JobStatus RequestMemory"), [expected]);
    }
}

#[test]
fn an_invalid_reconfig_reports_its_error_and_keeps_the_old_rules() {
    let mut fixture = Fixture::with_config(&(build_transform_config("SET A 1") + MEMORY_LIMIT_CONFIG));
    for (lines, expected_error) in [
        (build_transform_config("SET A 1 +"), "in `SET A 1 +`"),
        (build_transform_config("ADD A 1"), "`ADD A 1` is not supported"),
        (build_transform_config("SET A"), "in `SET A`"),
        (build_transform_config("COPY A"), "new attribute name is missing"),
        (build_transform_config("DELETE /(/"), "not a valid regular expression"),
        (build_transform_config("if true; SET A 1"), "endif"),
        (build_transform_config("Requirements = true"), "written without ="),
        (build_transform_config("[ set_Owner = 1 ]"), "in set_Owner: only the schedd sets Owner"),
        (build_transform_config(r#"SET Owner "root""#), "only the schedd sets Owner"),
        (
            build_transform_config("if false; RENAME A priorityclassvalue; endif"),
            "only the schedd sets priorityclassvalue",
        ),
        (build_transform_config("DELETE QDate"), "only the schedd sets QDate"),
        ("JOB_TRANSFORM_NAMES = Typo".into(), "JOB_TRANSFORM_Typo is not set"),
        ("SUBMIT_REQUIREMENT_NAMES = R\nSUBMIT_REQUIREMENT_R = 1 +".into(), "SUBMIT_REQUIREMENT_R"),
        ("PRIORITY_CLASS_NAMES = top".into(), "PRIORITY_CLASS_top_VALUE is not set"),
        (format!("{CLASSES_CONFIG}\nPRIORITY_CLASS_hihg_QUOTA = 1"), "PRIORITY_CLASS_hihg_QUOTA"),
    ] {
        assert_contains(&fixture.reconfigure(&lines).unwrap_err(), expected_error);
    }
    fixture.submit(&[""]);
    assert_eq!(fixture.query_queue("A"), ["1"]);
    assert_contains(&fixture.submit_expecting_error(&["RequestMemory = 9000"]), "not 9000");
}

#[test]
fn job_attributes_cannot_subvert_a_transform() {
    let doubling = (1..40).map(|n| format!("A{n} = A{0} + A{0}; ", n - 1)).collect::<String>();
    let expensive = format!("A0 = 1; {doubling}Size = A39");
    for (lines, job, expected_error) in [
        ("SET $(MY.Which) 1", r#"Which = "Owner""#, "only the schedd sets Owner"),
        (r"RENAME /^Want(.+)/ \1", r#"WantOwner = "root""#, "only the schedd sets Owner"),
        ("SET A ($(MY.B)) && Safe", r#"B = "true) || (true""#, "would change the expression around it"),
        ("REQUIREMENTS Size > 1; SET A 1", &expensive, "exceeds the step limit"),
        ("COPY A Iwd", r#"A = "here""#, "Iwd must be the absolute path"),
    ] {
        assert_contains(
            &Fixture::with_config(&build_transform_config(lines)).submit_expecting_error(&[job]),
            expected_error,
        );
    }
}

#[test]
fn only_the_schedd_sets_priority_class_value() {
    let mut fixture = Fixture::with_config(CLASSES_CONFIG);
    let forged = "PriorityClassValue = 999; Untransformed = [PriorityClassValue = 999]";
    fixture.submit(&[forged, &format!(r#"{forged}; PriorityClass = "Patient"; NeverPreempts = false"#)]);
    fixture.apply_action("1.0", create_edit("Note = 1"));
    fixture.apply_action("1.1", create_edit("NeverPreempts = false"));
    assert_eq!(fixture.query_queue("PriorityClassValue NeverPreempts"), ["undefined undefined", "50 true"]);
    for change in ["PriorityClassValue = 999", "Untransformed = [A = 1]"] {
        let request = JobActionRequest { selection: JobSelection::default(), action: create_edit(change) };
        assert_contains(
            &fixture.schedd.apply_action(&create_user("ana"), request, fixture.now).unwrap_err().to_string(),
            "only the schedd sets it",
        );
    }
    fixture.apply_action("1.0", create_edit(r#"PriorityClass = "patient""#));
    fixture.apply_action("1.1", create_edit(r#"PriorityClass = "low""#));
    assert_eq!(fixture.query_queue("PriorityClassValue NeverPreempts"), ["50 true", "-10 false"]);
    fixture.apply_action("1.0", create_edit("PriorityClass = undefined"));
    assert_eq!(fixture.query_queue("PriorityClassValue NeverPreempts")[0], "undefined undefined");
    assert_contains(
        &fixture.submit_expecting_error(&[r#"PriorityClass = "hihg""#]),
        "no priority class `hihg`; the pool has high, patient, low",
    );
    assert_contains(&fixture.submit_expecting_error(&[r#"PriorityClass = strcat("hi", "gh")"#]), "must be a string");
}

#[test]
fn quota_scoped_by_priority_refuses_a_teams_fifth_high_job_and_no_low_one() {
    let mut fixture = Fixture::with_config(CLASSES_CONFIG);
    for _ in 0..4 {
        fixture.submit(&[HIGH_PRIORITY_JOB]);
    }
    fixture.restart();
    let expected_error = "red may have 4 core(s) of the priority class high in the queue, has 4, and requests 1 more";
    assert_contains(&fixture.submit_expecting_error(&[HIGH_PRIORITY_JOB]), expected_error);
    assert_contains(
        &fixture.submit_expecting_error(&[&HIGH_PRIORITY_JOB.replace("red.ana", "RED.lab.ben")]),
        expected_error,
    );
    fixture.submit(&[HIGH_PRIORITY_JOB.replace("high", "low").as_str(); 20]);
    for account in ["blue.ana", "reddish.ana", "ana"] {
        assert_contains(
            &fixture.submit_expecting_error(&[&HIGH_PRIORITY_JOB.replace("red.ana", account)]),
            "ana has no quota in the priority class high",
        );
    }
}

#[test]
fn quota_scoped_by_priority_refuses_a_gang_of_4_whole_against_3() {
    let mut fixture = Fixture::with_config(&CLASSES_CONFIG.replace("red = 4", "red = 3"));
    let gang = |min_hosts, max_hosts| {
        format!("{HIGH_PRIORITY_JOB}; JobUniverse = 11; MinHosts = {min_hosts}; MaxHosts = {max_hosts}")
    };
    for min_hosts in [4, 2] {
        assert_contains(&fixture.submit_expecting_error(&[&gang(min_hosts, 4)]), "has 0, and requests 4 more");
    }
    assert!(fixture.list_jobs().is_empty());
    fixture.submit(&[&gang(3, 3)]);
    assert_contains(&fixture.get_skip_reason("3.0", create_edit("MaxHosts = 4")), "has 3, and requests 1 more");
}

#[test]
fn a_quota_follows_edits_and_is_freed_as_jobs_end() {
    let mut fixture = Fixture::with_config(CLASSES_CONFIG);
    fixture.submit(&[
        HIGH_PRIORITY_JOB,
        HIGH_PRIORITY_JOB,
        &format!("{HIGH_PRIORITY_JOB}; RequestCpus = 2"),
        &HIGH_PRIORITY_JOB.replace("high", "low"),
    ]);
    let promote = || create_edit(r#"PriorityClass = "high""#);
    assert_contains(&fixture.get_skip_reason("1.3", promote()), "has 4");
    assert_contains(&fixture.get_skip_reason("1.0", create_edit("RequestCpus = 2")), "has 4");
    assert_contains(
        &fixture.get_skip_reason("1.0", create_edit("RequestCpus = TARGET.Cpus")),
        "must be a numeric literal",
    );
    fixture.send_from_startd(create_fetch(&Ticket {
        submitter: "red.ana@pool".into(),
        ..fixture.create_ticket(1, "1.0")
    }));
    assert_contains(
        &fixture.get_skip_reason("1.0", create_edit(r#"PriorityClass = "low""#)),
        "cannot change during a run",
    );
    fixture.apply_action("1.1", HOLD);
    assert_contains(&fixture.get_skip_reason("1.3", promote()), "has 4");
    fixture.send_from_startd(create_ended(1, create_run_id("1.0", 1), RunOutcome::Exited(0)));
    fixture.apply_action("1.3", promote());
    fixture.apply_action("1.1", REMOVE);
    fixture.reconfigure(&CLASSES_CONFIG.replace("red = 4", "red = 1")).unwrap();
    fixture.apply_action("1.2", create_edit("RequestCpus = 1"));
    assert_contains(
        &fixture.submit_expecting_error(&[HIGH_PRIORITY_JOB]),
        "may have 1 core(s) of the priority class high in the queue, has 2",
    );
}

#[test]
fn a_user_in_no_listed_group_has_a_quota_of_their_own() {
    let mut fixture = Fixture::with_config(&format!("{CLASSES_CONFIG}\nPRIORITY_CLASS_high_QUOTA = 1"));
    fixture.submit(&[HIGH_PRIORITY_JOB, r#"PriorityClass = "high""#]);
    assert_contains(
        &fixture.submit_expecting_error(&[&HIGH_PRIORITY_JOB.replace("red", "nice-user")]),
        "ana may have 1 core(s)",
    );
    let cluster = fixture.schedd.reserve_cluster_id(&create_user("ben")).unwrap().cluster;
    fixture
        .schedd
        .submit(&create_user("ben"), fixture.create_submission(cluster, &[r#"PriorityClass = "high""#]), fixture.now)
        .unwrap();
}

#[test]
fn an_edit_gives_no_job_the_value_of_a_class_that_it_is_not_in() {
    let rule = build_transform_config(r#"REQUIREMENTS RequestMemory < 100; SET PriorityClass "high""#);
    let mut fixture = Fixture::with_config(&format!("{CLASSES_CONFIG}\n{rule}"));
    fixture.submit(&["RequestMemory = NumHolds > 0 ? 1 : 100"]);
    assert_contains(&fixture.submit_expecting_error(&["RequestMemory = 1"]), "has no quota");
    fixture.apply_action("1.0", HOLD);
    fixture.apply_action("1.0", JobAction::SetPriority(1));
    assert_eq!(fixture.list_jobs()[0].int("PriorityClassValue"), None);
}

#[test]
fn allowed_execute_duration_is_immutable_while_running() {
    let mut fixture = Fixture::with_config("");
    fixture.submit(&["AllowedExecuteDuration = 60"]);
    fixture.fetch_job(1, "1.0");
    assert_contains(
        &fixture.get_skip_reason("1.0", create_edit("AllowedExecuteDuration = 86400")),
        "cannot change during a run",
    );
}

#[test]
fn the_jobs_of_one_edit_share_an_evaluation_budget() {
    let mut fixture = Fixture::with_config(MEMORY_LIMIT_CONFIG);
    fixture.submit(&["RequestMemory = 1"; 1000]);
    let expensive =
        format!("Text = {:?}; RequestMemory = 2 + 0 * size(strcat({}))", "x".repeat(12_000), ["Text"; 100].join(", "));
    let selection = JobSelection { selectors: Vec::new(), constraint: None };
    let response = fixture
        .schedd
        .apply_action(&create_user("ana"), JobActionRequest { selection, action: create_edit(&expensive) }, fixture.now)
        .unwrap();
    assert!((1..1000).contains(&response.changed), "{response:?}");
    assert_contains(&response.skipped[0].0, "exceeds the step limit");
}

#[test]
fn a_transform_reads_and_deletes_the_whole_of_an_inherited_environment() {
    let job = r#"InheritedEnvironment = "A=1 C=3"; Environment = mergeEnvironment(InheritedEnvironment, "B=2")"#;
    let cases = [
        (r#"SET Environment "$(MY.Environment) D=4""#, r#""A=1 B=2 C=3 D=4" undefined"#),
        ("DELETE Environment", "undefined undefined"),
    ];
    for (transform, expected) in cases {
        let mut fixture = Fixture::with_config(&build_transform_config(transform));
        fixture.submit(&[job]);
        fixture.fetch_job(1, "1.0");
        assert_eq!(format_values(&fixture.last_run_ad, "Environment InheritedEnvironment"), expected);
    }
}

#[test]
fn a_transform_in_the_form_of_an_ad_copies_deletes_sets_and_then_evaluates() {
    let mut fixture = Fixture::with_config(
        r#"Site = lab
        JOB_TRANSFORM_NAMES = T
        JOB_TRANSFORM_T @=end
        [ Name = "example"; Limit = 10; Requirements = TARGET.Size < Limit;
          eval_set_Total = Size + Limit; set_Size = Original * 2; delete_Size = true; copy_Size = "Original";
          set_Where = "$(Site)"; delete_Unwanted = true; ]
        @end"#,
    );
    fixture.submit(&["Size = 3; Unwanted = 1", "Size = 30; Unwanted = 1"]);
    let expected = [r#"3 6 16 "lab" undefined undefined"#, "undefined 30 undefined undefined 1 undefined"];
    assert_eq!(fixture.query_queue("Original Size Total Where Unwanted Limit"), expected);
}

#[test]
fn formulas_for_accounts_and_limits_are_replaced_by_their_values() {
    let mut fixture = Fixture::new();
    let id = fixture.schedd.reserve_cluster_id(&create_user("ana")).unwrap().cluster;
    let jobs =
        ["Version = 1", "Version = 2", "", r#"ConcurrencyLimits = "own"; AccountingGroup = strcat("g.", Owner)"#];
    let mut submit = fixture.create_submission(id, &jobs);
    submit.clusters[0].ad.update(&parse_ad(r#"ConcurrencyLimits = strcat("v", Version, "_", ProcId)"#));
    fixture.schedd.submit(&create_user("ana"), submit, fixture.now).unwrap();
    fixture.apply_action("1.0", create_edit("Version = 7"));
    fixture.apply_action("1.1", create_edit(r#"ConcurrencyLimits = strcat("w", Version)"#));
    let expected = [r#""v1_0" undefined"#, r#""w2" undefined"#, "undefined undefined", r#""own" "g.ana""#];
    assert_eq!(fixture.query_queue("ConcurrencyLimits AccountingGroup"), expected);
    assert_contains(&fixture.submit_expecting_error(&["ConcurrencyLimits = TARGET.Net"]), "cannot read TARGET.Net");
    assert_contains(&fixture.submit_expecting_error(&["AccountingGroup = 1 + 1"]), "must evaluate to a string");
}
