use std::fs;
use std::process::Command;

use kuntur_config::Config;
use tempfile::TempDir;

use crate::format_warnings;

fn create_directory(files: &[(&str, &str)]) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    directory
}

#[test]
fn sources_are_read_in_order() {
    let main = "LOCAL_CONFIG_FILE = last\nLOCAL_CONFIG_DIR = d\nA = main\ninclude : more\ninclude ifexist : none\n\
                include command : echo 'A = $(DOLLAR)(A) command'";
    let directory = create_directory(&[
        ("main", main),
        ("more", "A = $(A) more"),
        ("d/20", "A = $(A) 20"),
        ("d/10", "A = $(A) 10"),
        ("d/10~", "A = backup"),
        ("last", "\nA = $(A) last\nLOCAL_CONFIG_FILE = last, chained"),
        ("chained", "\n\nA = $(A) chained"),
    ]);
    let config = Config::read(&directory.path().join("main")).unwrap();
    assert_eq!(config.get_text("A").unwrap(), "main more command 10 20 last chained");
    assert!(config.error("A", "too long").to_string().ends_with("/chained:3: A: too long"));
}

#[test]
fn a_directory_is_read_without_its_scripts_and_excluded_files() {
    let directory = create_directory(&[
        ("main", "LOCAL_CONFIG_DIR = $(CONFIG_ROOT)/d\nLOCAL_CONFIG_DIR_EXCLUDE_REGEXP = \\.old$"),
        ("d/10", "A = 10"),
        ("d/20.old", "A = $(A) old"),
        ("d/30.sh", "exit 1"),
    ]);
    let read_value = |name| Config::read(&directory.path().join(name)).unwrap().get_text("A").unwrap();
    assert_eq!([read_value("main"), read_value("d")], ["10", "10 old"]);
}

#[test]
fn only_a_required_local_file_must_exist() {
    let read = |text| Config::read(&create_directory(&[("main", text)]).path().join("main"));
    assert!(read("LOCAL_CONFIG_FILE = absent").unwrap_err().message.starts_with("cannot read "));
    assert_eq!(read("LOCAL_CONFIG_FILE = absent\nREQUIRE_LOCAL_CONFIG_FILE = false").unwrap().warnings(), []);
    let warnings = format_warnings(&read("LOCAL_CONFIG_DIR = absent").unwrap());
    assert!(warnings[0].ends_with("/absent does not exist, and is skipped"), "{warnings:?}");
    let config = read("LOCAL_CONFIG_FILE = echo A = 1 |\nREQUIRE_LOCAL_CONFIG_FILE = false").unwrap();
    assert_eq!(config.get_text("A").unwrap(), "1");
}

#[test]
fn a_file_that_includes_itself_is_rejected() {
    let directory = create_directory(&[("main", "\ninclude : main")]);
    let error = Config::read(&directory.path().join("main")).unwrap_err().to_string();
    assert!(error.contains("/main:2: includes nest more than 20 deep"), "{error}");
}

#[test]
fn a_reload_changes_policy_and_keeps_start_up_knobs() {
    let directory = create_directory(&[("main", "N = 2\nNUM_CPUS = $(N)\nRANK = $(N)\nMACHINE_RESOURCE_Old = 1")]);
    let path = directory.path().join("main");
    let old = Config::read(&path).unwrap().for_daemon("STARTD");

    fs::write(&path, "N = 3\nNUM_CPUS = $(N)\nRANK = $(N)\nSTARTD.MACHINE_RESOURCE_New = 1").unwrap();
    for new in [old.reload().unwrap(), old.reload().unwrap().reload().unwrap()] {
        assert_eq!([new.get_text("RANK").unwrap(), new.get_text("NUM_CPUS").unwrap()], ["3", "2"]);
        assert_eq!(new.find_with_prefix("MACHINE_RESOURCE_"), [("MACHINE_RESOURCE_Old".to_owned(), "Old".to_owned())]);
        assert_eq!(format_warnings(&new).iter().filter(|warning| warning.ends_with("needs a restart")).count(), 3);
    }

    fs::write(&path, "RANK = (").unwrap();
    assert!(old.reload().is_err());
}

#[test]
fn a_serialised_config_has_only_the_environment_variables_that_it_reads() {
    let config = Config::parse("A = $ENV(CARGO_PKG_NAME) $RANDOM_INTEGER(0, 999999)").unwrap();
    let json = serde_json::to_string(&config).unwrap();
    let copy: Config = serde_json::from_str(&json).unwrap();
    assert_eq!((copy.get_text("A"), copy.warnings()), (config.get_text("A"), config.warnings()));
    assert!(!json.contains("CARGO_MANIFEST_DIR"));
}

/// Runs itself again in a child process, which is the safe way to set a variable.
#[test]
fn the_environment_overrides_the_file() {
    if std::env::var_os("_CONDOR_RANK").is_none() {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.arg("the_environment_overrides_the_file").envs([("_CONDOR_RANK", "$(RANK) + 2"), ("_CONDOR_SLOT", "1")]);
        let output = String::from_utf8(child.output().unwrap().stdout).unwrap();
        return assert!(output.contains("1 passed"), "{output}");
    }
    let directory = create_directory(&[("main", "RANK = 1")]);
    let path = directory.path().join("main");
    let config = Config::load(Some(&path)).unwrap();
    assert_eq!((config.get_text("RANK").unwrap(), config.warnings()), ("1 + 2".to_owned(), &[][..]));
    assert_eq!(Config::read(&path).unwrap().get_text("RANK").unwrap(), "1");
}
