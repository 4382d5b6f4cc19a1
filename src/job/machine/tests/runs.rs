//! Starts, outcomes and batches.

use super::fixture::{Fixture, POLICY, START_TIME, create_failure};
use crate::executor::ExecutorEvent;
use crate::job::policy::Policy;
use crate::job::protocol::{Effect, JobEvent, StopMode};
use crate::model::Outcome::{Crashed, Deferred, Failure, Interrupted, Rejected, Success, Timeout};
use crate::model::{CacheEpoch, HookKind, ItemState, JobUpdate, ProcessIdentity, RunHandle, RunId};
use crate::source::Delivery;
use crate::store::Preparation;
use std::time::Duration;

const PROCESS: ProcessIdentity = ProcessIdentity {
    pid: 1,
    boot: 2,
    alive_at: 3,
};

#[test]
fn each_step_follows_the_commit_of_the_one_before() {
    let mut job = Fixture::new(POLICY);
    assert_eq!(
        job.add_items("a b"),
        "count, load after 0, prepare a, commit, submit a"
    );
    assert_eq!(
        job.end_run("a", Success),
        "prepare b, commit, submit b, finalize a, forget, log a done"
    );
    // The end of `a` waits for the next commit, but not for long.
    assert!(matches!(
        job.get_stored_state("a"),
        ItemState::Succeeded {
            unsynced: Some(CacheEpoch(7)),
            ..
        }
    ));
    assert_eq!(job.get_timeout(), Some(50));
    assert_eq!(job.advance_time(49), "");
    assert_eq!(job.advance_time(1), "commit");
    assert_eq!(
        job.end_run("b", Success),
        "commit, finalize b, commit, forget, log b done, log cycle"
    );
    assert_eq!(job.get_stored_item("b").counters.attempt_count, 1);
}

#[test]
fn the_retry_delay_doubles_until_the_attempts_are_used() {
    let mut job = Fixture::new(Policy {
        has_failure_hook: true,
        ..POLICY
    });
    job.add_items("a");
    for (outcome, delay) in [(Failure, 10_000), (Timeout, 20_000)] {
        assert_eq!(
            job.end_run("a", outcome),
            "commit, finalize a, log a retrying, forget, log cycle"
        );
        assert_eq!(job.get_timeout(), Some(delay));
        assert_eq!(
            job.advance_time(delay as u64),
            "prepare a, commit, submit a"
        );
        assert_eq!(job.get_stored_item("a").attempts_started_at, START_TIME);
    }
    assert_eq!(
        job.end_run("a", Failure),
        "commit, finalize a, commit, forget, log a failed, log cycle"
    );
    let [hook] = &job.ledger.hooks[..] else {
        panic!("{:?}", job.ledger.hooks)
    };
    assert_eq!(
        (hook.kind, hook.error.as_deref()),
        (HookKind::Failure, Some("exit: secret"))
    );
    assert_eq!(hook.item.as_ref().unwrap().attempt, 3);
    assert_eq!(job.get_status().failures_total, 3);
}

#[test]
fn a_deferral_is_free_and_never_a_busy_loop() {
    let mut job = Fixture::new(Policy {
        retry_delay: Duration::ZERO,
        max_attempts: 1,
        ..POLICY
    });
    job.add_items("a");
    for delay in [100, 200, 400] {
        job.end_run("a", Deferred);
        assert_eq!(job.get_timeout(), Some(delay));
        job.advance_time(delay as u64);
    }
    assert_eq!(job.get_status().failures_total, 0);
}

#[test]
fn retry_ends_a_delay() {
    let mut job = Fixture::new(POLICY);
    job.add_items("a");
    job.end_run("a", Failure);
    let update = JobUpdate::Retry(vec![job.get_seq("a")]);
    assert_eq!(
        job.send_update(update),
        "count, prepare a, commit, submit a"
    );
}

#[test]
fn a_stored_delay_does_not_grow_when_the_clock_is_set_back() {
    let mut job = Fixture::new(POLICY);
    job.add_items("a");
    job.end_run("a", Failure);
    job.now.wall -= Duration::from_hours(48);
    for expected in [10_000, 6000] {
        job.restart_machine();
        job.run_effects();
        assert_eq!(job.get_timeout(), Some(expected));
        job.advance_time(4000);
    }
}

#[test]
fn a_failed_batch_is_bisected_and_keeps_its_slot_until_it_is_reset() {
    let mut job = Fixture::new(Policy {
        batch_size: 4,
        ..POLICY
    });
    job.add_items("1 2 3 4 5");
    job.slow_effects = vec!["finalize"];
    assert_eq!(
        job.end_run("1", Rejected),
        "commit, finalize 1 2 3 4, log batch of 4, forget"
    );
    assert_eq!(job.release_effects(), "prepare 1 2, commit, submit 1 2");
    assert!(job.end_run("1", Success).starts_with("prepare 3 4,"));
    assert!(job.end_run("3", Failure).contains("prepare 3,"));
    assert_eq!(job.get_status().failures_total, 0);
}

#[test]
fn a_deferred_or_interrupted_batch_stays_whole() {
    let mut job = Fixture::new(Policy {
        batch_size: 3,
        ..POLICY
    });
    job.add_items("1 2 3");
    assert_eq!(
        job.end_run("1", Interrupted),
        "commit, finalize 1 2 3, prepare 1 2 3, commit, submit 1 2 3, forget"
    );
    job.end_run("1", Deferred);
    assert!(job.advance_time(10_000).starts_with("prepare 1 2 3,"));
    job.restart_machine();
    job.run_effects();
    assert!(job.end_run("1", Crashed).contains("prepare 1,"));
}

#[test]
fn a_crash_keeps_the_attempts_used_and_isolates_an_item_that_repeats_it() {
    let mut job = Fixture::new(Policy {
        parallel: 2,
        retry_delay: Duration::ZERO,
        ..POLICY
    });
    job.add_items("a");
    job.end_run("a", Failure);
    job.restart_machine();
    assert_eq!(job.run_effects(), "reattach a, scan, cycle");
    job.end_run("a", Crashed);
    assert_eq!(job.get_stored_item("a").counters.attempt_count, 1);
    job.add_items("b");
    job.restart_machine();
    job.run_effects();
    assert!(!job.end_run("a", Crashed).contains("prepare"));
    assert!(
        job.end_run("b", Crashed)
            .contains("prepare a, commit, submit a")
    );
    assert!(!job.runs.contains_key("b"));
    job.restart_machine();
    job.run_effects();
    job.end_run("a", Crashed);
    let item = job.get_stored_item("a");
    assert_eq!(item.state, ItemState::Failed);
    assert_eq!(
        item.reason.as_ref().unwrap().summary,
        "the poller died while it ran (3 time(s))"
    );
}

#[test]
fn an_item_that_only_crashes_counts_as_one_failure() {
    let mut job = Fixture::new(POLICY);
    job.add_items("a");
    for _ in 0..3 {
        job.restart_machine();
        job.run_effects();
        job.end_run("a", Crashed);
    }
    assert_eq!(job.get_status().failures_total, 1);
    assert_eq!(job.get_status().durations.counts.iter().sum::<u64>(), 0);
}

#[test]
fn a_death_during_a_stop_is_no_crash() {
    let mut job = Fixture::new(POLICY);
    job.add_items("a");
    assert_eq!(
        job.send_event(JobEvent::Stop(StopMode::Graceful)),
        "cancel-scan, shutdown, commit"
    );
    job.restart_machine();
    job.run_effects();
    assert!(!job.end_run("a", Crashed).contains("requeued"));
    assert_eq!(job.get_stored_item("a").counters.crash_count, 0);
}

#[test]
fn a_forced_stop_cancels_runs_once_and_costs_nothing() {
    let mut job = Fixture::new(POLICY);
    job.add_items("a b");
    job.send_event(JobEvent::Stop(StopMode::Graceful));
    assert_eq!(
        job.send_event(JobEvent::Stop(StopMode::Forced)),
        "cancel-runs"
    );
    assert_eq!(job.send_event(JobEvent::Stop(StopMode::Forced)), "");
    assert!(!job.machine.is_finished() && job.machine.has_own_runs());
    assert_eq!(
        job.end_run("a", Interrupted),
        "commit, finalize a, log a requeued, forget, log cycle"
    );
    assert!(job.machine.is_finished() && !job.machine.has_own_runs());
    assert!(job.get_status().last_cycle.unwrap().interrupted);
}

#[test]
fn a_run_that_is_prepared_during_a_pause_does_not_start() {
    let mut job = Fixture::new(POLICY);
    job.slow_effects = vec!["prepare"];
    job.add_items("a");
    assert_eq!(job.get_counts(), [1, 0, 0, 0]);
    job.send_update(JobUpdate::Pause);
    assert!(job.machine.has_active_items());
    assert_eq!(
        job.release_effects(),
        "commit, commit, finalize a, forget, cycle"
    );
    assert_eq!(
        job.send_update(JobUpdate::Resume),
        "prepare a, commit, submit a"
    );
}

#[test]
fn executor_events_are_committed_at_once() {
    let mut job = Fixture::new(POLICY);
    job.add_items("a");
    let run = job.runs["a"];
    let handle = RunHandle::Local(PROCESS);
    job.machine.handle_event(
        JobEvent::Executor(
            ExecutorEvent::Submitted {
                run,
                handle: handle.clone(),
            },
            CacheEpoch(0),
        ),
        job.now,
    );
    assert!(!job.machine.can_yield());
    assert_eq!(job.advance_time(5), "commit");
    assert!(job.machine.can_yield());
    job.send_executor_event(ExecutorEvent::Dequeued { run });
    assert_eq!(job.ledger.runs[&run].handle, Some(handle));
    assert_eq!(job.ledger.runs[&run].started_at, job.now.wall);
    assert_eq!(
        job.send_executor_event(ExecutorEvent::WorkersChanged(vec![PROCESS])),
        "commit"
    );
    assert_eq!(job.ledger.job_record.workers, [PROCESS]);
    let reason = create_failure("queued");
    job.send_executor_event(ExecutorEvent::Progress {
        run,
        reason: reason.clone(),
    });
    job.advance_time(50);
    assert_eq!(job.get_stored_item("a").reason, Some(reason));
}

#[test]
fn an_executor_error_blocks_starts_until_it_is_cleared() {
    let mut job = Fixture::new(POLICY);
    job.send_executor_event(ExecutorEvent::Error(Some(create_failure("down"))));
    assert!(!job.add_items("a").contains("prepare"));
    assert_eq!(
        job.send_executor_event(ExecutorEvent::Error(None)),
        "prepare a, commit, submit a, log cleared down"
    );
}

#[test]
fn starts_are_committed_in_groups() {
    let mut job = Fixture::new(Policy {
        parallel: 20,
        ..POLICY
    });
    let names: Vec<_> = (1..=21).map(|number| number.to_string()).collect();
    let effects = job.add_items(&names.join(" "));
    assert!(
        effects.contains("prepare 16, commit, submit 1,") && effects.contains("prepare 20, commit")
    );
    assert_eq!(job.get_counts(), [1, 20, 0, 0]);
}

#[test]
fn the_rate_limit_spaces_starts_within_one_cycle() {
    let min_start_interval = Some(Duration::from_millis(200));
    let mut job = Fixture::new(Policy {
        parallel: 2,
        min_start_interval,
        ..POLICY
    });
    assert!(
        job.add_items("a b")
            .ends_with("prepare a, commit, submit a")
    );
    assert!(!job.end_run("a", Success).contains("cycle"));
    assert_eq!(job.get_timeout(), Some(200));
    assert_eq!(job.advance_time(200), "prepare b, commit, submit b");
    assert!(job.end_run("b", Success).ends_with("log cycle"));
    assert_eq!(job.get_timeout(), Some(3_599_800));
}

#[test]
fn a_failed_launch_is_the_error_of_the_job() {
    let mut job = Fixture::new(POLICY);
    job.failing_effects = vec!["submit"];
    assert!(
        job.add_items("a")
            .ends_with("submit a, commit, finalize a, log error submit, forget, log cycle")
    );
    assert_eq!(
        (job.get_timeout(), job.get_counts()),
        (Some(2000), [1, 0, 0, 0])
    );
    job.failing_effects.clear();
    assert_eq!(
        job.advance_time(2000),
        "prepare a with check, commit, submit a, log cleared submit"
    );
}

#[test]
fn nothing_starts_or_is_finalized_while_commits_fail() {
    let mut job = Fixture::new(POLICY);
    job.add_items("a b");
    job.failing_effects = vec!["commit"];
    assert_eq!(
        job.end_run("a", Success),
        "prepare b, commit, log error commit, log cycle"
    );
    assert_eq!(job.get_timeout(), Some(2000));
    assert_eq!(job.send_wake(false), "commit, cycle, respond");
    job.failing_effects.clear();
    assert!(
        job.advance_time(2000)
            .starts_with("commit, finalize b, prepare b, commit, submit b, finalize a")
    );
    assert_eq!(job.get_stored_item("b").counters.attempt_count, 0);
}

#[test]
fn a_backlog_of_hooks_holds_up_starts_without_ending_the_cycle() {
    let mut job = Fixture::new(POLICY);
    job.add_items("a b");
    job.send_event(JobEvent::HooksPending(1000));
    assert_eq!(
        job.end_run("a", Success),
        "commit, finalize a, commit, forget, log a done"
    );
    assert_eq!(
        job.send_event(JobEvent::HooksPending(999)),
        "prepare b, commit, submit b"
    );
}

#[test]
fn the_rate_limit_outlasts_a_restart_and_a_clock_that_is_set_back() {
    let min_start_interval = Some(Duration::from_secs(100));
    let mut job = Fixture::new(Policy {
        min_start_interval,
        delivery: Delivery::Candidates,
        ..POLICY
    });
    job.add_items("a b");
    job.end_run("a", Success);
    job.advance_time(30_000);
    for expected in [70_000, 100_000] {
        job.restart_machine();
        job.run_effects();
        assert_eq!(job.get_timeout(), Some(expected));
        job.now.wall -= Duration::from_hours(1);
    }
}

#[test]
fn the_driver_cannot_yield_between_the_commit_of_a_start_and_its_submission() {
    let mut job = Fixture::new(POLICY);
    job.slow_effects = vec!["prepare"];
    job.add_items("a");
    let Some(Effect::Prepare { items, .. }) = job.held_effects.pop() else {
        panic!("no preparation")
    };
    let (state, result) = (Default::default(), Ok(vec![Preparation::Ready]));
    job.machine.handle_event(
        JobEvent::Prepared {
            run: RunId(9),
            items,
            state,
            result,
        },
        job.now,
    );
    assert!(job.machine.flush_changes().is_some());
    job.machine.handle_event(JobEvent::Committed, job.now);
    assert!(!job.machine.can_yield());
}
