//! `printf` patterns and the V2 argument syntax.

use kuntur_classad::printf::{Pattern, PatternError};
use kuntur_classad::words::{WordsError, join_environment, split_environment};

use crate::evaluate;

#[test]
fn patterns_format_as_in_c() {
    let cases = [
        ("%5d|", "42", Some("   42|")),
        ("%-5i|", "42.9", Some("42   |")),
        ("%+05ld", "42", Some("+0042")),
        ("%06.3d", "-7", Some("  -007")),
        ("%#x", "255", Some("0xff")),
        ("%o%%", "8", Some("10%")),
        ("%c", "65", Some("A")),
        ("%8.2f", "2", Some("    2.00")),
        ("%e", "1234.5", Some("1.234500e+03")),
        ("%g", "100000.0", Some("100000")),
        ("%G", "1000000.0", Some("1E+06")),
        ("%g", "0.00001234", Some("1.234e-05")),
        ("%g", "0.0", Some("0")),
        ("%05f", "real(\"-INF\")", Some(" -inf")),
        ("%4.2s", "\"ñandú\"", Some("  ña")),
        ("%s", "true", Some("true")),
        ("%v", "\"a\"", Some("a")),
        ("%V", "\"a\"", Some("\"a\"")),
        ("%v", "undefined", Some("undefined")),
        ("plain", "undefined", Some("plain")),
        ("%s", "undefined", None),
        ("%d", "\"7\"", None),
    ];
    for (pattern, text, expected) in cases {
        assert_eq!(Pattern::parse(pattern).unwrap().format(&evaluate(text)).as_deref(), expected, "{pattern} {text}");
    }
}

#[test]
fn invalid_patterns_are_rejected() {
    assert_eq!(Pattern::parse("%5n"), Err(PatternError::Unknown("5n".into())));
    assert_eq!(Pattern::parse("50%"), Err(PatternError::Unknown(String::new())));
    assert_eq!(Pattern::parse("%d %d"), Err(PatternError::Several));
    assert_eq!(Pattern::parse("%.99999999999999999999f"), Err(PatternError::TooWide));
}

#[test]
fn environments_round_trip_through_join_and_split() {
    let mut rng = fastrand::Rng::with_seed(7);
    for _ in 0..1000 {
        let mut text =
            || (0..rng.u8(..5)).map(|_| rng.choice(['a', ' ', '\'', '"', '\n', '=', 'ñ']).unwrap()).collect();
        let variables: [(String, String); 2] = [("A".into(), text()), ("B".into(), text())];
        assert_eq!(split_environment(&join_environment(variables.clone())).unwrap(), variables);
    }
    assert_eq!(split_environment("A=1 B"), Err(WordsError::NotAVariable("B".into())));
    assert_eq!(split_environment("A='1"), Err(WordsError::UnclosedQuote));
}
