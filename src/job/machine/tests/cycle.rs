//! Scans, ticks, `--once`, mounts and `--max-idle`.

use super::fixture::{Fixture, POLICY, START_TIME, create_failure, create_job};
use crate::config::JobSpec;
use crate::executor::ExecutorEvent;
use crate::job::policy::Policy;
use crate::job::protocol::{JobEvent, StopMode};
use crate::model::Outcome::{Crashed, Deferred, Failure, Success};
use crate::model::{ItemState, JobUpdate};
use crate::source::Delivery;
use std::time::Duration;

const HOUR: u64 = 3_600_000;
const DIRECTORY: Policy = Policy {
    delivery: Delivery::Candidates,
    ..POLICY
};
const TICKS: Policy = Policy {
    delivery: Delivery::Ticks,
    max_attempts: 1,
    ..POLICY
};
const MAX_IDLE: Policy = Policy {
    max_idle: Some(Duration::from_mins(10)),
    has_failure_hook: true,
    ..POLICY
};

/// A job that is due every five minutes, first in five minutes.
fn create_cron_fixture(policy: Policy, catch_up: &str) -> Fixture {
    let spec = JobSpec {
        cron: Some("*/5 * * * *".parse().unwrap()),
        catch_up: Some(catch_up.parse().unwrap()),
        ..JobSpec::default()
    };
    Fixture::from_job(policy, create_job(spec))
}

#[test]
fn a_listing_is_scanned_beside_runs_and_a_wake_is_answered_at_the_end_of_the_cycle() {
    let mut job = Fixture::new(POLICY);
    assert!(job.scan_requests[0].skips_existing && job.scan_requests[0].record.is_some());
    job.add_items("a");
    assert_eq!(job.send_wake(false), "scan");
    assert!(!job.scan_requests[1].skips_existing && job.scan_requests[1].record.is_none());
    assert!(job.end_run("a", Success).ends_with("log cycle, respond"));
}

#[test]
fn a_wake_during_a_scan_gets_a_scan_of_its_own() {
    let mut job = Fixture::new(POLICY);
    job.slow_effects = vec!["scan"];
    assert_eq!(job.advance_time(HOUR), "scan");
    assert_eq!(job.get_status().scan_started_at, Some(job.now.wall));
    assert_eq!(job.send_wake(false), "");
    assert_eq!(job.get_timeout(), None);
    assert_eq!(job.release_effects(), "scan, cycle, respond");
}

#[test]
fn a_directory_is_not_scanned_while_it_has_ready_files() {
    let mut job = Fixture::new(DIRECTORY);
    job.add_items("a b");
    assert_eq!(job.send_wake(false), "");
    assert!(job.end_run("a", Success).contains("scan"));
    job.send_update(JobUpdate::Pause);
    job.end_run("b", Success);
    job.add_items("c");
    assert_eq!(job.send_wake(false), "scan, cycle, respond");
}

#[test]
fn a_scan_that_the_source_asks_for_leaves_the_schedule_alone() {
    let mut job = Fixture::new(DIRECTORY);
    job.source.rescan_at = Some(job.now.boot + Duration::from_secs(1));
    job.send_source_status();
    assert_eq!(job.get_timeout(), Some(1000));
    job.slow_effects = vec!["scan"];
    assert_eq!(job.advance_time(1000), "scan");
    job.source.rescan_at = None;
    assert_eq!(job.add_items("a"), "");
    job.release_effects();
    assert_eq!(job.get_timeout(), Some(u128::from(HOUR) - 1000));
}

#[test]
fn a_source_error_is_logged_when_it_changes_and_alerts_when_it_begins() {
    let mut job = Fixture::new(Policy {
        has_failure_hook: true,
        ..POLICY
    });
    job.failing_effects = vec!["scan"];
    assert_eq!(
        job.advance_time(HOUR),
        "scan, commit, log error scan, log cycle"
    );
    assert_eq!(job.advance_time(HOUR), "scan, cycle");
    job.failing_effects.clear();
    job.scan_report.partial_errors = vec![create_failure("one"), create_failure("two")];
    assert_eq!(job.advance_time(HOUR), "scan, log error one; t, cycle");
    assert_eq!(job.advance_time(HOUR), "scan, log cleared one; t, cycle");
    assert_eq!(
        (job.ledger.hooks.len(), job.get_status().errors_total),
        (1, 3)
    );
}

#[test]
fn a_scan_that_a_stop_cancels_is_no_error() {
    let mut job = Fixture::new(POLICY);
    job.slow_effects = vec!["scan"];
    job.advance_time(HOUR);
    job.send_wake(false);
    job.send_event(JobEvent::Stop(StopMode::Graceful));
    assert!(!job.machine.is_finished());
    job.scan_report.error = Some((
        crate::job::admission::JobErrorKind::Source,
        create_failure("x"),
    ));
    assert_eq!(job.release_effects(), "log cycle, respond");
}

#[test]
fn a_scan_checks_the_command_when_no_launch_is_left_to_do_so() {
    let mut job = Fixture::new(POLICY);
    job.failing_effects = vec!["submit"];
    job.add_items("a");
    job.send_wake(false);
    assert!(!job.scan_requests.last().unwrap().checks_program);
    job.preparations
        .push_back(crate::store::Preparation::AlreadyDone);
    job.advance_time(2000);
    assert_eq!(
        job.send_wake(false),
        "scan, log cleared submit, cycle, respond"
    );
}

#[test]
fn a_tick_runs_at_its_time_or_when_it_is_forced() {
    let mut job = create_cron_fixture(TICKS, "true");
    assert_eq!(job.run_effects(), "commit");
    assert_eq!(
        job.get_status().next_run_at,
        Some(START_TIME + Duration::from_mins(5))
    );
    assert_eq!(job.send_wake(false), "respond");
    job.advance_time(1000);
    assert!(job.send_wake(true).ends_with("submit tick"));
    assert_eq!(job.scan_requests[0].scheduled_at, Some(job.now.wall));
    assert_eq!(job.advance_time(300_000), "");
    assert!(job.end_run("tick", Success).contains("submit tick"));
    assert_eq!(
        job.scan_requests[1].scheduled_at,
        Some(START_TIME + Duration::from_mins(5))
    );
    assert!(!job.ledger.scan_record.is_scan_pending);
}

#[test]
fn without_catch_up_a_time_that_passes_during_a_run_or_a_pause_is_skipped() {
    let mut job = create_cron_fixture(TICKS, "false");
    job.advance_time(300_000);
    job.advance_time(301_000);
    assert!(!job.end_run("tick", Success).contains("scan"));
    job.send_update(JobUpdate::Pause);
    assert_eq!(job.advance_time(300_000), "");
    assert_eq!(job.send_wake(true), "respond");
    assert_eq!(job.send_update(JobUpdate::Resume), "");
    assert_eq!(job.get_timeout(), Some(299_000));
}

#[test]
fn a_tick_replaces_a_failed_one_and_a_deferred_one_stands_for_the_next() {
    let mut job = create_cron_fixture(
        Policy {
            retry_delay: Duration::from_hours(1),
            ..TICKS
        },
        "true",
    );
    for _ in 0..2 {
        job.advance_time(300_000);
        job.end_run("tick", Failure);
        assert_eq!(job.get_counts(), [0, 0, 0, 1]);
    }
    job.advance_time(300_000);
    job.end_run("tick", Deferred);
    assert_eq!(
        job.advance_time(300_000),
        "scan, prepare tick, commit, submit tick"
    );
    job.end_run("tick", Success);
    let states = Vec::from_iter(job.ledger.items.values().map(|item| item.state.clone()));
    assert_eq!(
        states,
        [ItemState::Dismissed, ItemState::Dismissed, ItemState::Done]
    );
}

#[test]
fn the_successor_of_a_cron_job_repeats_a_scan_whose_files_have_not_all_run() {
    let mut job = create_cron_fixture(DIRECTORY, "true");
    job.source.expects_candidates = true;
    job.send_source_status();
    job.advance_time(301_000);
    job.source.expects_candidates = false;
    job.add_items("a b");
    assert_eq!(
        job.get_stored_item("a").scheduled_at,
        Some(START_TIME + Duration::from_mins(5))
    );
    job.send_event(JobEvent::Stop(StopMode::Graceful));
    job.end_run("a", Success);
    job.restart_machine();
    assert!(job.run_effects().ends_with("scan"));
    assert_eq!(job.scan_requests[1].scheduled_at, None);
    job.end_run("b", Success);
    job.restart_machine();
    assert_eq!(job.run_effects(), "");
}

#[test]
fn once_waits_for_settling_files_and_old_commands_but_not_for_retries() {
    let mut job = Fixture::new(DIRECTORY);
    job.add_items("a");
    job.policy.is_once = true;
    job.source.expects_candidates = true;
    job.restart_machine();
    assert_eq!(job.send_wake(false), "reattach a, scan");
    job.end_run("a", Crashed);
    job.end_run("a", Failure);
    assert!(!job.machine.is_finished());
    job.source.expects_candidates = false;
    job.send_source_status();
    assert_eq!(
        job.run_effects(),
        "cancel-scan, shutdown, log cycle, respond"
    );
    assert!(job.machine.is_finished() && !job.get_status().last_cycle.unwrap().interrupted);
}

#[test]
fn once_leaves_its_runs_to_an_executor_that_cannot_be_reached() {
    let mut job = Fixture::new(POLICY);
    job.add_items("a");
    job.policy.is_once = true;
    job.restart_machine();
    assert_eq!(job.send_wake(false), "reattach a, scan");
    let error = ExecutorEvent::Error(Some(create_failure("down")));
    assert!(
        job.send_executor_event(error)
            .starts_with("cancel-scan, shutdown")
    );
}

#[test]
fn a_share_is_checked_regularly_and_a_check_that_hangs_is_an_error() {
    let mut job = Fixture::new(DIRECTORY);
    job.send_event(JobEvent::StoreChanged {
        may_block: true,
        needs_recovery: false,
    });
    assert_eq!(job.get_timeout(), Some(25_000));
    assert_eq!(job.advance_time(25_000), "check");
    job.slow_effects = vec!["check"];
    job.advance_time(25_000);
    assert_eq!(job.advance_time(24_999), "");
    assert_eq!(job.advance_time(1), "log error a file, log cycle");
    assert_eq!(job.add_items("a"), "");
    assert_eq!(
        job.release_effects(),
        "take 1 Oldest, prepare a, commit, submit a, log cleared a file"
    );
}

#[test]
fn work_resumes_by_itself_when_a_mount_is_back() {
    let mut job = Fixture::new(DIRECTORY);
    job.add_items("a b");
    job.failing_effects = vec!["prepare", "check", "scan", "finalize"];
    job.advance_time(HOUR);
    job.end_run("a", Success);
    assert_eq!(job.advance_time(2000), "check, cycle");
    assert!(
        job.send_update(JobUpdate::Resume)
            .contains("check, commit, cycle, scan")
    );
    job.failing_effects.clear();
    let effects = job.advance_time(2000);
    assert!(
        effects.contains("submit b, finalize a") && effects.contains("scan"),
        "{effects}"
    );
    assert_eq!(job.get_status().error, None);
}

#[test]
fn max_idle_alerts_once_across_restarts_until_a_success() {
    let mut job = Fixture::new(MAX_IDLE);
    assert_eq!(job.get_timeout(), Some(600_000));
    assert_eq!(
        job.advance_time(600_000),
        "commit, log error no ite, log cycle"
    );
    job.restart_machine();
    assert!(job.run_effects().contains("log error no ite"));
    job.add_items("a");
    assert!(job.end_run("a", Success).contains("log cleared no ite"));
    job.advance_time(600_000);
    assert_eq!(job.ledger.hooks.len(), 2);
    assert_eq!(job.send_update(JobUpdate::Pause), "log cleared no ite");
}

#[test]
fn max_idle_does_not_grow_when_the_clock_is_set_back() {
    let mut job = Fixture::new(MAX_IDLE);
    job.now.wall -= Duration::from_hours(48);
    job.run_effects();
    assert_eq!(job.get_timeout(), Some(600_000));
}

#[test]
fn once_judges_max_idle_after_its_cycle() {
    let mut job = Fixture::new(Policy {
        is_once: true,
        ..MAX_IDLE
    });
    job.now.wall += Duration::from_hours(1);
    assert!(
        job.send_wake(false)
            .starts_with("scan, cancel-scan, shutdown, commit")
    );
    assert_eq!(
        (job.get_status().errors_total, job.ledger.hooks.len()),
        (1, 1)
    );
}

#[test]
fn an_absent_mount_is_one_error_per_cycle_and_no_busy_loop() {
    let mut job = Fixture::new(DIRECTORY);
    job.failing_effects = vec!["check"];
    job.send_event(JobEvent::StorageChecked(Err(create_failure("check"))));
    job.source.rescan_at = Some(job.now.boot);
    job.send_source_status();
    assert_eq!(
        job.send_event(JobEvent::StoreChanged {
            may_block: false,
            needs_recovery: true
        }),
        ""
    );
    job.scan_report.error = Some((
        crate::job::admission::JobErrorKind::Storage,
        create_failure("check"),
    ));
    assert_eq!(job.send_wake(false), "check, scan, cycle, respond");
    assert_eq!(job.get_status().errors_total, 2);
}

#[test]
fn a_job_that_waits_for_a_thread_does_not_miss_its_time() {
    for (is_paused, expected) in [(false, 1), (true, 0)] {
        let mut job = create_cron_fixture(TICKS, "false");
        if is_paused {
            job.send_update(JobUpdate::Pause);
        }
        for minutes in [5, 2] {
            job.now.boot = job.now.boot + Duration::from_mins(minutes);
            job.now.wall += Duration::from_mins(minutes);
            job.machine.reserve_due_time(job.now);
        }
        job.send_update(JobUpdate::Resume);
        assert_eq!(job.scan_requests.len(), expected);
    }
}

#[test]
fn a_cycle_ends_between_scans_that_outlast_the_interval() {
    let mut job = Fixture::new(POLICY);
    job.slow_effects = vec!["scan"];
    job.send_wake(false);
    job.advance_time(2 * HOUR);
    assert_eq!(job.release_effects(), "cycle, scan, respond, cycle");
}
