//! Unsatisfiable conditions, and typos in attribute names.

use kuntur_config::Config;

fn find_errors(text: &str) -> String {
    Config::parse(text).unwrap().find_unsatisfiable_conditions().iter().map(ToString::to_string).collect()
}

#[test]
fn an_unsatisfiable_condition_is_reported_with_its_cause() {
    let cases = [
        ("START = false", ":1: START: the expression is always false"),
        ("ON = 0\nSTARTD.START = $(ON) && Cpus > 1", ":2: START: the expression is always false"),
        ("SLOT_TYPE_1_START = 2 < 1", "`2 < 1` is false"),
        ("START = Memory > 4096 && Cpus > 1 && (1024 >= (memory))", "`Memory > 4096` and `1024 >= (memory)` exclude"),
        (r#"START = Owner == "ana" && Owner == "ben""#, "exclude each other"),
        (r#"START = Owner == "ana" && Owner != "ANA""#, "exclude each other"),
        ("SUSPEND = Busy && !Busy", "`Busy` and `!Busy` exclude"),
        ("PREEMPT = false || Owner == undefined", "no value makes `Owner == undefined` true"),
        ("KILL = Late && (X > 1 && X < 1 || Y =?= undefined && Y > 0)", "`X > 1` and `X < 1`"),
        ("PREEMPTION_REQUIREMENTS = time() - JobStart > 60 && time() - JobStart < 30", "exclude each other"),
        (r#"SYSTEM_PERIODIC_HOLD = regex("a", Owner)"#, "there is no function regex"),
    ];
    for (text, expected) in cases {
        assert!(find_errors(text).contains(expected), "{text} gave {:?}", find_errors(text));
    }
}

#[test]
fn a_satisfiable_or_disabled_condition_is_not_reported() {
    for text in [
        "",
        "use POLICY : Desktop\nuse POLICY : Fair_Share_Preemption",
        "PREEMPT = false\nON = false\nSUSPEND = $(ON) && Busy",
        "RANK = 0 && X",
        "START = X > 1 && X < 2",
        "START = X >= 1 && X <= 1 && X && X == true",
        "START = X != 1 && X != 2 && X =!= undefined",
        "START = X == 1 && X =!= 1",
        "START = X > 9007199254740992 && X < 9007199254740994",
        "START = MY.Memory > 2 && TARGET.Memory < 1",
        "START = MY.Healthy",
        "START = time() > 0 && CurrentTime > 0",
        "START = random(2) == 0 && random(2) == 1",
        r#"START = X != "a" && X != "b" && X > "a" && X < "b""#,
        r#"START = X == "ana" && X =!= "ana""#,
        "START = X > 1 && X < 1 || Y",
    ] {
        assert_eq!(find_errors(text), "", "{text}");
    }
}

#[test]
fn attribute_typos_are_reported_and_site_macros_are_not() {
    let cases = [
        (
            "START = MY.KeybordIdle > 900",
            "START: KeybordIdle is not an attribute that Kuntur sets; did you mean KeyboardIdle?",
        ),
        ("STARTD.RANK = TARGET.Owner == ana", r#"RANK: ana is an attribute reference; for a string, write "ana""#),
        ("START = Yes", "START: Yes is a reference to an undefined attribute; write true"),
        ("use POLICY : Desktop\nuse POLICY : Fair_Share_Preemption, Least_Loaded, Hold_If_Cpus_Exceeded", ""),
        ("START = LoadAvg5 < 1 && RequestTpus > 0 && NumJobStarts < 3 && keyboardidle > 1", ""),
        ("START = Owner == boss && Owner == MachineOwner && user == remoteuser\nSTARTD_ATTRS = Boss\nBoss = 1", ""),
    ];
    for (text, expected) in cases {
        let errors = Config::parse(text).unwrap().find_attribute_typos();
        assert_eq!(errors.iter().map(|error| &*error.message).collect::<String>(), expected, "{text}");
    }
}

#[test]
fn an_attribute_that_only_htcondor_publishes_is_reported() {
    let cases = [
        ("START = Mips > 1000", "START: HTCondor publishes Mips and Kuntur does not, so it is undefined"),
        ("SUSPEND = Cpus > 1\nPREEMPT = SUSPEND", "PREEMPT: HTCondor publishes SUSPEND and Kuntur does not"),
        ("SCHEDD.SYSTEM_PERIODIC_HOLD = BlockWriteKbytes > 9", "publishes BlockWriteKbytes"),
        ("START = Mips > 1000\nMips = 2000\nSTARTD_ATTRS = MIPS", ""),
        ("use POLICY : Desktop, Least_Loaded, Fair_Share_Preemption, Hold_If_Disk_Exceeded", ""),
    ];
    for (text, expected) in cases {
        let errors = Config::parse(text).unwrap().find_missing_attributes();
        let message: String = errors.iter().map(|error| &*error.message).collect();
        assert!(message.contains(expected) && message.is_empty() == expected.is_empty(), "{text} gave {message}");
    }
}

#[test]
fn a_rank_that_one_undefined_term_discards_is_reported() {
    let cases = [
        (r#"RANK = (TARGET.Urgent =?= true) * 10 + (TARGET.Team == "a") * 5"#, true),
        (r#"SLOT_TYPE_1_RANK = RequestCpus + ifThenElse(Team == "a", 5, 0)"#, true),
        (r#"RANK = (Team == "a") * 10 + (Team == "b") * 5 + 1"#, false),
        (r#"RANK = (Owner == "ana") + (Team =?= "a") + (((Site == "b") * 5) ?: 0)"#, false),
        ("RANK = (Owner == Team) + RequestCpus\nTeam = \"a\"\nSTARTD_ATTRS = Team", false),
        ("RANK = Team == \"a\"\nuse POLICY : Priority_Classes", false),
    ];
    for (text, is_reported) in cases {
        let errors = Config::parse(text).unwrap().find_undefined_rank_terms();
        assert_eq!(errors.len(), usize::from(is_reported), "{text}");
        assert!(
            errors.iter().all(|error| error.message.contains("RANK: for a job without Team, one term is undefined"))
        );
    }
}
