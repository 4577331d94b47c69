mod attributes;
mod diagnostics;
mod limits;
mod pool_defaults;
mod precheck;
mod queues;

use std::fs;
use std::os::unix::fs::PermissionsExt;

use kuntur_classad::{Ad, Context, Expr};
use kuntur_config::Config;
use kuntur_model::Umask;
use kuntur_submit::{Error, Options, Submission, SubmitFile};
use tempfile::TempDir;

const FILES: [(&str, &str); 15] = [
    ("run.sh", "#!/bin/sh\n"),
    ("other.sh", "#!/bin/sh\necho one 1; echo two $1\n"),
    ("dos.sh", "#!/bin/sh\r\n"),
    ("marked.sh", "\u{feff}#!/bin/sh\n"),
    ("items.txt", "liver,1,--fast\nheart , 2, --slow  -x\n\nlung,,x,y\nskin\n"),
    ("dos.txt", "\u{feff}a 1\r\nb 2\r\n\r\n"),
    ("mac.txt", "a 1\rb 2\r"),
    ("noted.txt", "# samples\na\n"),
    ("common.inc", "project = tides\nrequest_memory = 1G\n"),
    ("tools.sif", ""),
    ("data/b.csv", ""),
    ("data/a.csv", ""),
    ("data/.hidden.csv", ""),
    ("data/c.csv/in.txt", ""),
    ("data/d/in.txt", ""),
];

/// A submit directory that has `FILES`, and a configuration.
struct Fixture {
    directory: TempDir,
    config: Config,
}

impl Fixture {
    fn new() -> Self {
        let directory = tempfile::Builder::new().prefix("a [desk]").tempdir().unwrap();
        for (name, text) in FILES {
            let path = directory.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, text).unwrap();
            fs::set_permissions(&path, fs::Permissions::from_mode(if name.ends_with(".sh") { 0o755 } else { 0o644 }))
                .unwrap();
        }
        Self { directory, config: Config::parse("FILESYSTEM_DOMAIN = lab\nARCH = Z80\nOPSYS = CPM").unwrap() }
    }

    fn create_options(&self) -> Options<'_> {
        let environment =
            [("LAB_A", "1"), ("LAB_KEY", "it's"), ("OTHER", "a b")].map(|(name, value)| (name.into(), value.into()));
        let submit_directory = self.directory.path().to_owned();
        Options {
            first_cluster_id: 7,
            submit_directory,
            owner: "ana".into(),
            environment: environment.into(),
            config: &self.config,
            now: 0,
            umask: Umask::new(0o027),
        }
    }

    /// Line 1 names an executable, and a queue statement is added if there is none.
    fn create_file(lines: &str) -> SubmitFile {
        let queue = if lines.to_lowercase().contains("queue") { "" } else { "\nqueue" };
        SubmitFile::from_text(format!("executable = run.sh\n{lines}{queue}"), "job.sub")
    }

    fn submit(&self, lines: &str) -> Result<Submission, Error> {
        Self::create_file(lines).build_jobs(&self.create_options())
    }

    fn build_ads(&self, file: &SubmitFile) -> Vec<Ad> {
        let submission = file.build_jobs(&self.create_options()).unwrap_or_else(|error| panic!("{file:?}: {error}"));
        submission.clusters.iter().flat_map(|cluster| cluster.iter_complete_ads(&self.create_options())).collect()
    }

    /// Returns the value of `expression` in each job, joined by `|`, with `.` for the submit directory.
    fn evaluate_jobs(&self, file: &SubmitFile, expression: &str) -> String {
        let expr: Expr = expression.parse().unwrap();
        let text = |ad: &Ad| {
            let value = Context::new(ad).evaluate(&expr);
            value.as_str().map_or_else(|| value.to_string(), str::to_owned)
        };
        self.build_ads(file)
            .iter()
            .map(text)
            .collect::<Vec<_>>()
            .join("|")
            .replace(self.directory.path().to_str().unwrap(), ".")
    }

    /// Each case is the file's lines, an expression, and the expected result of [`evaluate_jobs`](Self::evaluate_jobs).
    fn assert_cases(cases: &[(&str, &str, &str)]) {
        let fixture = Self::new();
        for (lines, expression, expected) in cases {
            assert_eq!(
                fixture.evaluate_jobs(&Self::create_file(lines), expression),
                *expected,
                "{expression} of:\n{lines}"
            );
        }
    }
}
