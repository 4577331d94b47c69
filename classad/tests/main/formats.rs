//! Reading and writing ads.

use std::io::BufReader;
use std::sync::Arc;

use fastrand::Rng;
use kuntur_classad::{Ad, Format, Value, read_ads};

use crate::{parse_ad, parse_expr};

const FORMATS: [Format; 3] = [Format::Long, Format::New, Format::Json];

/// Reads through a small buffer, so that lines and byte-order marks are split across reads.
fn read_all(text: &str) -> Vec<Ad> {
    read_ads(BufReader::with_capacity(text.len() % 40 + 1, text.as_bytes())).collect::<Result<_, _>>().unwrap()
}

fn write_to_string(format: Format, ads: &[Ad]) -> String {
    let mut bytes = Vec::new();
    format.write_ads(&mut bytes, ads).unwrap();
    String::from_utf8(bytes).unwrap()
}

#[test]
fn comments_line_endings_and_byte_order_marks_do_not_change_the_ads() {
    let expected = [parse_ad("A = 1\nB = \"x]\""), parse_ad("A = 2")];
    let texts = [
        "A = 1\nB = \"x]\"\n\nA = 2",
        "\n# note\n  A=1  \n// note\nB = \"x]\"\n \n\n-- Schedd: s\nA = 2\n*** Offset = 0\n",
        "[A = 1; B = \"x]\"] [A = 2]",
        "/* ] */ {\n[A = 1; // don't ]\n B = \"x]\"],\n[A = 2]\n}\n",
        "[{\"A\": 1, \"B\": \"x]\"}\n,\n{\"A\": 2}]",
        "{\"A\": 1, \"B\": \"x]\"}\n{\"A\": 2}\n",
    ];
    for text in texts {
        for saved in [text.into(), text.replace('\n', "\r\n"), format!("\u{feff}{text}")] {
            assert_eq!(read_all(&saved), expected, "{saved}");
        }
    }
    for format in FORMATS {
        assert_eq!(read_all(&write_to_string(format, &[])), []);
    }
}

#[test]
fn errors_report_the_line_and_column() {
    let cases: [(&[u8], &str); 9] = [
        (b"A = 1\n\nA = 1\nB = 2 +\n", "line 4, column 8: expected a value\n  B = 2 +\n         ^"),
        (b"# note\nCpus 4", "line 2, column 6: expected `=` after the name"),
        (b"A = 1\nB = \"\xf1\"", "line 2, column 6: the text is not UTF-8"),
        (b"\xff\xfeA\0", "line 1, column 1: the text is not UTF-8"),
        (b"[A = 1] [A = ]", "line 1, column 14: expected a value"),
        (b"[A = 1]\n[A = 1;\n B = 2", "line 3, column 7: a bracket is not closed"),
        (b"[{\"A\": 1},\n {\"A\": 1,\n  \"B\" 2}]", "line 3, column 7: not JSON: expected `:`"),
        (b"[{\"A\": 1}", "line 1, column 10: the list of ads is not closed"),
        (br#"{"A": "\/Expr(1 +)\/"}"#, "line 1, column 7: at character 4 of this expression: expected a value"),
    ];
    for (text, expected) in cases {
        let error = read_ads(text).last().unwrap().unwrap_err().to_string();
        assert!(error.starts_with(expected), "{error}");
    }
    assert_eq!("A = 1\n\nA = 2".parse::<Ad>().unwrap_err().to_string(), "expected one ad, but there are several");
}

#[test]
fn every_format_round_trips_any_string_and_name() {
    let pieces = ["a", "\\", "\"", "'", "\n", "\r", "\t", "\0", " ", "ñ", "\u{85}", "/Expr(1)/", "=", "#", "true", "]"];
    let mut rng = Rng::with_seed(5);
    for _ in 0..500 {
        let [name, text] = [(); 2].map(|()| (0..rng.u8(..5)).map(|_| rng.choice(pieces).unwrap()).collect::<String>());
        let truncated = Value::String(text.as_bytes()[..rng.usize(..=text.len())].into());
        let original = Ad::new().with(&name, &text).with("List", Value::from(vec![truncated.clone(), truncated]));
        assert_eq!(Format::Long.text(&original).lines().count(), 2);
        for format in FORMATS {
            let copy = parse_ad(&format.text(&original));
            assert_eq!([copy.value(&name), copy.value("List")], [original.value(&name), original.value("List")]);
        }
        assert_eq!(serde_json::from_str::<Ad>(&serde_json::to_string(&original).unwrap()).unwrap(), original);
    }
}

#[test]
fn every_format_round_trips_every_expression_type() {
    let original = parse_ad(
        r#"[ a = 0.30000000000000004; b = -1e300; c = real("NaN"); d = relTime("-1+00:00:00.1");
        e = absTime("2024-02-29T13:14:15+05:30"); f = { 1, [ g = a ?: error ], {} }; h = undefined; i = 2.0 ]"#,
    );
    let ads = [original.clone(), original.with("j", parse_expr("regexp(\"\\\\d\", TARGET.Name)"))];
    for format in FORMATS {
        assert_eq!(read_all(&write_to_string(format, &ads)), ads, "{format:?}");
    }
    assert_eq!(serde_json::from_str::<[Ad; 2]>(&serde_json::to_string(&ads).unwrap()).unwrap(), ads);
    assert_eq!(serde_json::to_string(&parse_ad("A = \"x\"\nB = A+1")).unwrap(), r#"{"A":"\"x\"","B":"A + 1"}"#);
}

#[test]
fn an_ad_in_a_stream_is_the_same_as_read_alone() {
    let mut rng = Rng::with_seed(6);
    let mut lines: Vec<_> = (0..12).map(|n| format!("A{n} = 0\n")).collect();
    let mut texts = Vec::new();
    for _ in 0..2000 {
        let index = rng.usize(..lines.len());
        match rng.u8(..20) {
            0 if lines.len() > 1 => drop(lines.remove(index)),
            1 => lines.insert(index, format!("{}{} = 0\n", rng.choice(["a", "A"]).unwrap(), rng.u8(..40))),
            _ => {
                lines[index] =
                    format!("{}= {}\n", lines[index].split('=').next().unwrap(), rng.choice([0, 1, 10]).unwrap())
            }
        }
        texts.push(lines.concat());
    }
    let streamed = read_ads(texts.join("\n").as_bytes()).map(|ad| ad.unwrap().to_string()).collect::<Vec<_>>();
    assert_eq!(streamed, texts.iter().map(|text| parse_ad(text).to_string()).collect::<Vec<_>>());
}

#[test]
fn the_jobs_of_a_cluster_share_a_base() {
    let job = |cluster: u32, proc: u32| {
        let common = (0..60).map(|n| (format!("A{n}"), if n < 10 { cluster } else { 0 }));
        common.collect::<Ad>().with("ProcId", proc).with("Args", format!("part {proc}"))
    };
    let jobs: Vec<_> = (0..4).flat_map(|cluster| (0..5).map(move |proc| job(cluster, proc))).collect();
    for cluster in read_all(&write_to_string(Format::Long, &jobs)).chunks(5) {
        assert!(cluster.iter().all(|job| Arc::ptr_eq(job.base().unwrap(), cluster[0].base().unwrap())));
        assert!(cluster.iter().map(|job| job.own().len()).eq([0, 2, 2, 2, 2]));
    }
}

#[test]
fn cr_only_line_endings_are_reported() {
    let error = "A = 1\rB = 2\r".parse::<Ad>().unwrap_err().to_string();
    assert!(error.contains("not in CR alone"), "{error}");
}

#[test]
fn names_and_strings_cannot_inject_attributes_or_ads() {
    let pieces = [
        "\n",
        "\r",
        "\n\n",
        "\"",
        "'",
        "\\",
        "\0",
        "\u{b}",
        "\u{85}",
        "\u{2028}",
        "\u{1b}",
        "]",
        "}",
        ";",
        ",",
        "//",
        "/*",
        "#",
        "--",
        "***",
        "Evil = 1",
        "/Expr(1)/",
        " ",
        "\u{feff}",
    ];
    let mut rng = fastrand::Rng::with_seed(3);
    let mut text = || (0..rng.u8(..5)).map(|_| rng.choice(pieces).unwrap()).collect::<String>();
    for _ in 0..2000 {
        let inside = Value::from(vec![text().into(), Ad::new().with(text(), text()).into(), text().into()]);
        let built = Ad::new().with(text(), text()).with("Inside", inside).with("Last", text());
        let sent: Ad = serde_json::from_str(&serde_json::to_string(&built).unwrap()).unwrap();
        assert_eq!(sent, built);
        let values = |ad: &Ad| ad.iter().map(|(name, _)| (name.clone(), ad.value(name))).collect::<Vec<_>>();
        for format in [Format::Long, Format::New, Format::Json] {
            assert_eq!(values(&parse_ad(&format.text(&sent))), values(&built), "{format:?} {built}");
        }
        // Other readers of `.job.ad` may split lines at any of these characters.
        let breaks = |c: char| (c.is_control() && !"\0\t".contains(c)) || c == '\u{2028}';
        assert_eq!(Format::Long.text(&sent).matches(breaks).count(), built.len(), "{built}");
    }
}
