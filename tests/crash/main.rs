//! Tests the guarantees on the real binary: whenever the poller is killed, no item is lost or
//! handled twice at once, only those in flight run again, and results appear whole and once. The
//! commands leave children, edit their inputs and fail inside pipes; see `command.sh`.
//!
//! `CRASH_KILLS` is the number of random kills, shared among the jobs; there are half as many clean
//! restarts. `CRASH_SEED` varies their timing, and `CRASH_BURST` is the number of files in the
//! burst. `--nocapture` shows the statistics.

mod audit;
mod crash_state;
mod fixture;

use audit::{Audit, Statistics};
use crash_state::Step;
use fixture::{Fixture, Job};
use rustix::process::Signal;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::Duration;

const JOBS: [Job; 10] = [
    Job("--dir in"),
    Job("--dir in --parallel 4 --shell"),
    Job("--dir in --sidecar {/}.ok --parallel 2"),
    Job("--dir in --after delete"),
    Job("--dir in --after keep --parallel 2"),
    Job("--dir in --batch 5 --parallel 2"),
    Job("--dir in --worker"),
    Job("--parallel 2"),
    Job("--batch 5 --shell"),
    Job("--worker --parallel 3"),
];
/// A new fixture after this many pollers keeps the time per kill constant.
const MAX_GENERATION_COUNT: usize = 25;

fn read_setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |number| number.parse().expect(name))
}

/// A seeded source of pseudo-random numbers.
struct Rng(DefaultHasher);

impl Rng {
    fn from_seed(seed: usize) -> Self {
        let mut hasher = DefaultHasher::new();
        seed.hash(&mut hasher);
        Self(hasher)
    }

    fn generate_below(&mut self, limit: usize) -> usize {
        limit.hash(&mut self.0);
        self.0.finish() as usize % limit
    }
}

fn count_failed_items(fixture: &Fixture) -> usize {
    let names = fixture.list_names("in/failed");
    names.iter().filter(|name| !name.contains('.')).count()
}

/// Starts a poller, supplies it with items, and sends it `signal` at a random point of its work.
fn run_generation(fixture: &mut Fixture, rng: &mut Rng, signal: Signal) {
    let count_journal_lines = |fixture: &Fixture| fixture.read_file("journal").lines().count();
    let concurrency = fixture.job.get_concurrency();
    // One time in five, the signal arrives during start-up and recovery.
    let (line_count, delay_us) = match rng.generate_below(5) {
        0 => (0, rng.generate_below(40_000)),
        _ => (
            1 + rng.generate_below(8 + 4 * concurrency),
            rng.generate_below(4_000),
        ),
    };
    let target_line_count = count_journal_lines(fixture) + line_count;
    let mut poller = fixture.start_poller(&[], &[]);
    poller.wait_until(|| {
        let finished_count = fixture.list_names("results").len() / 2 + count_failed_items(fixture);
        if fixture.items.len() <= finished_count + 3 * concurrency {
            fixture.add_item(format!("item{}", fixture.items.len()));
        }
        count_journal_lines(fixture) >= target_line_count
    });
    std::thread::sleep(Duration::from_micros(delay_us as u64));
    poller.send_signal(signal);
    let status = poller.wait_for_exit();
    assert!(
        status.success() || status.signal() == Some(signal.as_raw()),
        "{status}:\n{}",
        fixture.read_file("log")
    );
}

fn run_kill_loop(signal: Signal, signal_count: usize) -> Statistics {
    let mut rng = Rng::from_seed(read_setting("CRASH_SEED", 1));
    let mut statistics = Statistics::default();
    for job in JOBS {
        println!("{signal:?}: {}", job.0);
        let mut remaining_count = signal_count.div_ceil(JOBS.len());
        while remaining_count > 0 {
            let (mut fixture, mut audit) = (Fixture::new(job), Audit::default());
            while remaining_count > 0 && fixture.generation < MAX_GENERATION_COUNT {
                run_generation(&mut fixture, &mut rng, signal);
                if signal == Signal::KILL {
                    audit.record_kill(&fixture);
                }
                remaining_count -= 1;
            }
            fixture.drain_items();
            audit.verify_fixture(&fixture, &mut statistics);
        }
    }
    println!("{signal:?} {signal_count} times: 0 lost, 0 overlapping, {statistics:?}");
    statistics
}

#[test]
fn kills_at_random_times_repeat_only_items_in_flight() {
    let statistics = run_kill_loop(Signal::KILL, read_setting("CRASH_KILLS", 60));
    assert!(statistics.repeat_count > 0, "no kill interrupted a command");
}

#[test]
fn clean_restarts_repeat_nothing() {
    let statistics = run_kill_loop(Signal::TERM, read_setting("CRASH_KILLS", 60) / 2);
    assert_eq!(statistics.repeat_count, 0);
}

/// Some steps last microseconds, so strace kills the poller on entry to the first system call of
/// each kind, then the second, and so on until an item completes.
fn kill_before_each_system_call(job: Job, statistics: &mut Statistics) {
    let (mut fixture, mut audit) = (Fixture::new(job), Audit::default());
    fixture.drain_items();
    // `pipe2` precedes the start of a command, and `waitid` follows its exit.
    for call in [
        "mkdirat",
        "pipe2",
        "waitid",
        "renameat2",
        "fdatasync",
        "unlinkat",
    ] {
        for ordinal in 1.. {
            fixture.add_item(format!("{call}-{ordinal}-item"));
            let trace = format!("--trace={call}");
            let inject = format!("--inject={call}:signal=KILL:when={ordinal}");
            let strace = [
                "strace",
                "-f",
                "--detach-on=execve",
                "--output=/dev/null",
                &trace,
                &inject,
            ];
            let status = fixture.start_poller(&strace, &["--once"]).wait_for_exit();
            if status.signal() != Some(Signal::KILL.as_raw()) {
                break;
            }
            audit.record_kill(&fixture);
            fixture.drain_items();
        }
    }
    audit.verify_fixture(&fixture, statistics);
}

#[test]
fn kill_between_any_two_steps_is_recovered() {
    let traced = Command::new("strace").arg("true").output();
    if !traced.is_ok_and(|output| output.status.success()) {
        assert!(
            std::env::var_os("CI").is_none(),
            "strace is missing, or may not trace"
        );
        // The test harness captures `eprintln!`, and discards it when a test passes.
        let message = "SKIPPED: kills between steps need a working strace";
        return writeln!(std::io::stderr(), "{message}").unwrap();
    }
    let mut statistics = Statistics::default();
    for flags in [
        "--dir in --sidecar {/}.ok",
        "--dir in --after delete --batch 2",
        "--worker",
    ] {
        println!("strace: {flags}");
        kill_before_each_system_call(Job(flags), &mut statistics);
    }
    println!("strace: 0 lost, 0 overlapping, {statistics:?}");
    for step in [
        Step::Claimed,
        Step::AttemptRecorded,
        Step::Exited,
        Step::SuccessRecorded,
        Step::HalfPublished,
        Step::Published,
        Step::Finalized,
    ] {
        assert!(
            statistics.kills_by_step.contains_key(&step),
            "no kill left an item at {step:?}"
        );
    }
}

#[test]
fn every_file_of_a_burst_is_handled_once() {
    let file_count = read_setting("CRASH_BURST", 15_000);
    let mut fixture = Fixture::new(Job("--dir in --batch 1000"));
    fixture.write_file("command.sh", r#"printf '%s\n' "$@" >>journal"#);
    fixture.add_item("0".into());
    let mut poller = fixture.start_poller(&[], &[]);
    poller.wait_until(|| fixture.resolve_path("in/done/0").exists());
    // The poller is stopped for the first half, so that the inotify queue overflows. No scan is due
    // for an hour.
    poller.send_signal(Signal::STOP);
    for number in 1..file_count {
        if number == file_count / 2 {
            poller.send_signal(Signal::CONT);
        }
        std::fs::write(fixture.resolve_path(format!("in/{number}")), "x").unwrap();
    }
    for number in 0..file_count {
        poller.wait_until(|| fixture.resolve_path(format!("in/done/{number}")).exists());
    }
    poller.send_signal(Signal::TERM);
    assert!(poller.wait_for_exit().success());
    let journal = fixture.read_file("journal");
    let names = journal.lines().map(|path| path.rsplit('/').next().unwrap());
    let mut numbers: Vec<usize> = names.map(|name| name.parse().unwrap()).collect();
    numbers.sort_unstable();
    assert!(
        numbers.iter().copied().eq(0..file_count),
        "{} attempts for {file_count} files",
        numbers.len()
    );
    assert_eq!(fixture.list_names("in/done").len(), file_count);
}
