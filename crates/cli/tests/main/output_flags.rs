//! The forms of query output, queries on files, and `watch_q`.

use crate::harness::{TestDirectory, UNMATCHABLE, assert_contains};

const SLOTS: &str = r#"
    [Name = "a"; Memory = 900; State = "Claimed"; Activity = "Busy"; Arch = "X86_64"; OpSys = "LINUX"; Cpus = 1]
    [Name = "b"; Memory = 2048; State = "Unclaimed"; Activity = "Idle"; Arch = "X86_64"; OpSys = "LINUX"; Cpus = 2]
    [Name = "c<\"&"; Tags = {1, [On = true]}; Text = "\001"; Start = Memory > 1.5]"#;

/// Three jobs in the form of HTCondor's history file.
fn format_history_file() -> String {
    let format_job = |id| format!("ClusterId = {id}\nProcId = 0\nCompletionDate = {id}00\n*** ClusterId = {id}\n");
    [1, 2, 3].map(format_job).concat()
}

#[test]
fn flags_select_and_order_ads_from_files() {
    let directory = TestDirectory::new();
    directory.write("slots", SLOTS);
    directory.write("history", &format_history_file());
    let xml_header = "<?xml version=\"1.0\"?>\n<!DOCTYPE classads SYSTEM \"classads.dtd\">\n<classads>\n";
    let xml_ad = r#"<c>
    <a n="Name"><s>c&lt;"&amp;</s></a>
    <a n="Tags"><l><i>1</i><c><a n="On"><b v="t"/></a></c></l></a>
    <a n="Text"><e>"\001"</e></a>
    <a n="Start"><e>Memory &gt; 1.5</e></a>
</c>"#;
    let cases = [
        ("status -ads slots -sort Memory -af Memory", "900\n2048\nundefined\n"),
        ("status -ads slots -sort -Memory -limit 1 -af Name", "b\n"),
        ("status -ads slots -sort Arch -sort -Cpus -limit 2 -af Name", "b\na\n"),
        ("status -ads slots -debug -avail -long:new -attributes Name", "{\n[ Name = \"b\" ]\n}\n"),
        (
            "status -ads slots -jsonl -attributes Cpus,Tags",
            "{\"Cpus\": 1}\n{\"Cpus\": 2}\n{\"Tags\": [1,{\"On\": true}]}\n",
        ),
        ("status -ads slots -js -const false", ""),
        ("status -ads slots -xml -const false", &format!("{xml_header}</classads>\n")),
        ("status -ads slots -xml -const 'size(Tags)'", &format!("{xml_header}{xml_ad}\n</classads>\n")),
        ("history -file history -forwards -af ClusterId", "1\n2\n3\n"),
        ("history -file history -forwards -limit 1 -fo %d ClusterId", "1"),
        ("history -file history -completedsince 100 -af ClusterId", "3\n2\n"),
        ("history -file history -completedsince '150 + 50' -forwards -af ClusterId", "3\n"),
        ("history -file history -scanlimit 2 -const 'ClusterId < 3' -af ClusterId", "2\n"),
        ("q -jobads history 2 -af:j CompletionDate", "2.0 200\n"),
    ];
    for (command, expected) in cases {
        assert_eq!(directory.run_ok(&format!("condor_{command} 2>&1")), expected, "{command}");
    }
    let states = directory.run_ok("condor_status -ads slots -state -limit 2");
    assert_contains(&states, "Name Cpu  Mem LoadAv KbdIdle State     StateTime Activ ActvtyTime\na      1  900");
    assert_contains(&states, "\n\n             Total Owner Claimed");
    assert_contains(&directory.run_ok("condor_status -ads slots -server"), "b    LINUX     X86_64");
    assert_contains(&directory.run_ok("kuntur status -ads slots -debug -expert 2>&1"), "no effect: -debug, -expert\n");
}

#[test]
fn a_print_format_file_describes_a_table() {
    let directory = TestDirectory::new();
    directory.write("slots", SLOTS);
    let tables = [
        (
            "\u{feff}# sizes\r\nSELECT NOSUMMARY\r\n Name AS 'A B' WIDTH -4\r\n Memory AS MEM WIDTH 9 PRINTAS READABLE_MB OR ??\r\n\
             Cpus * 2 AS N PRINTF %02d\r\nGROUP BY Memory DESCENDING\r\n",
            "A B  MEM       N\nc<\"& ?????????\nb       2.0 GB 04\na     900.0 MB 02\n",
        ),
        (
            "SELECT BARE LABEL SEPARATOR : FIELDSUFFIX ;\nstrcat(Name, \" AS \") AS X\nState WIDTH 3 TRUNCATE\n\
             WHERE Cpus == 1 ||\n Cpus == 2\nAND Memory > 1000",
            "X:b AS ; State:Unc\n",
        ),
        (
            "SELECT NOHEADER\nName NOSUFFIX\nState NOPREFIX PRINTAS ACTIVITY_CODE\nWHERE Cpus\nSUMMARY NONE",
            "aCb\nbUi\n",
        ),
    ];
    for (text, expected) in tables {
        directory.write("format", text);
        assert_eq!(directory.run_ok("condor_status -ads slots -pr format"), expected, "{text}");
    }
    directory.write("history", &format_history_file());
    directory.write("format", "SELECT\nClusterId\nWHERE ClusterId == 2");
    assert_contains(
        &directory.run_ok("condor_q -jobads history -pr format"),
        "ClusterId\n2\n\nTotal for query: 1 jobs",
    );
    directory.write("format", "SELECT BARE\nClusterId\nGROUP BY CompletionDate");
    assert_eq!(directory.run_ok("condor_history -file history -pr format -limit 1"), "1\n");
    let errors = [
        ("", "format has no SELECT line"),
        ("Name", "format:1: expected SELECT"),
        ("SELECT FROM AUTOCLUSTER", "format:1: SELECT FROM is not supported"),
        ("SELECT\n\nName AS", "format:3: AS needs a value"),
        ("SELECT\nName AS \"X", "format:2: a closing \" is missing"),
        ("SELECT\nName PRINTAS GRID_STATUS", "format:2: PRINTAS GRID_STATUS is not supported"),
        ("SELECT\nName WIDTH 99999999999", "format:2: WIDTH must be"),
        ("SELECT\nName\nWHERE 1 +", "format:3: cannot parse the expression"),
    ];
    for (text, expected) in errors {
        directory.write("format", text);
        assert_contains(&directory.run_expecting_failure("condor_status -ads slots -pr format"), expected);
    }
}

#[test]
fn watch_q_and_event_logs_follow_the_queue() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    assert_eq!(directory.run_ok("condor_watch_q 2>&1"), "warning: no jobs found\n");
    assert_eq!(directory.run_ok("condor_status -startd -af MyType TotalInUseCpus State"), "StartD 0 undefined\n");
    assert_contains(&directory.run_ok("condor_status -startd"), " 1024.0 MB ");
    directory.write_submit_file("exit 3", &format!("log = job.log\nqueue 2\n{UNMATCHABLE}\nqueue 2"));
    directory.run_ok("condor_submit job.sub && condor_wait -num 2 job.log && condor_hold 1.3 -reason paused");
    for (flags, first_cells) in [("", "ID: 1"), ("-clusters 1 -groupby cluster", "1"), ("-files job.log", "ID: 1")] {
        let report =
            directory.run_expecting_failure(&format!("condor_watch_q {flags} -exit all,done -exit any,held,1"));
        let row = report.lines().nth(1).unwrap().split_whitespace().collect::<Vec<_>>().join(" ");
        assert_eq!(row, format!("{first_cells} 1 1 - 2 4 1.2 ... 1.3 [###############-------!!!!!!!!]"));
        assert_contains(&report, "\nTotal: 4 jobs; 2 completed, 1 idle, 1 held\n");
    }
    assert_eq!(
        directory.run_ok("condor_history -userlog job.log -af ProcId JobStatus 'ExitCode ?: HoldReason'"),
        "0 4 3\n1 4 3\n2 1 undefined\n3 5 paused\n"
    );
    assert_eq!(directory.run_ok("condor_q -userlog job.log -hold -af ProcId"), "3\n");

    directory.run_ok("condor_qedit 1.3 request_memory = 1.5G request_disk=2M");
    assert_eq!(directory.run_ok("condor_q 1.3 -af RequestMemory RequestDisk"), "1536 2048\n");
    let error = directory.run_expecting_failure("condor_release 1.3 -constraint 'HoldReasonCode == 34'");
    assert_eq!(error, "job 1.3: no match for the constraint HoldReasonCode == 34\n");

    let mut watcher = directory.start("condor_watch_q -groupby log -exit none,active,7 > watch.log");
    directory.wait_until_logged("watch", "/job.log ");
    directory.run_ok("condor_rm 1");
    assert_eq!(watcher.wait_for_exit(), Some(7));
    assert_contains(&directory.run_ok("condor_watch_q -clusters 1 -exit all,done"), "Total: 4 jobs; 4 completed\n");
    assert_eq!(directory.run_ok("condor_history -forwards -const 'JobStatus == 3' -af ProcId"), "2\n3\n");
}
