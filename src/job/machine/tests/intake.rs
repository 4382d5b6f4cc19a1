//! Pages, claims, ordering, and what is put back.

use super::fixture::{Fixture, POLICY};
use crate::executor::ExecutorEvent;
use crate::job::policy::Policy;
use crate::job::protocol::{JobEvent, StopMode};
use crate::model::Outcome::{Crashed, Deferred, Failure, Rejected, Success};
use crate::model::{ItemState, JobUpdate, RunId, StateChanges};
use crate::source::Delivery;
use std::time::Duration;

const DIRECTORY: Policy = Policy {
    delivery: Delivery::Candidates,
    ..POLICY
};
const NEEDS_RECOVERY: JobEvent = JobEvent::StoreChanged {
    may_block: false,
    needs_recovery: true,
};

/// `b` runs, and `c` is claimed ahead.
fn claim_ahead(policy: Policy) -> Fixture {
    let mut job = Fixture::new(policy);
    job.run_duration = Duration::from_millis(99);
    assert_eq!(
        job.add_items("a b c d"),
        "take 1 Oldest, prepare a, commit, submit a"
    );
    assert!(
        job.end_run("a", Success)
            .contains("submit b, finalize a, ahead 1 x 1")
    );
    job
}

#[test]
fn a_backlog_is_read_a_page_at_a_time() {
    let mut job = Fixture::new(Policy {
        batch_size: 200,
        ..POLICY
    });
    let names: Vec<_> = (1..=600).map(|number| number.to_string()).collect();
    let effects = job.add_items(&names.join(" "));
    assert!(effects.starts_with("count, load after 0, prepare 1 2"));
    assert!(effects.ends_with("199 200, load after 256"));
    assert_eq!(job.get_counts(), [400, 200, 0, 0]);
    job.send_update(JobUpdate::Rerun(Vec::new()));
    assert_eq!(job.get_counts(), [400, 200, 0, 0]);
    job.end_run("1", Success);
    assert!(!job.end_run("201", Success).contains("load"));
    assert_eq!(job.get_counts(), [0, 200, 0, 0]);
}

#[test]
fn an_ordered_job_reads_no_page_beyond_a_failed_item() {
    let mut job = Fixture::new(Policy {
        is_ordered: true,
        batch_size: 300,
        ..POLICY
    });
    let names: Vec<_> = (1..=600).map(|number| number.to_string()).collect();
    let mut failed = job.create_item("failed");
    failed.state = ItemState::Failed;
    job.ledger.items.insert(failed.seq, failed);
    assert_eq!(job.add_items(&names.join(" ")), "count, load after 0");
    assert_eq!(job.get_counts(), [600, 0, 0, 1]);
}

#[test]
fn a_failed_query_is_repeated_after_a_backoff() {
    let mut job = Fixture::new(POLICY);
    job.failing_effects = vec!["load"];
    assert_eq!(
        job.add_items("a"),
        "count, load after 0, log error load, log cycle"
    );
    assert_eq!(job.send_wake(false), "load after 0, cycle, respond");
    job.failing_effects.clear();
    assert!(
        job.advance_time(2000)
            .starts_with("load after 0, prepare a")
    );
}

#[test]
fn short_runs_claim_one_run_ahead_and_long_ones_do_not() {
    let mut job = claim_ahead(DIRECTORY);
    job.run_duration = Duration::from_millis(100);
    assert!(!job.end_run("b", Success).contains("ahead"));
}

#[test]
fn an_unstarted_claim_goes_back_at_a_pause_after_its_row_is_deleted() {
    let mut job = claim_ahead(DIRECTORY);
    job.slow_effects = vec!["release"];
    assert_eq!(job.send_update(JobUpdate::Pause), "commit, release c");
    assert!(job.ledger.items.values().all(|item| item.name != "c"));
    job.end_run("b", Success);
    assert!(job.machine.has_active_items());
    assert_eq!(job.send_update(JobUpdate::Resume), "");
    assert!(job.release_effects().contains("prepare d"));
}

#[test]
fn a_claim_that_cannot_go_back_stays_an_item() {
    let mut job = claim_ahead(DIRECTORY);
    job.failing_effects = vec!["release"];
    assert!(!job.machine.has_committed_claims());
    assert!(
        job.send_event(JobEvent::Stop(StopMode::Graceful))
            .ends_with("release c, commit, log c stays")
    );
    assert_eq!(job.get_stored_state("c"), &ItemState::Waiting);
    assert!(job.machine.has_committed_claims());
}

#[test]
fn a_stop_waits_for_a_claim_in_progress_and_puts_back_the_newest_first() {
    let mut job = Fixture::new(Policy {
        batch_size: 2,
        ..DIRECTORY
    });
    job.slow_effects = vec!["take"];
    job.add_items("a b");
    job.send_event(JobEvent::Stop(StopMode::Graceful));
    assert!(!job.machine.is_finished() && !job.machine.has_committed_claims());
    assert_eq!(job.release_effects(), "commit, release b a");
    assert!(job.machine.is_finished());
}

#[test]
fn a_removed_job_puts_back_every_claim_once_its_runs_have_ended() {
    let mut job = Fixture::new(DIRECTORY);
    job.add_items("a b");
    job.end_run("a", Failure);
    job.restart_machine();
    assert!(
        job.send_event(JobEvent::Stop(StopMode::Drain))
            .starts_with("reattach b, cancel-scan, commit, release a")
    );
    assert!(job.end_run("b", Crashed).contains("release b"));
    assert_eq!(
        ["a", "b"].map(|name| job.get_stored_state(name)),
        [&ItemState::Skipped; 2]
    );
    assert!(job.machine.is_finished());
}

#[test]
fn a_removed_job_reads_all_of_its_waiting_claims() {
    let mut job = Fixture::new(DIRECTORY);
    for number in 0..300 {
        let item = job.create_item(&number.to_string());
        job.ledger.items.insert(item.seq, item);
    }
    job.restart_machine();
    job.send_event(JobEvent::Stop(StopMode::Drain));
    assert!(job.machine.is_finished() && job.ledger.items.is_empty());
}

#[test]
fn a_removed_job_without_claims_keeps_its_items() {
    let mut job = Fixture::new(POLICY);
    job.add_items("a b");
    job.send_event(JobEvent::Stop(StopMode::Drain));
    assert!(!job.end_run("a", Failure).contains("release"));
}

/// `old` may be running, and `follower` may be in its batch.
fn recover_unrecorded_claims() -> Fixture {
    let mut job = Fixture::new(Policy {
        parallel: 2,
        ..DIRECTORY
    });
    let (mut leader, follower) = (job.create_item("old"), job.create_item("follower"));
    leader.output_directory = Some("out".into());
    job.recovered_claims.unrecorded = vec![(RunId(99), leader), (RunId(100), follower)];
    assert_eq!(
        job.send_event(NEEDS_RECOVERY),
        "recover, reattach old, commit"
    );
    job
}

#[test]
fn an_unrecorded_claim_waits_until_no_batch_can_have_it_and_costs_no_crash() {
    let mut job = recover_unrecorded_claims();
    assert_eq!(
        job.get_stored_state("old"),
        &ItemState::Running { run: RunId(99) }
    );
    assert!(job.add_items("new").ends_with("submit new"));
    assert_eq!(job.get_counts(), [1, 2, 0, 0]);
    assert!(!job.end_run("new", Success).contains("prepare"));
    job.slow_effects = vec!["prepare"];
    assert!(job.end_run("old", Crashed).contains("prepare follower"));
    assert_eq!(job.get_stored_item("old").counters, Default::default());
}

#[test]
fn nothing_passes_an_unrecorded_claim_in_an_ordered_job() {
    let mut job = Fixture::new(Policy {
        is_ordered: true,
        parallel: 2,
        ..DIRECTORY
    });
    let (older, follower, mut leader) = (
        job.create_item("older"),
        job.create_item("follower"),
        job.create_item("old"),
    );
    leader.output_directory = Some("out".into());
    job.recovered_claims.items = vec![older];
    job.recovered_claims.unrecorded = vec![(RunId(99), follower), (RunId(100), leader)];
    assert!(!job.send_event(NEEDS_RECOVERY).contains("prepare"));
}

#[test]
fn nothing_starts_until_claims_are_recovered() {
    let mut job = Fixture::new(DIRECTORY);
    job.failing_effects = vec!["recover"];
    job.send_event(NEEDS_RECOVERY);
    assert_eq!(job.add_items("a"), "");
    job.slow_effects = vec!["recover"];
    assert_eq!(job.advance_time(2000), "recover");
    assert_eq!(job.send_event(NEEDS_RECOVERY), "");
    let item = job.create_item("adopted");
    job.recovered_claims.items.push(item);
    assert!(job.release_effects().starts_with("count, prepare adopted"));
}

#[test]
fn a_detached_run_stays_in_the_ledger() {
    let mut job = Fixture::new(POLICY);
    job.add_items("a");
    job.send_event(JobEvent::Stop(StopMode::Graceful));
    job.send_executor_event(ExecutorEvent::Detached { run: job.runs["a"] });
    assert!(job.machine.is_finished());
    assert!(matches!(
        job.get_stored_state("a"),
        ItemState::Running { .. }
    ));
}

#[test]
fn the_state_of_a_source_is_committed_even_without_items() {
    let mut job = Fixture::new(DIRECTORY);
    let state = StateChanges::from([(b"key".to_vec(), Some("value".into()))]);
    assert_eq!(
        job.send_event(JobEvent::Taken(Vec::new(), state.clone())),
        "commit"
    );
    assert_eq!(job.ledger.state, state);
}

#[test]
fn a_new_version_ends_the_delay_of_the_one_before_it() {
    let mut job = Fixture::new(DIRECTORY);
    job.add_items("file@1");
    job.end_run("file@1", Failure);
    assert_eq!(
        job.add_items("file@2"),
        "take 1 Oldest, prepare file@1, commit, submit file@1"
    );
}

#[test]
fn items_of_one_key_run_in_order_and_one_at_a_time() {
    let mut job = Fixture::new(Policy {
        parallel: 3,
        ..POLICY
    });
    assert!(
        job.add_items("k@1 k@2 k@3 other")
            .ends_with("submit k@1, submit other")
    );
    assert!(!job.end_run("k@1", Deferred).contains("prepare"));
    job.advance_time(10_000);
    assert!(job.end_run("k@1", Rejected).contains("prepare k@2"));
    assert!(
        !job.send_update(JobUpdate::Retry(vec![job.get_seq("k@1")]))
            .contains("prepare")
    );
    assert!(job.end_run("k@2", Success).contains("prepare k@1"));
}

#[test]
fn an_ordered_job_waits_behind_a_delayed_or_failed_item() {
    let mut job = Fixture::new(Policy {
        is_ordered: true,
        ..DIRECTORY
    });
    job.add_items("a b");
    assert!(job.end_run("a", Failure).ends_with("log cycle"));
    job.advance_time(10_000);
    assert!(!job.end_run("a", Rejected).contains("take"));
    assert!(
        job.send_update(JobUpdate::Dismiss(vec![job.get_seq("a")]))
            .ends_with("submit b")
    );
}

#[test]
fn files_with_equal_stems_never_share_a_batch() {
    for (is_ordered, expected) in [(false, "submit x/a.txt b.txt"), (true, "submit x/a.txt")] {
        let mut job = Fixture::new(Policy {
            batch_size: 3,
            is_ordered,
            ..DIRECTORY
        });
        assert!(job.add_items("x/a.txt y/A.pdf b.txt").ends_with(expected));
    }
    let mut job = Fixture::new(Policy {
        batch_size: 3,
        ..POLICY
    });
    assert!(
        job.add_items("x/1.1 y/1.1 1.2")
            .ends_with("submit x/1.1 1.2")
    );
}

#[test]
fn an_item_that_has_failed_alone_joins_no_batch_after_a_restart() {
    for (outcome, expected) in [(Failure, "submit a"), (Deferred, "submit a b")] {
        let mut job = Fixture::new(Policy {
            batch_size: 2,
            ..POLICY
        });
        job.add_items("a");
        job.end_run("a", outcome);
        job.send_update(JobUpdate::Pause);
        job.restart_machine();
        job.add_items("b");
        job.advance_time(10_000);
        assert_eq!(job.get_status().deferred.unwrap().message, "a");
        assert!(job.send_update(JobUpdate::Resume).ends_with(expected));
    }
}

/// Item 1 runs, in a stream of very short runs.
fn start_stream(policy: Policy) -> (Fixture, String) {
    let mut job = Fixture::new(policy);
    job.run_duration = Duration::from_millis(9);
    let names: Vec<_> = (0..400).map(|number| number.to_string()).collect();
    job.add_items(&names.join(" "));
    let effects = job.end_run("0", Success);
    (job, effects)
}

#[test]
fn a_stream_is_claimed_in_groups_beside_its_runs() {
    let (mut job, effects) = start_stream(DIRECTORY);
    assert_eq!(
        effects,
        "take 1 Oldest, prepare 1, commit, submit 1, ahead 32 x 1, forget"
    );
    job.slow_effects = vec!["ahead"];
    for number in 1..=32 {
        let effects = job.end_run(&number.to_string(), Success);
        assert_eq!(effects.contains("ahead"), number == 17, "{effects}");
        assert!(effects.contains("submit"));
    }
    assert!(!job.end_run("33", Success).contains("prepare"));
    assert!(job.release_effects().starts_with("prepare 34"));
}

#[test]
fn a_stream_is_finalized_in_groups_that_wait_for_a_time_or_a_size() {
    let (mut job, _) = start_stream(DIRECTORY);
    job.advance_time(5);
    job.end_run("1", Success);
    assert_eq!(job.get_timeout(), Some(20));
    assert!(job.advance_time(20).starts_with("finalize 0 + 1,"));
    job.end_run("2", Success);
    assert!(
        job.send_event(JobEvent::Stop(StopMode::Graceful))
            .contains("finalize 2")
    );
    for (batch_size, is_finalized) in [(127, false), (128, true)] {
        let (_, effects) = start_stream(Policy {
            batch_size,
            ..DIRECTORY
        });
        assert_eq!(effects.contains("finalize"), is_finalized);
        assert!(effects.contains(&format!("ahead 1 x {batch_size}")));
    }
}

#[test]
fn nothing_is_claimed_ahead_of_a_paused_job_or_of_the_ledger() {
    let (mut job, _) = start_stream(DIRECTORY);
    assert!(!job.send_update(JobUpdate::Pause).contains("ahead"));
    job.failing_effects = vec!["count"];
    job.send_update(JobUpdate::Rerun(Vec::new()));
    assert!(!job.send_update(JobUpdate::Resume).contains("ahead"));
}
