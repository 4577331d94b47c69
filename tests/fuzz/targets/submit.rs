//! Parses the input as a submit file, which can also include it or read queue items from it as the file `i`.

#![no_main]

use std::sync::LazyLock;

use kuntur_config::Config;
use kuntur_fuzz::{check_format_round_trips, enter_chroot};
use kuntur_submit::{MatchPrecheck, Options, SubmitFile};

/// More jobs would take longer without covering more code.
static CONFIG: LazyLock<Config> = LazyLock::new(|| Config::parse("MAX_JOBS_PER_SUBMISSION = 20").unwrap());

libfuzzer_sys::fuzz_target!(init: enter_chroot(), |text: &str| {
    std::fs::create_dir_all("/home").and_then(|()| std::fs::write("/home/i", text)).unwrap();
    let options = Options {
        first_cluster_id: 1,
        submit_directory: "/home".into(),
        owner: "ana".into(),
        environment: [("A".into(), "one\ntwo \"'\\".into())].into(),
        config: &CONFIG,
        now: 1_790_000_000,
        umask: Default::default(),
    };
    let mut file = SubmitFile::from_text(text, "i");
    file.settings = vec!["executable = i".into(), "skip_filechecks = true".into()];
    let Ok(submission) = file.build_jobs(&options) else { return };
    let mut precheck = MatchPrecheck::new(&submission, &options);
    precheck.add_slot(kuntur_classad::Ad::new().with("Memory", 4096));
    precheck.format_warnings();
    if let Some(job) = submission.clusters.first().and_then(|cluster| cluster.iter_complete_ads(&options).last()) {
        check_format_round_trips(&job);
    }
});
