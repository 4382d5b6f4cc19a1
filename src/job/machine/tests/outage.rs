//! The circuit breaker.

use super::fixture::{Fixture, POLICY};
use crate::job::policy::Policy;
use crate::model::Outcome::{Deferred, Failure, Rejected, Success};
use crate::model::{ItemState, JobUpdate};
use crate::source::Delivery;

const BREAKER: Policy = Policy {
    failure_threshold: 2,
    has_failure_hook: true,
    delivery: Delivery::Candidates,
    ..POLICY
};

/// `a` and `b` have failed, and `e` is being probed.
fn start_outage() -> Fixture {
    let mut job = Fixture::new(BREAKER);
    job.add_items("a b c d e");
    job.end_run("a", Failure);
    assert!(
        job.end_run("b", Deferred)
            .contains("take 1 Newest, prepare e")
    );
    job
}

fn get_running_item(job: &Fixture) -> String {
    Vec::from_iter(job.runs.keys().cloned()).join(" ")
}

#[test]
fn probes_rotate_at_a_doubling_delay_and_cost_nothing() {
    let mut job = start_outage();
    assert_eq!(job.get_status().error, None);
    let delays = [10, 20, 40, 80, 160, 300, 300];
    for (seconds, expected) in delays.into_iter().zip(["c", "d", "a", "b", "e", "c", "d"]) {
        job.end_run(&get_running_item(&job), Failure);
        assert_eq!(
            job.advance_time(seconds * 1000 - 1)
                .matches("prepare")
                .count(),
            0
        );
        assert_eq!(job.get_timeout(), Some(1));
        job.advance_time(1);
        assert_eq!(get_running_item(&job), expected);
    }
    let attempt_counts =
        ["a", "c", "e"].map(|name| job.get_stored_item(name).counters.attempt_count);
    assert_eq!(attempt_counts, [1, 0, 0]);
    assert!(
        job.get_status()
            .error
            .unwrap()
            .ends_with("last probe: exit: secret")
    );
    assert_eq!(job.ledger.hooks.len(), 1);
}

#[test]
fn one_success_releases_every_item_and_their_failures_open_no_second_outage() {
    let mut job = start_outage();
    job.end_run("e", Failure);
    job.send_wake(false);
    assert!(job.end_run("c", Success).contains("log cleared outage"));
    assert!(!job.ledger.job_record.has_outage_alert);
    for name in ["a", "b", "e"] {
        job.end_run(name, Failure);
    }
    assert_eq!(get_running_item(&job), "d");
    assert_eq!(job.get_stored_item("e").counters.attempt_count, 1);
}

#[test]
fn a_success_outside_an_outage_leaves_delays_alone() {
    let mut job = Fixture::new(BREAKER);
    job.add_items("a b c");
    job.end_run("a", Failure);
    job.end_run("b", Success);
    assert!(!job.end_run("c", Failure).contains("prepare"));
    assert_eq!(job.get_counts(), [0, 0, 2, 0]);
}

#[test]
fn an_item_that_is_retried_by_hand_counts_again() {
    for fails_before_success in [true, false] {
        let mut job = Fixture::new(BREAKER);
        job.add_items("a b");
        if fails_before_success {
            job.policy.max_attempts = 1;
            job.restart_machine();
            job.run_effects();
        }
        job.end_run("a", Failure);
        job.end_run("b", Success);
        if !fails_before_success {
            job.advance_time(10_000);
            job.end_run("a", Rejected);
        }
        job.send_update(JobUpdate::Retry(vec![job.get_seq("a")]));
        job.end_run("a", Failure);
        job.add_items("c d e");
        assert!(job.end_run("c", Failure).contains("prepare e"));
    }
}

#[test]
fn an_arrival_is_probed_within_a_second() {
    let mut job = start_outage();
    job.end_run("e", Failure);
    job.advance_time(400);
    job.add_items("f");
    assert_eq!(job.get_timeout(), Some(600));
    job.advance_time(600);
    job.add_items("g");
    job.end_run("f", Failure);
    job.advance_time(1000);
    assert_eq!(get_running_item(&job), "g");
}

#[test]
fn rejections_and_failed_batches_do_not_count() {
    let mut job = Fixture::new(Policy {
        batch_size: 2,
        ..BREAKER
    });
    job.add_items("a b c d e");
    job.end_run("a", Failure);
    job.end_run("a", Rejected);
    job.end_run("b", Rejected);
    assert!(
        job.end_run("c", Deferred)
            .contains("take 1 Newest, prepare e,")
    );
}

#[test]
fn only_one_probe_runs_and_runs_that_fail_beside_it_are_free() {
    let mut job = Fixture::new(Policy {
        parallel: 4,
        ..BREAKER
    });
    job.add_items("a b c d e f g h");
    job.end_run("a", Failure);
    job.end_run("b", Failure);
    assert!(!job.end_run("c", Failure).contains("prepare"));
    assert_eq!(
        (get_running_item(&job), job.get_status().error),
        ("d e h".into(), None)
    );
    job.end_run("d", Success);
    job.end_run("h", Failure);
    assert_eq!(
        ["c", "h"].map(|name| job.get_stored_item(name).counters.attempt_count),
        [0, 0]
    );
    assert_eq!(job.get_status().error, None);
}

#[test]
fn an_outage_continues_after_a_restart_without_a_second_alert() {
    let mut job = start_outage();
    job.end_run("e", Failure);
    job.restart_machine();
    assert!(job.get_status().error.unwrap().starts_with("outage"));
    job.slow_effects = vec!["scan"];
    assert_eq!(job.run_effects(), "load after 0, scan");
    assert!(job.release_effects().contains("take 1 Newest, prepare d"));
    assert!(job.end_run("d", Failure).contains("log error outage"));
    assert_eq!(job.ledger.hooks.len(), 1);
    job.policy.failure_threshold = 0;
    job.restart_machine();
    assert!(job.run_effects().contains("prepare e"));
}

#[test]
fn an_outage_that_holds_up_nothing_is_no_error() {
    let mut job = Fixture::new(Policy {
        max_attempts: 1,
        ..BREAKER
    });
    job.add_items("a b c");
    for name in ["a", "b", "c"] {
        job.end_run(name, Failure);
    }
    assert!(job.get_status().error.is_some());
    job.advance_time(10_000);
    assert!(job.end_run("c", Rejected).contains("log cleared outage"));
    job.add_items("d");
    job.end_run("d", Failure);
    assert_eq!(job.get_stored_state("d"), &ItemState::Waiting);
}

#[test]
fn the_newest_line_is_probed_from_the_ledger_unless_it_has_an_ordering_key() {
    for (last, expected) in [("last", "last"), ("key@last", "255")] {
        let mut job = Fixture::new(Policy {
            delivery: Delivery::Ledger,
            ..BREAKER
        });
        let names: Vec<_> = (0..300).map(|number| number.to_string()).collect();
        job.add_items(&format!("{} {last}", names.join(" ")));
        job.end_run("0", Failure);
        assert!(
            job.end_run("1", Failure)
                .contains(&format!("load newest, prepare {expected},"))
        );
        assert_eq!(job.get_counts(), [298, 1, 2, 0]);
    }
}

#[test]
fn the_rotation_reaches_items_that_are_only_in_the_ledger() {
    let mut job = Fixture::new(Policy {
        delivery: Delivery::Ledger,
        failure_threshold: 1,
        ..BREAKER
    });
    let names: Vec<_> = (0..255).map(|number| format!("key@{number}")).collect();
    job.add_items(&format!("first {} x y", names.join(" ")));
    for name in ["first", "y", "key@0"] {
        job.end_run(name, Failure);
        job.send_wake(false);
    }
    assert_eq!(get_running_item(&job), "x");
}

#[test]
fn a_scan_that_adds_items_brings_the_probe_forward() {
    let mut job = Fixture::new(Policy {
        delivery: Delivery::Ledger,
        failure_threshold: 1,
        ..BREAKER
    });
    job.add_items("a");
    job.end_run("a", Failure);
    job.slow_effects = vec!["scan"];
    job.send_wake(false);
    job.end_run("a", Failure);
    job.release_effects();
    assert_eq!(job.get_timeout(), Some(10_000));
    job.slow_effects = vec!["scan"];
    job.send_wake(false);
    job.end_run("a", Failure);
    job.scan_report.has_changed_items = true;
    job.release_effects();
    assert_eq!(job.get_timeout(), Some(1000));
}

#[test]
fn an_arrival_during_a_probe_is_probed_a_second_after_it() {
    let mut job = start_outage();
    job.add_items("f");
    job.end_run("e", Failure);
    assert_eq!(job.get_timeout(), Some(1000));
}

#[test]
fn a_probe_whose_claim_a_pause_has_put_back_takes_another() {
    let mut job = Fixture::new(Policy {
        max_attempts: 1,
        failure_threshold: 1,
        ..BREAKER
    });
    job.add_items("a b c");
    job.slow_effects = vec!["take"];
    job.end_run("a", Failure);
    job.send_update(JobUpdate::Pause);
    assert!(job.release_effects().contains("release c"));
    assert!(
        job.send_update(JobUpdate::Resume)
            .contains("take 1 Newest, prepare b")
    );
}
