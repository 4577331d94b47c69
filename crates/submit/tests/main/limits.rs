//! Resource limits on submit files, and attribute injection.

use std::fs;
use std::time::Instant;

use kuntur_classad::{Ad, Format};
use kuntur_config::Config;

use crate::Fixture;

#[test]
fn a_file_that_exceeds_a_limit_is_rejected() {
    let fixture = Fixture { config: Config::parse("MAX_JOBS_PER_SUBMISSION = 5000").unwrap(), ..Fixture::new() };
    fs::write(fixture.directory.path().join("many"), "a\n".repeat(10_000)).unwrap();
    fs::write(fixture.directory.path().join("wide"), "a".repeat(1 << 20)).unwrap();
    let large = "x".repeat(1_000_000);
    let cases = [
        ("queue from many".into(), "more than 5000 jobs"),
        ("queue 3000\nqueue 3000".into(), "more than 5000 jobs"),
        (format!("queue {} from many", "a,".repeat(1001)), "more than 1000 variables"),
        (
            format!("L = {large}\ndescription = $SUBSTR(L, $(Step), 0)\nqueue 5000"),
            "exceeds the macro expansion budget",
        ),
        (format!("queue\n+L = \"{large}\"\nqueue 4000"), "jobs take more than 1 GiB"),
        (
            (0..17).fold(format!("L = {large}"), |lines, n| format!("{lines}\n+A{n} = \"$(L)\"")),
            "A16: with this, one job's values take more than 16 MiB",
        ),
    ];
    for (lines, expected) in cases {
        let message = fixture.submit(&lines).map(drop).expect_err(expected).message;
        assert!(message.contains(expected), "{expected}: {message:.200}");
    }
    assert_eq!(fixture.submit("queue from [-2:] many").unwrap().clusters[0].jobs.len(), 2);
}

#[test]
fn an_untrusted_file_is_bounded_in_stack_time_and_warnings() {
    let fixture = Fixture::new();
    let mut options = fixture.create_options();
    options.environment.insert("a".repeat(200_000), "1".into());
    let count_warnings = |lines: &str, deadline| {
        let mut file = Fixture::create_file(lines);
        file.is_untrusted = true;
        file.deadline = deadline;
        file.build_jobs(&options).map(|submission| submission.warnings.len()).map_err(|error| error.to_string())
    };
    let getenv = |stars| count_warnings(&format!("getenv = {}", "*a".repeat(stars)), None);
    assert_eq!(getenv(500), Ok(0));
    assert!(getenv(100_000).unwrap_err().starts_with("job.sub:2: getenv: the list has more than 1000 bytes"));
    assert!(
        count_warnings("queue", Some(Instant::now()))
            .unwrap_err()
            .starts_with("job.sub:2: building these jobs exceeded")
    );
    assert_eq!(count_warnings(&"warning : again\n".repeat(5000), None), Ok(1000));
}

#[test]
fn no_value_or_item_adds_an_attribute() {
    let texts = [
        "a\nEvil = 1",
        "a\rEvil = 1",
        "a\n+Evil = 1\nqueue",
        "a\u{2028}Evil = 1",
        "a\0Evil = 1",
        "a\"\nEvil = \"1",
        "a\\\"; Evil = 1; B = \"",
        "a\", \"Evil\": \"1",
        "a' Evil='1",
        "1 ] [ Evil = 1",
        "1; Evil = 1",
        "a\\",
    ];
    let commands = "arguments environment output error log input description batch_name accounting_group shell \
        transfer_input_files transfer_output_files transfer_output_remaps container_image concurrency_limits \
        requirements rank periodic_hold_reason request_memory request_fpgas +Own";
    let fixture = Fixture::new();
    let mut accepted_count = 0;
    for (text, command) in texts.iter().flat_map(|text| commands.split_whitespace().map(move |command| (text, command)))
    {
        let mut options = fixture.create_options();
        options.environment.insert("T".into(), (*text).into());
        fs::write(fixture.directory.path().join("items"), text).unwrap();
        for (value, queue) in [("$ENV(T)", "queue"), ("\"$ENV(T)\"", "queue"), ("$(Item)", "queue from items")] {
            let lines = format!("skip_filechecks = true\ngetenv = T\n{command} = {value}\n{queue}");
            let Ok(submission) = Fixture::create_file(&lines).build_jobs(&options) else { continue };
            let job = submission.clusters[0].iter_complete_ads(&options).last().unwrap();
            for format in [Format::Long, Format::New, Format::Json] {
                let parsed: Ad = format.text(&job).parse().unwrap();
                assert!(!parsed.contains("Evil") && parsed.len() == job.len(), "{lines} with {text:?} as {format:?}");
            }
            accepted_count += 1;
        }
    }
    assert!(accepted_count > 200, "only {accepted_count} files were accepted");
}
