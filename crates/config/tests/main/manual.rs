//! The manual's lists of HTCondor's names are generated from the tables.

use kuntur_config::htcondor::*;

/// Checks that the table after each `<!-- marker -->` in the page `name` has the rows of its groups. `UPDATE_DOCS=1`
/// rewrites the tables.
fn assert_tables(name: &str, tables: &[(&str, [&str; 2], &[NameGroup])]) {
    let path = format!("{}/../../docs/{name}", env!("CARGO_MANIFEST_DIR"));
    let page = std::fs::read_to_string(&path).unwrap();
    let mut expected = page.clone();
    for (marker, headings, groups) in tables {
        let marker = format!("<!-- Generated from {marker} -->\n");
        let (before, rest) = expected.split_once(&marker).expect(&marker);
        let after: String = rest.split_inclusive('\n').skip_while(|line| line.starts_with('|')).collect();
        expected = [before, &marker, &format_table(*headings, groups), &after].concat();
    }
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, expected).unwrap();
    } else {
        assert!(page == expected, "docs/{name} is stale; run: UPDATE_DOCS=1 cargo test -p kuntur-config");
    }
}

#[test]
fn the_manual_lists_every_unsupported_name() {
    assert_tables(
        "users/from-htcondor.md",
        &[
            ("UNSUPPORTED_COMMANDS", ["Commands", "Instead"], UNSUPPORTED_COMMANDS),
            ("UNSUPPORTED_KNOBS", ["Knobs", "Instead"], UNSUPPORTED_KNOBS),
            ("UNSUPPORTED_TEMPLATES", ["Templates", "Instead"], UNSUPPORTED_TEMPLATES),
            ("MISSING_ATTRIBUTES", ["Attributes", "Instead"], MISSING_ATTRIBUTES),
        ],
    );
}

#[test]
fn the_manual_lists_every_name_without_effect() {
    assert_tables("users/submit-files.md", &[("IGNORED_COMMANDS", ["Commands", "Reason"], IGNORED_COMMANDS)]);
    assert_tables(
        "admins/ignored-settings.md",
        &[
            ("IGNORED_KNOBS", ["Knobs", "Reason"], IGNORED_KNOBS),
            ("IGNORED_TEMPLATES", ["Templates", "Reason"], IGNORED_TEMPLATES),
        ],
    );
}
