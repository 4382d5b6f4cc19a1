use super::*;
use crate::config::job::Trigger;
use std::collections::HashSet;
use std::time::Duration;

fn load_with(
    content: impl AsRef<[u8]>,
    format: CrontabFormat,
    defaults: &JobSpec,
) -> Result<Vec<Job>> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("jobs");
    std::fs::write(&path, content).unwrap();
    let mut jobs = Vec::new();
    append_jobs(
        &mut jobs,
        &[CrontabPath { path, format }],
        defaults,
        Path::new(""),
    )?;
    Ok(jobs)
}

fn load_jobs(content: impl AsRef<[u8]>) -> Vec<Job> {
    load_with(content, CrontabFormat::User, &JobSpec::default()).unwrap()
}

fn list_names(content: &str) -> Vec<String> {
    load_jobs(content).into_iter().map(|job| job.name).collect()
}

fn get_variable<'a>(job: &'a Job, name: &str) -> Option<&'a str> {
    job.environment
        .iter()
        .rfind(|(other, _)| other == name)?
        .1
        .to_str()
}

#[test]
fn a_variable_applies_to_the_lines_below_it() {
    let jobs = load_jobs(
        "@daily a\nX=1\nSHELL=/bin/bash\nHOME=/srv\nLOGNAME=other\n@daily b\nX=2\n@daily c",
    );
    let values: Vec<_> = jobs.iter().map(|job| get_variable(job, "X")).collect();
    assert_eq!(values, [None, Some("1"), Some("2")]);
    assert_eq!(jobs[0].command.program, "/bin/sh");
    assert_eq!(get_variable(&jobs[0], "SHELL"), Some("/bin/sh"));
    assert_eq!(jobs[1].command.program, "/bin/bash");
    assert_eq!(jobs[1].working_directory, Path::new("/srv"));
    assert_eq!(
        get_variable(&jobs[1], "LOGNAME"),
        get_variable(&jobs[0], "LOGNAME")
    );
}

#[test]
fn scheduling_variables_override_the_defaults() {
    let defaults = JobSpec {
        timezone: Some("AAA-1".into()),
        ..JobSpec::default()
    };
    let content = "@daily a\nCRON_TZ=BBB-2\nRANDOM_DELAY=5\n@daily b\nCRON_TZ=\n@reboot c";
    let jobs = load_with(content, CrontabFormat::User, &defaults).unwrap();
    let zones: Vec<_> = jobs.iter().map(|job| job.time_zone.clone()).collect();
    assert_eq!(
        zones,
        ["AAA-1", "BBB-2", "AAA-1"].map(|rule| jiff::tz::TimeZone::posix(rule).ok())
    );
    assert_eq!(
        (jobs[0].jitter, jobs[1].jitter),
        (None, Some(Duration::from_mins(5)))
    );
    assert_eq!(jobs[0].catch_up, CatchUp::Never);
    assert_eq!(jobs[2].trigger, Trigger::Reboot);
}

#[test]
fn names_survive_additions_reordering_and_time_edits() {
    let before = list_names("0 1 * * * sync a\n0 2 * * * sync b\n");
    let after = list_names("X=1\n@hourly sync c\n5 5 * * *\tsync b \n@daily sync a\n");
    assert_ne!(before[0], before[1]);
    assert_eq!([&after[2], &after[1]], [&before[0], &before[1]]);
}

#[test]
fn lines_with_equal_commands_keep_their_names() {
    let names = list_names("0 1 * * * sync\n0 2 * * * sync\n0 2 * * * sync\n");
    assert_ne!(names[0], names[1]);
    assert_eq!(names[2], format!("{}-2", names[1]));
    assert_eq!(list_names("0 2 * * * sync\n0 1 * * * sync\n")[0], names[1]);
    assert_eq!(list_names("#0 1 * * * sync\n0 2 * * * sync\n")[0], names[1]);
    assert!(!names.contains(&list_names("0 2 * * * sync\n")[0]));
}

#[test]
fn a_name_comment_applies_to_the_next_entry_in_its_paragraph() {
    for (preamble, is_named) in [
        ("# name: backup\n", true),
        (
            "#Name:backup \n# 3 copies of all the files here\nX=1\n",
            true,
        ),
        ("# name: backup\n\n", false),
        ("# name: backup\n#0 2 * * * old\n", false),
        ("# name: backup\n0 2 * * * first\n", false),
    ] {
        let names = list_names(&format!("{preamble}@daily run"));
        assert_eq!(names.last().unwrap() == "backup", is_named, "{preamble}");
    }
}

#[test]
fn a_random_range_yields_one_stable_value_within_it() {
    let content: String = (0..50)
        .map(|index| format!("10~12 ~ * * * run {index}\n"))
        .collect();
    let jobs = load_jobs(&content);
    let get_minute = |job: &Job| job.spec.cron.as_ref().unwrap().to_string()[..2].to_owned();
    assert_eq!(
        jobs.iter().map(get_minute).collect::<HashSet<_>>(),
        ["10", "11", "12"].map(String::from).into()
    );
    assert_eq!(jobs, load_jobs(&content));
}

#[test]
fn lines_that_cron_accepts_load() {
    for content in [
        &b"0 0 31 2 * disabled"[..],
        b"*/90 */48 * * * step",
        b"*,5 0 * * fri-sun weekend",
        b"09,39 03 * * 7 padded",
        b"# caf\xe9\n@daily latin1",
        b"@daily find . -exec gzip {} + ; echo {out}",
    ] {
        let [job] = &load_jobs(content)[..] else {
            panic!("{content:?}")
        };
        let stored_spec = serde_json::from_str(&job.spec.to_json()).unwrap();
        assert_eq!(
            Job::from_stored_spec(stored_spec, Path::new(""))
                .unwrap()
                .trigger,
            job.trigger
        );
    }
}

#[test]
fn an_error_names_the_line_and_the_cause() {
    use CrontabFormat::{System, User};
    for (line, format, expected) in [
        ("61 * * * * run", User, "the minute field '61'"),
        ("* * * * run", User, "expected a command"),
        ("* * * * run it", User, "the day of week field 'run'"),
        ("* * *", User, "five time fields"),
        ("* * * * * * run", User, "no seconds"),
        ("9~3 * * * * run", User, "the minute field '9~3'"),
        ("0\u{a0}1 * * * * run", User, "no-break"),
        ("@fortnightly run", User, "@daily"),
        ("0, 30 * * * * run", User, "without blanks"),
        ("0 0 * * mon, fri run", User, "without blanks"),
        ("@daily root run", User, "--system-crontab"),
        ("SHELL=/bin/nosuch", User, "SHELL '/bin/nosuch'"),
        ("HOME=/nosuch", User, "'/nosuch' is not a directory"),
        ("run it", User, "NAME=VALUE"),
        ("export A=b", User, "export"),
        ("A=\"b\" # c", User, "quote"),
        ("CRON_TZ=Asia/Tokio", User, "Asia/Tokio"),
        ("RANDOM_DELAY=soon", User, "minutes"),
        ("@daily run", System, "after the schedule and the user"),
        (
            "@daily /bin/run it",
            System,
            "the user '/bin/run' does not exist",
        ),
    ] {
        let error = load_with(
            format!("# comment\n\n{line}\n"),
            format,
            &JobSpec::default(),
        )
        .expect_err(line);
        let message = format!("{error:#}");
        assert!(
            message.contains("jobs line 3: ") && message.contains(expected),
            "{line}: {message}"
        );
    }
}

#[test]
fn an_address_cannot_be_an_option_or_a_header() {
    for value in [
        "-oQ/tmp",
        "root,-C/x",
        "|program",
        "/tmp/file",
        "a\rBcc:b",
        "$UNSET_NAME",
    ] {
        assert!(parse_addresses("MAILTO", value).is_err(), "{value}");
    }
    assert_eq!(
        parse_addresses("MAILTO", "root, a+b@example.com").unwrap(),
        ["root", "a+b@example.com"]
    );
    let environment = [("USER".into(), "ops".into())].into_iter().collect();
    assert_eq!(
        expand_variables("$USER@a,${USER}2,$UNSET_NAME,$", &environment),
        "ops@a,ops2,$UNSET_NAME,$"
    );
}

#[test]
fn lines_share_their_variables() {
    let content: String = (0..1000)
        .map(|index| format!("V{index}=x\n@daily run {index}\n"))
        .collect();
    let jobs = load_jobs(content);
    assert_eq!(jobs[999].environment.len() - jobs[0].environment.len(), 999);
    assert_eq!(jobs[0].environment.as_ptr(), jobs[999].environment.as_ptr());
}
