//! What the store reports when it prepares and finalizes items.

use super::fixture::{Fixture, POLICY, create_failure};
use crate::job::policy::Policy;
use crate::job::protocol::Effect;
use crate::model::HookKind;
use crate::model::Outcome::{Failure, Interrupted, Rejected, Success};
use crate::source::Delivery;
use crate::store::{Finalization, Preparation};

#[test]
fn items_that_cannot_be_prepared_leave_the_batch() {
    let mut job = Fixture::new(Policy {
        batch_size: 5,
        ..POLICY
    });
    let failure = create_failure("cause");
    job.preparations.extend([
        Preparation::Lost(failure.clone()),
        Preparation::Obsolete(failure.clone()),
        Preparation::AlreadyDone,
        Preparation::Error(failure),
    ]);
    assert!(
        job.add_items("a b c d e")
            .contains("commit, submit e, finalize a, commit")
    );
    let states =
        ["a", "b", "c", "d"].map(|name| <&str>::from(job.get_stored_state(name).get_kind()));
    assert_eq!(states, ["failed", "skipped", "done", "retrying"]);
    assert_eq!(job.get_status().failures_total, 2);
}

#[test]
fn the_reason_of_a_lost_item_keeps_the_failure_before_it() {
    let mut job = Fixture::new(POLICY);
    job.add_items("a");
    job.end_run("a", Failure);
    job.preparations.extend([
        Preparation::Error(create_failure("busy")),
        Preparation::Lost(create_failure("gone")),
    ]);
    job.advance_time(10_000);
    job.advance_time(10_000);
    assert_eq!(
        job.get_stored_item("a")
            .reason
            .as_ref()
            .unwrap()
            .to_string(),
        "gone (before that: busy)"
    );
}

#[test]
fn successes_are_finalized_in_groups_beside_the_next_commands() {
    let mut job = Fixture::new(Policy {
        has_success_hook: true,
        ..POLICY
    });
    job.add_items("a b c d");
    job.slow_effects = vec!["finalize"];
    job.end_run("a", Success);
    assert_eq!(
        job.end_run("b", Success),
        "prepare c, commit, submit c, forget"
    );
    job.end_run("c", Success);
    assert_eq!(job.get_counts(), [0, 4, 0, 0]);
    assert!(job.release_effects().starts_with("finalize b + c"));
    job.advance_time(50);
    assert_eq!(
        Vec::from_iter(job.ledger.hooks.iter().map(|hook| hook.kind)),
        [HookKind::Success; 3]
    );
}

#[test]
fn a_failed_finalization_is_repeated_without_the_command() {
    let mut job = Fixture::new(POLICY);
    job.add_items("a");
    job.failing_effects = vec!["finalize"];
    job.end_run("a", Success);
    assert_eq!(
        (job.get_timeout(), job.get_counts()),
        (Some(1000), [0, 0, 1, 0])
    );
    assert_eq!(
        job.get_stored_item("a").reason,
        Some(create_failure("finalize"))
    );
    assert_eq!(job.advance_time(999), "");
    for (elapsed, expected) in [(39_001, 10_000), (600_000, 60_000)] {
        assert_eq!(job.advance_time(elapsed), "finalize a, commit, cycle");
        assert_eq!(job.get_timeout(), Some(expected));
    }
    job.failing_effects.clear();
    job.add_items("b");
    assert!(!job.end_run("b", Success).contains("cleared"));
    assert!(
        job.send_wake(false)
            .contains("log a done, log cleared finali")
    );
}

#[test]
fn the_store_can_overrule_an_outcome() {
    let mut job = Fixture::new(POLICY);
    job.add_items("a");
    for outcome in [Success, Failure, Rejected] {
        job.finalizations
            .push_back(Finalization::Rerun(create_failure("changed")));
        assert!(job.end_run("a", outcome).contains("submit a"));
        assert_eq!(job.get_stored_item("a").counters.attempt_count, 0);
    }
    job.end_run("a", Failure);
    job.advance_time(10_000);
    job.finalizations
        .push_back(Finalization::Rerun(create_failure("changed")));
    job.end_run("a", Interrupted);
    assert_eq!(job.get_stored_item("a").counters.attempt_count, 1);
    job.finalizations.extend([
        Finalization::Failed(create_failure("damaged")),
        Finalization::Error(create_failure("full")),
    ]);
    assert!(job.end_run("a", Success).contains("log error full"));
    assert!(job.advance_time(5000).contains("log a failed"));
    assert_eq!(
        job.get_stored_item("a").reason,
        Some(create_failure("damaged"))
    );
}

#[test]
fn a_backlog_of_finalization_holds_up_starts() {
    let mut job = Fixture::new(Policy {
        batch_size: 1024,
        ..POLICY
    });
    let names: Vec<_> = (0..2049).map(|number| number.to_string()).collect();
    job.add_items(&names.join(" "));
    job.slow_effects = vec!["finalize"];
    assert!(job.end_run("0", Success).contains("submit 1024"));
    assert!(!job.end_run("1024", Success).contains("prepare"));
    assert!(job.release_effects().contains("submit 2048"));
}

#[test]
fn what_the_store_changes_in_an_item_is_committed() {
    let mut job = Fixture::new(POLICY);
    job.slow_effects = vec!["prepare"];
    job.add_items("a");
    let Effect::Prepare { items, .. } = &mut job.held_effects[0] else {
        panic!("no preparation")
    };
    items[0].output_directory = Some("out".into());
    job.release_effects();
    assert_eq!(
        job.get_stored_item("a").output_directory,
        Some("out".into())
    );
    job.slow_effects = vec!["finalize"];
    job.end_run("a", Success);
    assert_eq!(job.get_stored_item("a").reason, None);
}

#[test]
fn many_obsolete_items_are_committed_in_parts() {
    let mut job = Fixture::new(Policy {
        batch_size: 4096,
        delivery: Delivery::Candidates,
        ..POLICY
    });
    job.preparations = vec![Preparation::Obsolete(create_failure("gone")); 4096].into();
    let names: Vec<_> = (0..4097).map(|number| number.to_string()).collect();
    assert!(
        job.add_items(&names.join(" "))
            .contains("4095, commit, take 4096 Oldest, prepare 4096,")
    );
}
