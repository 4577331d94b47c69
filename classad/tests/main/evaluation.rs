//! Behaviour that the conformance suites do not cover: the clock, random numbers, `evaluate_alone` and HTCondor's
//! defects.

use kuntur_classad::{Ad, Context, Value};

use crate::{evaluate, parse_ad, parse_expr};

#[test]
fn edge_cases_outside_the_conformance_suites() {
    let cases = [
        ("pow(-2, 3)", "-8"),
        ("stricmp(error, undefined)", "undefined"),
        ("member(undefined, error)", "undefined"),
        (r#"substr("abc", error, undefined)"#, "undefined"),
        ("versionGE(undefined, error)", "undefined"),
        (r#"version_in_range(error, "1", undefined)"#, "undefined"),
        (r#"regexp(undefined, error)"#, "error"),
        ("join(undefined)", "undefined"),
        ("absTime(undefined, undefined)", "error"),
        (r#"anyCompare("IS", {1}, 1)"#, "error"),
        (r#"anyCompare("<", {undefined, 1}, 2)"#, "false"),
        (r#"relTime("01:30")"#, "relTime(90)"),
        (r#"relTime("1d 2h 3m 4.5s")"#, "relTime(93784.5)"),
        (r#"relTime(strcat("1+", "00:00:01"))"#, "relTime(86401)"),
        (r#"relTime("soon")"#, "error"),
        (r#"stringListMax("-3,-1")"#, "-1"),
        ("string(absTime(4102444800, 0))", r#""2100-01-01T00:00:00-00:00""#),
        ("absTime(9223372036854775807)", "error"),
        ("absTime(0, 86400)", "error"),
        ("relTime(1) / 0", "error"),
        ("int(1e30)", "error"),
        (r#"floor(real("NaN"))"#, "error"),
        ("quantize(-9223372036854775808, -1)", "-9223372036854775808"),
        ("quantize(-5, 2)", "-4"),
        (r#"substr("abc", -9223372036854775808, 9223372036854775807)"#, r#""abc""#),
        (r#"replaceAll("x*", "ab", "-")"#, r#""-a-b-""#),
        (r#"regexp("^a[ñ]+ñ$", "aññ")"#, "true"),
        (r#"regexp("\\<a\\>", "<a>")"#, "true"),
        (r#"regexp("^[\\h[]+$", " [")"#, "true"),
        (r#"versioncmp("1.00", "1.0")"#, "-1"),
        (r#"string(split("a b"))"#, r#""{ \"a\",\"b\" }""#),
        ("[Target = 1].Target", "1"),
        ("[a = 1; b = {a + 1}]", "[a = 1; b = {2}]"),
    ];
    for (text, expected) in cases {
        assert_eq!(evaluate(text), evaluate(expected), "{text}");
    }
}

#[test]
fn every_time_function_reads_the_fixed_time() {
    let empty = Ad::new();
    for text in ["time()", "CurrentTime", "int(currentTime())", "int(absTime())", r#"eval("time()")"#] {
        assert_eq!(Context::new(&empty).at(1234).evaluate(&parse_expr(text)), Value::Int(1234), "{text}");
    }
}

#[test]
fn seeded_random_depends_only_on_the_seed() {
    let empty = Ad::new();
    let evaluate_seeded = |seed, text| Context::new(&empty).seeded(seed).evaluate(&parse_expr(text));
    assert_eq!(evaluate_seeded(7, "random(1000000)"), evaluate_seeded(7, "0 * random(5) + random(1000000)"));
    assert_ne!(evaluate_seeded(7, "random(1000000)"), evaluate_seeded(8, "random(1000000)"));
}

#[test]
fn evaluate_alone_aborts_on_external_access() {
    let my = parse_ad("Cpus = 2\nLoop = Loop\nFar = TARGET.Memory\nInner = [a = Missing]");
    let evaluate_alone = |text| Context::new(&my).seeded(5).evaluate_alone(&parse_expr(text));
    assert_eq!(Context::new(&my).at(5).evaluate_alone(&parse_expr("time()")), Some(Value::Int(5)));
    let known = [
        ("Cpus * 2", Value::Int(4)),
        ("Cpus > 1 || Far", true.into()),
        ("MY.Missing", Value::Undefined),
        ("Inner.a", Value::Undefined),
        ("root.Cpus", Value::Undefined),
        ("size({Far})", Value::Int(1)),
        ("1 / 0", Value::Error),
    ];
    for (text, expected) in known {
        assert_eq!(evaluate_alone(text), Some(expected), "{text}");
    }
    let unknown = ["isUndefined(Missing)", "Far ?: 1", "{Far}", "TARGET", "isError(Loop)", "time()", "CurrentTime"];
    for text in unknown.into_iter().chain(["random()", "userHome(\"root\")", "debug(1)", "countMatches(x, {[]})"]) {
        assert_eq!(evaluate_alone(text), None, "{text}");
    }
}
