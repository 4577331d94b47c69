//! `SUBMIT_ATTRS`, the initial sizes of a job, and the encoding of its files.

use std::fs;

use kuntur_config::Config;
use kuntur_submit::SubmitFile;

use crate::Fixture;

#[test]
fn submit_attrs_are_defaults() {
    let config = "Site = \"lab\"\nWeight = 1 + 1\nRequestMemory = 512\nPeriodicRemove = NumHolds > 3\n\
        SUBMIT_ATTRS = Site, +Weight, Absent\nSUBMIT_EXPRS = RequestMemory PeriodicRemove";
    let fixture = Fixture { config: Config::parse(config).unwrap(), ..Fixture::new() };
    let cases = [
        ("", "{Site, Weight, Absent, RequestMemory}", r#"{ "lab",2,undefined,512 }"#),
        ("request_memory = 1G\n+Site = \"own\"", "{Site, RequestMemory}", r#"{ "own",1024 }"#),
        ("queue\n+Weight = 5\nqueue", "Weight", "2|5"),
        ("queue periodic_remove, n from (\ntrue,1\n,2\n)", "unparse(PeriodicRemove)", "true|NumHolds > 3"),
        ("queue periodic_remove, n from (\n,1\ntrue,2\n)", "unparse(PeriodicRemove)", "NumHolds > 3|true"),
    ];
    for (lines, expression, expected) in cases {
        assert_eq!(fixture.evaluate_jobs(&Fixture::create_file(lines), expression), expected, "{lines}");
    }
    let fixture = Fixture { config: Config::parse("Site = a b\nSUBMIT_ATTRS = Site").unwrap(), ..fixture };
    assert!(fixture.submit("").unwrap().warnings[0].message.starts_with("Site is listed in the pool's SUBMIT_ATTRS"));
}

#[test]
fn a_job_has_sizes_before_it_runs() {
    let fixture = Fixture::new();
    fs::write(fixture.directory.path().join("run.sh"), [b'#'; 3000]).unwrap();
    fs::write(fixture.directory.path().join("large"), vec![1; 2 << 20]).unwrap();
    let cases = [
        ("", "{ 3,3,3,0 }"),
        ("transfer_input_files = large", "{ 3,3,2051,2 }"),
        ("transfer_executable = false", "{ 0,0,1,0 }"),
        ("image_size = 1M\ndisk_usage = 7", "{ 3,1024,7,0 }"),
        ("image_size = 224x224", "{ 3,3,3,0 }"),
    ];
    for (lines, expected) in cases {
        let sizes = "{ExecutableSize, ImageSize, DiskUsage, TransferInputSizeMB}";
        assert_eq!(fixture.evaluate_jobs(&Fixture::create_file(lines), sizes), expected, "{lines}");
    }
}

#[test]
fn only_a_comment_may_have_bytes_that_are_not_utf8() {
    let fixture = Fixture::new();
    let path = fixture.directory.path().join("latin1.sub");
    fs::write(fixture.directory.path().join("latin1.txt"), b"a\nGr\xf6\xdfe\n").unwrap();
    let cases: [(&[u8], _); _] = [
        (b"# Gr\xf6\xdfe\narguments = a \\\n # \xff\n b\nqueue", None),
        (b"arguments = Gr\xf6\xdfe\nqueue", Some("latin1.sub:2: expected UTF-8")),
        (b"arguments = a \\\n\xf6\nqueue", Some("latin1.sub:3: expected UTF-8")),
        (b"queue from (\na\n\xf6\n)", Some("latin1.sub:4: expected UTF-8")),
        (b"queue from latin1.txt", Some("latin1.txt, line 2: expected UTF-8")),
    ];
    for (lines, expected) in cases {
        fs::write(&path, [b"executable = run.sh\n", lines].concat()).unwrap();
        let result = SubmitFile::read(&path).unwrap().build_jobs(&fixture.create_options());
        match expected {
            Some(expected) => assert!(result.unwrap_err().to_string().contains(expected), "{expected}"),
            None => assert_eq!(result.unwrap().clusters[0].ad.string("Args").unwrap(), "a b"),
        }
    }
}

#[test]
fn append_may_supply_the_queue_statement() {
    let fixture = Fixture::new();
    let mut file = SubmitFile::from_text("executable = run.sh", "job.sub");
    file.append = vec!["queue 2".into(), "queue_name = long".into(), "arguments = $(queue_name)$(Process)".into()];
    assert_eq!(fixture.evaluate_jobs(&file, "Args"), "long0|long1");
    file.queue = Some("3".into());
    assert!(file.build_jobs(&fixture.create_options()).unwrap_err().message.contains("more than one queue statement"));
}

#[test]
fn a_row_with_semicolons_and_a_decimal_comma_gets_a_warning() {
    let warnings = Fixture::new().submit("queue a, b from (\nx;1,5\n)").unwrap().warnings;
    assert!(warnings[0].message.contains("the row `x;1,5` has a semicolon in its first field"), "{warnings:?}");
}
