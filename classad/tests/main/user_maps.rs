//! The map file format and `userMap`.

use kuntur_classad::UserMaps;

use crate::evaluate;

const MAP: &str = "\u{feff}# groups\r\n\r\n* ana a,b, c\r\n*\t\"ben o\\\"neil\"   \"x, y\"\n* /^car(.*)$/ g_\\1\n\
    * /^DAVE\\/ /i d\nGSI eve gsi\n* twice first\n* twice second\n* /^early/ pattern\n* early literal\n\
    * late literal\n* /^late/ pattern\n* none \"\"";

#[test]
fn the_first_matching_line_gives_the_value() {
    let mut maps = UserMaps::default();
    maps.add_map("Groups", MAP).unwrap();
    maps.install("test");
    let cases = [
        (r#""groups", "ana""#, r#""a,b,""#),
        (r#""Groups", "ANA""#, "undefined"),
        (r#""Groups", "ben o\"neil""#, r#""x, y""#),
        (r#""Groups", "carol""#, r#""g_ol""#),
        (r#""Groups", "dave/ ""#, r#""d""#),
        (r#""Groups", "eve""#, "undefined"),
        (r#""Groups.gsi", "eve""#, r#""gsi""#),
        (r#""Groups", "twice""#, r#""first""#),
        (r#""Groups", "early""#, r#""pattern""#),
        (r#""Groups", "late""#, r#""literal""#),
        (r#""Groups", "none""#, "undefined"),
        (r#""Groups", "ana", "B""#, r#""b""#),
        (r#""Groups", "ben o\"neil", "y""#, r#""y""#),
        (r#""Groups", "ana", "z", 5"#, r#""a""#),
        (r#""Groups", "ana", error"#, r#""a""#),
        (r#""Groups", "nobody", "z", 5"#, "5"),
        (r#""Groups", undefined, "z", 5"#, "5"),
        (r#""Groups", error, "z", 5"#, "error"),
        (r#"error, "ana""#, "error"),
    ];
    for (arguments, expected) in cases {
        assert_eq!(evaluate(&format!("userMap({arguments})")), evaluate(expected), "{arguments}");
    }
    UserMaps::default().install("test");
    assert_eq!(evaluate(r#"userMap("Groups", "ana")"#), evaluate("undefined"));
}

#[test]
fn an_invalid_line_is_an_error_with_its_number() {
    let cases = [
        ("# note\n* ana", "line 2: expected a method, a key and a value"),
        ("* \"ana a", "line 1: the closing \" is missing"),
        ("* /(/ a", "line 1: /(/ is not a valid regular expression"),
        ("* /a/U a", "line 1: /a/ has the flags `U`"),
        ("@include other.map", "line 1: @include is not supported"),
        ("* ana a\r* ben b", "line 1: expected UTF-8 text"),
    ];
    for (text, expected) in cases {
        let error = UserMaps::default().add_map("Invalid", text).unwrap_err();
        assert!(error.starts_with(expected), "{text}: {error}");
    }
}
