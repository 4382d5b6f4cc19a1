//! Runs the installed command outside the checkout. `--self-test` covers the rest.

use assert_cmd::Command;
use predicates::prelude::PredicateBooleanExt;
use predicates::str::contains;
use tempfile::TempDir;

fn build_command(directory: &TempDir, arguments: &[&str]) -> Command {
    let mut command = assert_cmd::cargo::cargo_bin_cmd!("daemon-check");
    command.current_dir(directory).args(arguments);
    command
}

#[test]
fn a_run_without_a_subject_points_to_init() {
    let directory = TempDir::new().unwrap();
    build_command(&directory, &[])
        .assert()
        .code(2)
        .stderr(contains("daemon-check init"));
}

#[test]
fn init_does_not_overwrite_a_subject() {
    let directory = TempDir::new().unwrap();
    build_command(&directory, &["init"]).assert().success();
    build_command(&directory, &["init"])
        .assert()
        .code(2)
        .stderr(contains("already exists"));
}

#[test]
fn an_unedited_subject_is_an_error() {
    let directory = TempDir::new().unwrap();
    build_command(&directory, &["init", "--mode", "notify"])
        .assert()
        .success();
    build_command(&directory, &[])
        .assert()
        .code(2)
        .stdout(contains("the subject's `start` cannot be run"));
}

#[test]
fn embedded_scenarios_judge_a_foreground_program() {
    let directory = TempDir::new().unwrap();
    let subject = "name = 'sleep'\nmode = 'foreground'\nstart = 'sleep 600'\n";
    std::fs::write(directory.path().join("sleep.toml"), subject).unwrap();
    build_command(&directory, &["sleep.toml", "SIGTERM ends"])
        .assert()
        .success()
        .stdout(contains("1 passed"));
    build_command(&directory, &["--subject", "sleep.toml", "exits 0"])
        .assert()
        .code(1)
        .stdout(contains("exited 143"));
}

const SUBJECT_FILE: &str = "daemon-check.toml";
const SLEEP_SUBJECT: &str = "name = 'sleep'\nmode = 'foreground'\nstart = 'sleep 600'\n";

fn create_subject_directory(subject: &str) -> TempDir {
    let directory = TempDir::new().unwrap();
    std::fs::write(directory.path().join(SUBJECT_FILE), subject).unwrap();
    directory
}

fn read_subject(directory: &TempDir) -> String {
    std::fs::read_to_string(directory.path().join(SUBJECT_FILE)).unwrap()
}

fn run_feature(source: &str) -> assert_cmd::assert::Assert {
    let directory = create_subject_directory(SLEEP_SUBJECT);
    std::fs::write(directory.path().join("own.feature"), source).unwrap();
    build_command(
        &directory,
        &["--features", ".", "--timeout", "2s", "::own::"],
    )
    .assert()
}

#[test]
fn a_misspelt_keyword_is_reported_with_its_file_and_line() {
    run_feature("Feature: F\n  Scenario: S\n    then `false` succeeds\n    And `true` succeeds\n")
        .code(2)
        .stderr(contains("own.feature:3: "));
}

#[test]
fn an_undefined_variable_is_an_error_only_in_an_assertion() {
    run_feature(
        r#"Feature: F
  Scenario Outline: Undefined
    When I run `echo 1`
    Then <assertion>
    Examples:
      | assertion                                    |
      | stdout does not contain "${PROT}"            |
      | wait until stdout does not contain "${PROT}" |
      | the file "${PROT}.log" does not exist        |
      | the JSON has no entry with "${PROT}"         |
      | `echo 1` prints "${PROT}"                    |
  Scenario: Undefined in a docstring
    When I run `echo 1`
    Then stdout is:
      """
      ${PROT}
      """
  Scenario: Shell variables
    Given a file "script" with "echo ${VALUE}"
    Then `VALUE=1; test ${VALUE} = 1` succeeds
    And `N=$PORT; VALUE=${N} sh script` prints "${PORT}"
    And the file "script" matches "\$\{VALUE\}"
"#,
    )
    .code(2)
    .stdout(contains("undefined variable ${PROT}"))
    .stdout(contains("1 passed, 0 failed"))
    .stdout(contains("6 without a verdict"));
}

#[test]
fn a_broken_ready_command_is_named_and_not_recorded() {
    for ready in ["test -e typo", "sleep 600", "true"] {
        let subject = format!("{SLEEP_SUBJECT}timeout = '1s'\nready = '{ready}'\n");
        let directory = create_subject_directory(&subject);
        build_command(&directory, &["--update-baseline", "stays in"])
            .assert()
            .code(2)
            .stdout(contains("the subject's `ready` "));
        assert_eq!(read_subject(&directory), subject);
        build_command(&directory, &["SIGTERM ends"])
            .assert()
            .code(2)
            .stdout(contains("`ready` did not pass its control"))
            .stdout(contains("`start`").not());
    }
}

#[test]
fn a_failed_control_is_not_recorded() {
    let subject = SLEEP_SUBJECT.replace("sleep 600", "sleep typo");
    let directory = create_subject_directory(&subject);
    build_command(&directory, &["--update-baseline", "stays in"])
        .assert()
        .code(2)
        .stderr(contains("`start` failed its control scenario"));
    assert_eq!(read_subject(&directory), subject);
}

#[test]
fn a_baseline_update_rejects_and_keeps_an_unknown_title() {
    let subject = format!("{SLEEP_SUBJECT}[expected-failures]\n'Unknown title' = 'reason'\n");
    let directory = create_subject_directory(&subject);
    build_command(&directory, &["--update-baseline", "exits 0"])
        .assert()
        .code(2)
        .stderr(contains("names \"Unknown title\""));
    assert_eq!(read_subject(&directory), subject);
}
