//! No input overflows a 2 MiB stack or fails to terminate, and realistic policies fit within the limits.

use kuntur_classad::limits::{
    MAX_ATTRIBUTES, MAX_DEPTH, MAX_HEIGHT, MAX_NAME_BYTES, MAX_NESTING, MAX_SOURCE_BYTES, MAX_STEPS,
};
use kuntur_classad::{Ad, Context, Expr, Format, Meter, Value};

use crate::{evaluate, parse_ad, parse_expr};

fn run_on_small_stack(test: impl FnOnce() + Send + 'static) {
    std::thread::Builder::new().stack_size(2 << 20).spawn(test).unwrap().join().unwrap();
}

fn build_nested(before: &str, after: &str, depth: usize) -> String {
    format!("{}1{}", before.repeat(depth), after.repeat(depth))
}

const BRACKETS: [(&str, &str); 5] = [("(", ")"), ("{", "}"), ("[a=", "]"), ("int(", ")"), ("x[", "]")];
const CHAINS: [(&str, &str); 6] = [("!", ""), ("1+", ""), ("0?0:", ""), ("1?", ":0"), ("1?:", ""), ("", " .a")];

#[test]
fn expressions_at_the_limits_work() {
    run_on_small_stack(|| {
        let brackets = BRACKETS.map(|(before, after)| build_nested(before, after, MAX_NESTING));
        let chains = CHAINS.map(|(before, after)| build_nested(before, after, MAX_HEIGHT - 1));
        for text in brackets.iter().chain(&chains) {
            let ad = Ad::new().with("Deep", Expr::parse_long(text).unwrap());
            for format in [Format::Long, Format::New, Format::Json] {
                assert_eq!(crate::parse_ad(&format.text(&ad)).value("Deep"), ad.value("Deep"), "{format:?} {text}");
            }
        }
        assert_eq!(evaluate(&build_nested("1+", "", MAX_HEIGHT)), Value::Int(MAX_HEIGHT as i64 + 1));
        assert_eq!(evaluate(&build_nested("ifThenElse(false,0,", ")", MAX_NESTING)), Value::Int(1));
        assert!(!evaluate(&build_nested("{", "}", MAX_NESTING)).is_scalar());
    });
}

#[test]
fn expressions_over_the_limits_are_rejected() {
    run_on_small_stack(|| {
        let get_error_message = |text: &str| Expr::parse_long(text).unwrap_err().message().to_owned();
        for (before, after) in BRACKETS {
            for text in [build_nested(before, after, MAX_NESTING + 1), build_nested(before, "", 100_000)] {
                assert_eq!(get_error_message(&text), "brackets are nested more than 100 deep");
            }
            assert_eq!(get_error_message(&build_nested(before, "", MAX_NESTING)), "a bracket is not closed");
        }
        for (before, after) in CHAINS {
            assert_eq!(
                get_error_message(&build_nested(before, after, 5000)),
                "operators are nested more than 500 deep"
            );
        }
        assert_eq!(get_error_message(&"x".repeat(MAX_SOURCE_BYTES + 1)), "longer than the limit of 4 MiB");
    });
}

#[test]
fn files_over_the_limits_are_rejected() {
    run_on_small_stack(|| {
        let line = format!("A = \"{}\"\n", "x".repeat(MAX_SOURCE_BYTES / 2));
        let cases = [
            (build_nested("{\"a\":", "}", 10_000), "nested more than 100"),
            (build_nested("[a=", "]", 10_000), "nested more than 100"),
            (line.repeat(3), "limit of 4 MiB"),
            ("x".repeat(2 * MAX_SOURCE_BYTES), "limit of 4 MiB"),
        ];
        for (text, cause) in cases {
            assert!(text.parse::<Ad>().unwrap_err().to_string().contains(cause), "{cause}");
        }
    });
}

#[test]
fn long_lists_of_clauses_work() {
    run_on_small_stack(|| {
        for (test, separator, expected) in [("==", " || ", true), ("!=", " && ", false)] {
            let text = (0..5000).map(|n| format!("Machine {test} \"node{n}\"")).collect::<Vec<_>>().join(separator);
            let slot = Ad::new().with("Machine", "node4999").with("Listed", parse_expr(&text));
            assert_eq!(slot.value("Listed"), expected.into());
            assert_eq!(slot.get("Listed").unwrap().to_string(), text);
        }
    });
}

#[test]
fn cycles_end_in_an_error_that_cannot_be_caught() {
    run_on_small_stack(|| {
        let cycles = [
            "A",
            "A + 1",
            "MY.A && true",
            "self[\"A\"]",
            "[b = A].b",
            "{[b = A]}.b",
            "strcat(A)",
            "sum({A})",
            "join({A})",
            "quantize(1, {A})",
            "regexpMember(\"a\", {A})",
            "eval(\"A\")",
            "countMatches(A + 1, {[]})",
            "formatTime([Year = A])",
        ];
        for cycle in cycles {
            assert_eq!(
                Ad::new().with("A", parse_expr(cycle)).with("B", parse_expr("isError(A)")).value("B"),
                Value::Error,
                "{cycle}"
            );
        }
        for recursive in ["A = {A}", "A = [b = A]", "A = MY", "L = {L}\nA = L.x"] {
            assert_eq!(parse_ad(recursive).value("A"), Value::Error, "{recursive}");
        }
    });
}

#[test]
fn functions_that_recurse_fit_below_the_deepest_evaluation() {
    run_on_small_stack(|| {
        let links = MAX_DEPTH / 5 - 4;
        let link = |n| (format!("A{n}"), parse_expr(&format!("join({{A{}}})", n + 1)));
        let chain = (0..links)
            .map(link)
            .collect::<Ad>()
            .with("Tall", parse_expr(&build_nested("1+", "", MAX_HEIGHT)))
            .with("Nested", build_nested("[a=", "]", MAX_NESTING))
            .with("Groups", build_nested("(a|b", ")+", 60))
            .with("Few", build_nested("(a|b", ")", 16));
        for last in ["unparse(Tall) != \"\"", "isClassAd(eval(Nested))", "regexp(Groups, \"a\")", "regexp(Few, \"a\")"]
        {
            assert_eq!(chain.clone().with(format!("A{links}"), parse_expr(last)).value("A0"), "true".into(), "{last}");
        }
    });
}

#[test]
fn exponential_references_exceed_the_step_limit() {
    run_on_small_stack(|| {
        for double in [
            "@ + @",
            "strcat(@, @)",
            "{@, @}",
            "[a = @; b = @]",
            "join(@, \"a\", \"b\", \"c\")",
            "replaceAll(\".\", string(@), string(@))",
        ] {
            let level = |n| (format!("A{n}"), parse_expr(&double.replace('@', &format!("A{}", n + 1))));
            let exponential_ad = (0..60).map(level).collect::<Ad>().with("A60", 10);
            assert_eq!(exponential_ad.value("A0"), Value::Error, "{double}");
        }
    });
}

#[test]
fn catastrophic_backtracking_terminates() {
    let subject = "a".repeat(60);
    assert_eq!(evaluate(&format!(r#"regexp("^(a+)+b$", "{subject}")"#)), Value::Bool(false));
    assert_eq!(evaluate(&format!(r#"isError(regexp("^(a|aa)+\\1[bc]", "{subject}"))"#)), Value::Error);
    assert_eq!(evaluate(r#"regexp("((a{1000}){1000}){1000}", "a")"#), Value::Error);
    assert_eq!(evaluate(&format!(r#"regexp("(?<=x)(y)\\1", "{}xyy")"#, subject.repeat(100))), Value::Bool(true));
}

#[test]
fn expensive_patterns_are_rejected_or_exceed_the_step_limit() {
    let many_lookaheads = "(?=[a-z]{900})".repeat(100);
    for pattern in [many_lookaheads.as_str(), "(.{500}){500}"] {
        assert_eq!(evaluate(&format!(r#"regexp("{pattern}", "a")"#)), Value::Error, "{pattern}");
    }
    assert_eq!(
        evaluate(&format!(r#"isError(replaceAll("a.*b|a|x{{5000}}", "{}", ""))"#, "a".repeat(4000))),
        Value::Error
    );
    let distinct_patterns = (0..200).map(|n| format!(r#"regexp("{n}[a-z]{{2000}}", "a")"#)).collect::<Vec<_>>();
    assert_eq!(evaluate(&format!("isError({})", distinct_patterns.join(" || "))), Value::Error);
    assert_eq!(evaluate(&format!(r#"isError(regexp("(?=.*x)(a)\\1", "{}"))"#, "a".repeat(200_000))), Value::Error);
}

#[test]
fn the_steps_of_a_pattern_do_not_depend_on_whether_it_was_compiled_before() {
    let calls = |count| parse_expr(&vec![r#"regexp("[a-z]{400}", "a")"#; count].join(" || "));
    for _ in 0..2 {
        let values = [100, 300].map(|count| Context::new(&Ad::new()).evaluate(&calls(count)));
        assert_eq!(values, [Value::Bool(false), Value::Error]);
    }
}

#[test]
fn a_meter_counts_actual_work_and_is_spent_if_it_aborts_an_evaluation() {
    let job = parse_ad("Loop = Loop\nLate = TARGET.X");
    let pattern = r#"regexp("^node[0-9]+$", "node7")"#;
    let used = |text: &str, budget| {
        let meter = Meter::new(budget);
        let value = Context::new(&job).metered(&meter).evaluate_alone(&parse_expr(text));
        (value, meter.is_spent(), meter.used())
    };
    assert!(matches!(used("Late", MAX_STEPS), (None, false, ..10)));
    assert!(matches!(used("Loop", MAX_STEPS), (None, false, ..1100)));
    assert!(matches!(used(pattern, MAX_STEPS), (Some(Value::Bool(true)), false, 1000..)));
    assert!(matches!(used(pattern, MAX_STEPS), (Some(Value::Bool(true)), false, ..50)));
    for budget in 0..400 {
        let (value, is_spent, _) = used(&format!("{pattern} && {pattern}"), budget);
        assert!(is_spent || value.is_some(), "{budget}");
    }
}

#[test]
fn ad_limits_apply_in_every_format() {
    let many: Ad = (0..=MAX_ATTRIBUTES).map(|n| (format!("A{n}"), 1)).collect();
    let long_name = Ad::new().with("a".repeat(MAX_NAME_BYTES + 1), 1);
    let large: Ad = ["A", "B", "C"].map(|name| (name, "x".repeat(MAX_SOURCE_BYTES / 3))).into_iter().collect();
    for (ad, cause) in [(many, "20000 attributes at most"), (long_name, "1024 bytes long at most"), (large, "4 MiB")] {
        let in_files = [Format::Long, Format::New, Format::Json].map(|format| format.text(&ad).parse::<Ad>().err());
        let sent = serde_json::from_str::<Ad>(&serde_json::to_string(&ad).unwrap()).unwrap_err().to_string();
        for message in in_files.map(|error| error.expect(cause).to_string()).into_iter().chain([sent]) {
            assert!(message.contains(cause), "{message}");
        }
    }
}

#[test]
fn deserialization_rejects_input_that_would_not_round_trip() {
    let escaped = format!("\"{}\"", "\u{1}".repeat(MAX_SOURCE_BYTES / 7));
    let cases = [
        (vec![build_nested("a ? : a ? a : ", "", 200)], "nested more than 100"),
        (vec![format!("strcat({escaped}, {escaped})")], "when printed: longer than the limit"),
        (vec![escaped.clone(), escaped], "the ad is longer than the limit"),
    ];
    run_on_small_stack(|| {
        for (texts, cause) in cases {
            assert!(texts.iter().all(|text| Expr::parse(text).is_ok()), "{cause}");
            let sent: serde_json::Value = ["A", "B"].into_iter().zip(texts).collect();
            let message = serde_json::from_value::<Ad>(sent).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    });
}
