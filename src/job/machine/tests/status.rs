//! What `status` and `health` are told.

use super::fixture::{Fixture, POLICY, START_TIME, create_failure};
use crate::executor::ExecutorEvent;
use crate::job::machine::Audience;
use crate::job::policy::Policy;
use crate::model::Outcome::{Failure, Success};
use crate::model::{ItemEvent, JobUpdate, RunHandle};
use crate::source::Delivery;
use crate::state::heartbeat::{Cycle, JobStatus, TimestampedMessage};
use std::time::Duration;

fn create_message(message: &str, seconds: u64) -> Option<TimestampedMessage> {
    Some(TimestampedMessage::new(
        message.into(),
        START_TIME + Duration::from_secs(seconds),
    ))
}

#[test]
fn the_status_shows_every_stage() {
    let mut job = Fixture::new(Policy {
        delivery: Delivery::Candidates,
        ..POLICY
    });
    job.source.unready_count = 3;
    job.source.blocked = create_message("blocked", 0);
    job.advance_time(1000);
    job.add_items("a b c d e");
    job.end_run("a", Failure);
    job.advance_time(1500);
    job.end_run("b", Success);
    job.source.claim_error = Some(create_failure("denied"));
    job.send_source_status();
    job.send_update(JobUpdate::Pause);
    let status = job.get_status();
    let after = |seconds| Some(START_TIME + Duration::from_secs(seconds));
    let expected = JobStatus {
        waiting: 5,
        settling: 3,
        running: 1,
        retrying: 1,
        current: create_message("c", 2),
        deferred: create_message("a", 1),
        blocked: create_message("blocked", 0),
        error: Some("denied".into()),
        last_error: create_message("denied", 2),
        last_done_at: after(2),
        idle_since: after(2).unwrap(),
        last_cycle_at: after(0),
        last_cycle: Some(Cycle::default()),
        done_total: 1,
        failures_total: 1,
        errors_total: 1,
        paused: true,
        oldest_waiting_since: after(1),
        durations: status.durations.clone(),
        ..JobStatus::default()
    };
    assert_eq!(status, expected);
    assert_eq!(status.durations.seconds, 2.0);
    job.source.oldest_since = Some(job.now.boot - Duration::from_millis(2500));
    job.send_source_status();
    assert_eq!(job.get_status().oldest_waiting_since, after(0));
}

#[test]
fn a_waiting_item_ages_from_when_it_was_found_and_its_attempts_from_its_first_run() {
    let mut job = Fixture::new(POLICY);
    job.add_items("a b");
    job.advance_time(5000);
    assert_eq!(job.get_status().oldest_waiting_since, Some(START_TIME));
    job.end_run("a", Success);
    assert_eq!(job.get_stored_item("b").attempts_started_at, job.now.wall);
}

#[test]
fn a_cycle_counts_what_it_did() {
    let mut job = Fixture::new(POLICY);
    for (name, event) in [
        ("a", ItemEvent::Comment),
        ("b", ItemEvent::Closed),
        ("c", ItemEvent::Comment),
    ] {
        let mut item = job.create_item(name);
        item.event = event;
        job.ledger.items.insert(item.seq, item);
    }
    job.add_items("d e");
    for name in ["a (comment)", "b (closed)", "c (comment)", "d"] {
        job.end_run(name, Success);
    }
    job.end_run("e", Failure);
    let expected = Cycle {
        items_seen: 5,
        spawns: 2,
        comments_forwarded: 2,
        closures: 1,
        failures: 1,
        ..Cycle::default()
    };
    assert_eq!(job.get_status().last_cycle, Some(expected));
    job.scan_report.items_seen = 3;
    job.send_wake(false);
    assert_eq!(
        job.get_status().last_cycle,
        Some(Cycle {
            items_seen: 3,
            ..Cycle::default()
        })
    );
}

#[test]
fn the_public_status_holds_no_output_and_no_listed_line() {
    for (has_private_names, title) in [(false, "a"), (true, "item id-a")] {
        let mut job = Fixture::new(Policy {
            has_private_names,
            ..POLICY
        });
        job.add_items("a");
        assert_eq!(job.machine.has_private_status(), has_private_names);
        job.end_run("a", Failure);
        assert!(job.machine.has_private_status());
        let public = job.machine.build_status(Audience::Public, job.now);
        assert_eq!(public.last_error.unwrap().message, format!("{title}: exit"));
        assert_eq!(
            job.get_status().last_error.unwrap().message,
            "a: exit: secret"
        );
    }
}

#[test]
fn a_reattached_run_is_named_only_if_its_result_will_count() {
    let mut job = Fixture::new(POLICY);
    job.add_items("a");
    job.advance_time(3000);
    job.restart_machine();
    job.run_effects();
    assert_eq!(
        job.get_status().current,
        create_message("a command of the previous poller", 3)
    );
    let handle = RunHandle::Slurm("1".into());
    job.send_executor_event(ExecutorEvent::Submitted {
        run: job.runs["a"],
        handle,
    });
    assert_eq!(job.get_status().current, create_message("a", 0));
}
