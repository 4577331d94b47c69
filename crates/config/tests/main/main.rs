mod conditions;
mod files;
mod htcondor;
mod knobs;
mod language;
mod manual;

use kuntur_config::Config;

fn format_warnings(config: &Config) -> Vec<String> {
    config.warnings().iter().map(ToString::to_string).collect()
}

#[track_caller]
fn assert_rejected(text: &str, expected: &str) {
    let error = Config::parse(text).expect_err(text).to_string();
    assert!(error.contains(expected), "{text:?} gave {error:?}, not {expected:?}");
}
