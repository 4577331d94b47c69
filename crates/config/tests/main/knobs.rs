use std::fmt::Write;
use std::time::Duration;

use kuntur_config::{Config, knobs};

use crate::{assert_rejected, format_warnings};

#[test]
fn getters_convert_and_fall_back_on_the_table() {
    let config = Config::parse("NUM_CPUS = 7 * 0.5\nMATCH_TIMEOUT =\nON = Yes\nL = a, b  c,\nUID_DOMAIN =").unwrap();
    assert_eq!(config.get_integer("num_cpus"), Ok(Some(3)));
    assert_eq!(config.get_bool("ON"), Ok(Some(true)));
    assert_eq!(config.get_list("L"), ["a", "b", "c"]);
    assert_eq!(config.get_number("PRIORITY_HALFLIFE"), Ok(Some(86400.0)));
    assert_eq!(config.get_text("FILESYSTEM_DOMAIN"), config.get_text("FULL_HOSTNAME"));
    assert_eq!(config.get_integer("NUM_SLOTS_TYPE_12"), Ok(Some(0)));
    assert_eq!(config.get_text("UID_DOMAIN"), None);
    assert_eq!(config.get_required("MATCH_TIMEOUT"), Ok(Duration::from_secs(120)));
    assert_eq!(
        config.get_integer("L").unwrap_err().to_string(),
        "configuration:4: L: expected an integer, not `a, b  c,`"
    );
    assert!(config.get_integer("DETECTED_MEMORY").unwrap() > Some(0));
}

#[test]
fn a_daemon_sees_its_own_definitions_first() {
    let config =
        Config::parse("A = all\nSTARTD.A = $(A) mine\nB = $(A)\nSTARTD.C_Two = 2\nc_one = 1\nC_None =").unwrap();
    assert_eq!(config.for_daemon("startd").get_text("B").unwrap(), "all mine");
    assert_eq!(config.for_daemon("SCHEDD").get_text("B").unwrap(), "all");
    let pair = |name: &str, rest: &str| (name.to_owned(), rest.to_owned());
    assert_eq!(config.for_daemon("STARTD").find_with_prefix("C_"), [pair("c_one", "one"), pair("C_Two", "Two")]);
    assert_eq!(config.find_with_prefix("C_"), [pair("c_one", "one")]);
    assert_eq!(config.find_with_suffix("_ONE"), [pair("c_one", "c")]);
}

#[test]
fn an_invalid_knob_rejects_the_file() {
    let cases = [
        ("\nNUM_CPUS = many", ":2: NUM_CPUS: expected an integer"),
        ("NUM_CPUS = 1.5", "expected an integer"),
        ("NUM_CPUS = 4 # all of them", "# starts a comment only at the start of a line"),
        ("UID_DOMAIN = pool # ours", "# starts a comment only at the start of a line"),
        ("GROUP_NAMES = a, b # ours", "# starts a comment only at the start of a line"),
        ("UID_DOMAIN = \"pool\"", ":1: UID_DOMAIN: `\"pool\"` has quotes, which would be part of the value"),
        ("SITE = 'x'\nstartd.startd_name = $(SITE)", ":2: startd.startd_name: `'x'` has quotes"),
        ("GROUP_NAMES = a, \"b\"", ":1: GROUP_NAMES: `a, \"b\"` has quotes"),
        ("FULL_HOSTNAME = \"node\"", ":1: FULL_HOSTNAME: `\"node\"` has quotes"),
        ("NEGOTIATOR_PORT = 70000", "`70000` is out of range"),
        ("PRIORITY_HALFLIFE = 0", "out of range"),
        ("DEFAULT_PRIO_FACTOR = nan", "expected a number"),
        ("MAXJOBRETIREMENTTIME = \"1h\"", ":1: MAXJOBRETIREMENTTIME: expected a number or a boolean, not the string"),
        ("SLOT_TYPE_1_RANK = (\"x\")", "not the string"),
        ("SLOT_WEIGHT = \"x\"", "not the string"),
        ("PREEMPTION_RANK = \"x\"", "not the string"),
        ("START = \"true\"", "not the string"),
        ("\nuse POLICY : Preempt_If(NOPE)", ":2: the template takes a macro's name, and NOPE is not defined"),
        ("use POLICY : Want_Hold_If(LARG, 1, x)\nLARGE = true", "LARG is not defined; did you mean LARGE?"),
        ("use POLICY : Preempt_If(Cpus > 1)", ":1: Preempt_If takes the name of a macro"),
        ("use FEATURE : GPUs(-divide 2)", ":1: GPUs takes no arguments"),
        ("use POLICY : Want_Hold_If", ":1: Want_Hold_If takes the name of a macro"),
        ("START = (a", "START: not a ClassAd expression"),
        ("SLOT_TYPE_3_PARTITIONABLE = perhaps", "expected true or false"),
        ("NUM_CPUS = $(N)\nN = 1\nSTARTD.N = x", ":1: NUM_CPUS: expected an integer"),
        ("\nSCHEDD.job_router_entries = x", ":2: SCHEDD.job_router_entries is not supported"),
    ];
    for (text, expected) in cases {
        assert_rejected(text, expected);
    }
}

#[test]
fn quotes_are_kept_where_they_are_significant() {
    for (name, text) in [("STARTD_CRON_a_ARGS", "\"-x 'y z'\""), ("EXECUTE", "/home/o'neil"), ("Team", "\"optics\"")] {
        assert_eq!(Config::parse(&format!("{name} = {text}")).unwrap().get_text(name).unwrap(), text);
    }
}

#[test]
fn definitions_without_effect_get_a_warning() {
    let cases: [(&str, &[&str]); _] = [
        ("NUM_CPU = 4", &["configuration:1: NUM_CPU is not a knob and nothing uses it; did you mean NUM_CPUS?"]),
        ("Flavour = 1", &["configuration:1: Flavour is not a knob and nothing uses it"]),
        ("Flavour = 1\nSTARTD_ATTRS = $(STARTD_ATTRS) FLAVOUR", &[]),
        ("SLOT_TYPE_2_STARTD_ATTRS = Rack\nSLOT_TYPE_2_Rack = 1\nslot10_Rack = 2", &[]),
        ("OWN = 1\nRANK = $INT(own)", &[]),
        ("use POLICY : Hold_If_Memory_Exceeded, Hold_If_Runtime_Exceeds(60)", &[]),
        ("use POLICY : Preempt_If(LATER)\nLATER = Cpus > 1\nWANT_HOLD_REASON = \"why\"", &[]),
        ("OWN = 1\nif defined OWN\nendif\nif $(OTHER)\nendif", &[]),
        ("OWN_LOG = 1\nRANK = $(OWN_LOG)", &[]),
        ("RANK = 1$(DETECTED_CPU)", &["configuration:1: $(DETECTED_CPU) is not defined; did you mean DETECTED_CPUS?"]),
        (
            "JOB_TRANSFORM_A = SET X 1",
            &["configuration:1: JOB_TRANSFORM_A has no effect: JOB_TRANSFORM_NAMES does not list A"],
        ),
        (
            "SUBMIT_REQUIREMENT_NAMES = m\nSUBMIT_REQUIREMENT_M = true\nSUBMIT_REQUIREMENT_M_WARNING = true",
            &[
                "configuration:3: SUBMIT_REQUIREMENT_M_WARNING has no effect: SUBMIT_REQUIREMENT_NAMES does not list M_WARNING",
            ],
        ),
        ("PRIORITY_CLASS_NAMES = a\nRANK = 1\nuse POLICY : Priority_Classes", &[]),
        (
            "PRIORITY_CLASS_NAMES = a\nuse POLICY : Priority_Classes\nRANK = 1",
            &["configuration:1: PRIORITY_CLASS_NAMES has no effect on this host's RANK; \
               add `use POLICY : Priority_Classes` after the last definition of RANK"],
        ),
        ("\nwarning : old file", &["configuration:2: old file"]),
    ];
    for (text, expected) in cases {
        assert_eq!(format_warnings(&Config::parse(text).unwrap()), expected, "{text}");
    }
}

#[test]
fn every_default_is_valid() {
    let config = Config::default();
    for knob in knobs::iter().filter(|knob| !knob.default.is_empty()) {
        let name = knob.name.replace("<n>", "1");
        assert_eq!(knob.value_type.validate(&config.get_text(&name).unwrap_or_default()), Ok(()), "{name}");
    }
}

#[test]
fn the_reference_page_matches_the_table() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/admins/configuration.md");
    let page = std::fs::read_to_string(path).unwrap();
    let mut expected = page.split_inclusive("-->\n").next().unwrap().to_owned();
    for (heading, knobs) in knobs::SECTIONS {
        write!(expected, "\n### {heading}\n\n| Knob | Type | Default | Read at | Meaning |\n|---|---|---|---|---|\n")
            .unwrap();
        for knob in *knobs {
            let default = if knob.default.is_empty() { String::new() } else { format!("`{}`", knob.default) };
            let read_at = if knob.needs_restart { "start-up" } else { "reconfig" };
            let cells =
                [&format!("`{}`", knob.name), &knob.value_type.to_string(), &default, read_at, knob.description];
            writeln!(expected, "| {} |", cells.map(|cell| cell.replace('|', "\\|")).join(" | ")).unwrap();
        }
    }
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, expected).unwrap();
    } else {
        assert!(
            page == expected,
            "docs/admins/configuration.md is stale; run: UPDATE_DOCS=1 cargo test -p kuntur-config"
        );
    }
}

#[test]
fn a_hold_with_no_reason_names_its_macro() {
    let config = Config::parse("Big = Cpus > 1\nuse POLICY : Want_Hold_If(Big)").unwrap();
    assert_eq!(
        config.get_text("WANT_HOLD_REASON").unwrap(),
        r#"ifThenElse((Cpus > 1) =?= true, "Big is true", undefined)"#
    );
}
