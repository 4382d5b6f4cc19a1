use super::job::{ExecutorConfig, Trigger};
use super::*;

fn load_config(text: &str) -> Result<Config> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("poll.toml");
    std::fs::write(&path, text).unwrap();
    std::fs::write(directory.path().join("jobs"), "# name: line\n@daily true").unwrap();
    std::fs::write(
        directory.path().join("vars"),
        "A=file\nB=file\nC=file-secret",
    )
    .unwrap();
    Config::load(
        &GlobalArgs {
            config: Some(path),
            ..GlobalArgs::default()
        },
        &JobSpec::default(),
    )
}

fn get_error(text: &str) -> String {
    format!("{:#}", load_config(text).expect_err(text))
}

#[test]
fn a_default_applies_where_the_job_can_use_it() {
    let config = load_config(
        "crontab = 'jobs'
        [defaults]
        interval = '5m'
        attempts = 7
        recursive = true
        retention = '1d'
        parallel = 4
        shell = 'true'
        [[job]]
        name = 'files'
        dir = 'a'
        [[job]]
        name = 'kept'
        dir = 'b'
        after = 'keep'
        recursive = false
        [[job]]
        name = 'timer'
        cron = '@daily'
        attempts = 2
        run = ['date']",
    )
    .unwrap();
    let [files, kept, timer, line] = &config.jobs[..] else {
        panic!("{:?}", config.jobs)
    };
    assert_eq!(files.trigger, Trigger::Interval(Duration::from_mins(5)));
    assert_eq!(
        (files.spec.recursive, files.retention),
        (true, Some(Duration::from_hours(24)))
    );
    assert_eq!(
        (kept.spec.recursive, kept.retention, kept.parallel),
        (false, None, 4)
    );
    assert_eq!(
        (
            timer.max_attempts,
            timer.parallel,
            timer.command.program.as_str()
        ),
        (2, 1, "date")
    );
    assert_eq!(
        (line.name.as_str(), line.max_attempts, &line.trigger),
        ("line", 7, &timer.trigger)
    );
}

#[test]
fn a_default_user_or_executor_is_never_dropped() {
    assert!(
        get_error("[defaults]\nuser = 'nobody'\n[[job]]\ndir = 'a'\nrun = 'x'")
            .contains("one poller per user")
    );
    assert!(
        get_error("[defaults]\nexecutor = 'slurm'\n[[job]]\nworker = true\nrun = 'x'")
            .contains("slurm")
    );
}

#[test]
fn variables_are_ordered_and_never_stored_or_printed() {
    let text = "[defaults]\nenv = { A = 'default-secret', B = 1 }\n[[job]]\nrun = 'x'\nenv-file = 'vars'\nenv.B = 'job-secret'";
    let job = load_config(text).unwrap().jobs.remove(0);
    let effective: std::collections::BTreeMap<_, _> = job.environment.iter().cloned().collect();
    assert_eq!(
        Vec::from_iter(effective.values()),
        ["default-secret", "job-secret", "file-secret"]
    );
    assert!(!format!("{job:?} {}", job.spec.to_json()).contains("secret"));
}

#[test]
fn an_error_in_env_does_not_quote_the_value() {
    for keys in [
        "env = { A = secret }",
        "env = { A = 'secret', A = 'secret' }",
        "env = { A = ['secret'] }",
        "env = 'secret'",
        "env = ['=secret']",
        "env = { A = \"secret\\u0000\" }",
        "[job.env]\nA = 'secret",
        "[job.env]\nA = \"\"\"\nsecret=\\q\"\"\"",
    ] {
        let message = get_error(&format!("[[job]]\nrun = 'x'\n{keys}"));
        assert!(
            message.contains("poll.toml line") && !message.contains("secret"),
            "{message}"
        );
    }
}

#[test]
fn invalid_keys_and_combinations_are_refused() {
    for (keys, expected) in [
        (
            "worker = true\nexecutor = 'slurm'",
            "worker cannot be combined",
        ),
        (
            "user = 'root'\nexecutor = 'slurm'",
            "user cannot be combined",
        ),
        ("user = 'no-such-user'", "'no-such-user' does not exist"),
        ("sbatch-arg = '--mem=1G'", "only with executor = slurm"),
        ("timezone = 'UTC'", "only with cron"),
        ("cron = '@daily'\ntimezone = 'Asia/Tokio'", "Asia/Tokio"),
        ("cron = '@daily'\ntimezone = 'CET-1CEST'", "full rule"),
        ("cron = '@daily'\ntimezone = 'UTC+2'", "inverts the sign"),
        ("cron = '0 0 30 2 *'", "never occurs"),
        ("cron = '@daily'\ninterval = 5", "mutually exclusive"),
        ("list-command = 'x'\ncatch-up = false", "only with cron"),
        ("catch-up = 'maybe'", "true, false"),
        ("list-command = 'x'\nversion-key = 'a'", "only with key"),
        (
            "list-command = 'x'\nkey = 'a'\nversion-key = 'a'",
            "same field",
        ),
        ("list-command = ' '", "list-command is empty"),
        ("marker = 'done'", "only with dir"),
        ("dir = 'a'\nmarker = 'b/c'", "one file name"),
        (
            "dir = 'a'\ndirectories = true\nrecursive = true",
            "mutually exclusive",
        ),
        (
            "dir = 'a'\nafter = 'delete'\nretention = '1d'",
            "only with after = move",
        ),
        ("rate-limit = '0/s'", "5/s"),
        ("rate-limit = 5", "5/s"),
        ("failure-threshold = -1", "failure-threshold"),
        ("env-file = 'absent'", "absent"),
        ("working-directory = ''", "working-directory is empty"),
        ("crontab = 'jobs'", "belongs at the top"),
        ("time-zone = 'UTC'", "did you mean 'timezone'"),
        ("nice = 5", "poll start --help"),
    ] {
        let message = get_error(&format!("[[job]]\nrun = 'x'\n{keys}"));
        assert!(message.contains(expected), "{keys}: {message}");
    }
}

#[test]
fn limits_have_defaults_and_zero_turns_them_off() {
    let config = load_config("[[job]]\nrun = 'x'").unwrap();
    assert_eq!(
        (config.log_max_size, config.stop_timeout),
        (Some(10 << 20), None)
    );
    assert_eq!(
        (config.jobs[0].failure_threshold, config.jobs[0].is_named),
        (10, false)
    );
    let text = "log-max-size = 0\nstop-timeout = 8\n[[job]]\nrun = 'x'\ndir = 'a'\nretention = 0\nmax-idle = 0";
    let config = load_config(text).unwrap();
    assert_eq!(
        (config.log_max_size, config.stop_timeout),
        (None, Some(Duration::from_secs(8)))
    );
    assert_eq!(
        (config.jobs[0].retention, config.jobs[0].max_idle),
        (None, None)
    );
}

#[test]
fn a_stored_spec_round_trips() {
    let text =
        "[[job]]\nrun = 'x'\ncron = '@daily'\ncatch-up = '2h'\njitter = '90s'\nrate-limit = '30/m'
        failure-threshold = 0\nexecutor = 'slurm'\nsbatch-arg = '--mem=1G'";
    let job = load_config(text).unwrap().jobs.remove(0);
    assert_eq!(job.min_start_interval, Some(Duration::from_secs(2)));
    assert_eq!(
        job.executor,
        ExecutorConfig::Slurm {
            sbatch_arguments: vec!["--mem=1G".into()]
        }
    );
    let spec = serde_json::from_str(&job.spec.to_json()).unwrap();
    assert_eq!(
        Job::from_stored_spec(spec, &job.base_directory).unwrap(),
        job
    );
}

#[test]
fn a_stored_spec_loads_without_the_things_that_it_names() {
    let version_0_1 = r#"{"after":"keep","attempts":"5","cron":"@daily","dir":"in","include":["*.csv"],"parallel":"2","settle":"0s","shell":"a | b","sidecar":["{/}.ok"]}"#;
    let job =
        Job::from_stored_spec(serde_json::from_str(version_0_1).unwrap(), Path::new("")).unwrap();
    assert_eq!(
        (
            job.max_attempts,
            job.parallel,
            job.get_directory().is_some()
        ),
        (5, 2, true)
    );
    let with_look_ups = r#"{"shell":"x","user":"no-such-user","env-file":["absent"],"cron":"@daily","timezone":"No/Where"}"#;
    assert!(
        Job::from_stored_spec(serde_json::from_str(with_look_ups).unwrap(), Path::new("")).is_ok()
    );
}

#[test]
fn unselected_jobs_remain_siblings() {
    let mut config =
        load_config("[defaults]\ndir = 'in'\nrun = 'x'\n[[job]]\nname = 'a'\n[[job]]\nname = 'b'")
            .unwrap();
    let error = config.select_jobs(&["c".into()]).unwrap_err();
    assert_eq!(error.to_string(), "no job is named 'c'; the jobs are: a, b");
    config.select_jobs(&["b".into()]).unwrap();
    assert_eq!(
        (config.jobs.len(), config.unselected_jobs[0].name.as_str()),
        (1, "a")
    );
    assert_eq!(
        config.jobs[0].get_directory().unwrap().sibling_jobs.len(),
        2
    );
}

#[test]
fn the_source_key_ignores_spelling_and_order() {
    let get_key = |keys: &str| {
        load_config(&format!("[[job]]\nrun = 'x'\n{keys}"))
            .unwrap()
            .jobs[0]
            .get_source_key()
    };
    let get_github_key = |repositories, label| {
        get_key(&format!(
            "github = {repositories}\nlabel = '{label}'\nauthorized-user = 'u'"
        ))
    };
    assert_eq!(
        get_github_key("['a/b', 'c/d']", "x"),
        get_github_key("['github.com/C/D', 'a/b']", "X")
    );
    assert_ne!(
        get_github_key("['a/b']", "x"),
        get_github_key("['a/b']", "y")
    );
    assert_eq!(
        get_key("list-command = 'ls'\nkey = 'id'"),
        r#"lines ["ls","id"]"#
    );
}
