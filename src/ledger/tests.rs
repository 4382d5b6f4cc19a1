//! Tests of the current format.

use super::*;
use crate::config::Job;
use crate::model::claim::{ClaimLocation, ClaimedInput};
use crate::model::*;
use jiff::SignedDuration;
use serde_json::json;
use std::time::Duration;
use tempfile::TempDir;

/// A writable ledger in `ROOT/.poll`, with one listing job.
struct Fixture {
    root: TempDir,
    ledger: Ledger,
    job: JobId,
}

impl Fixture {
    fn create() -> Result<Self> {
        let root = tempfile::tempdir()?;
        let ledger = create_ledger(root.path())?;
        let job = start_job(&ledger, root.path(), json!({"list-command": "ls"}))?;
        Ok(Self { root, ledger, job })
    }

    fn create_item(&self, state: ItemState) -> Item {
        let input = Input::Inline { has_payload: false };
        Item {
            state,
            attempts_started_at: Timestamp::constant(1_700_000_000, 0),
            ..Item::new(self.ledger.allocate_seq(), "a", ItemEvent::New, input)
        }
    }

    fn commit_items(&self, items: &[Item], runs: &[RunRecord]) -> Result<()> {
        let changes = Changes {
            items: items.to_vec(),
            runs: runs.to_vec(),
            ..Changes::default()
        };
        self.ledger.commit(self.job, &changes)
    }

    /// Records one failed run of `item`, which ends in the state that it has.
    fn record_run(&self, item: &Item, id: RunId, started_at: Timestamp) -> Result<()> {
        let run = RunRecord {
            id,
            items: vec![(item.seq, 1)],
            started_at,
            handle: None,
            is_crash_exempt: false,
            result: Some(RunResult::new(Outcome::Failure, Failure::new("exit 1"))),
        };
        let running = Item {
            state: ItemState::Running { run: id },
            ..item.clone()
        };
        self.commit_items(&[running, item.clone()], &[run])
    }

    fn load_items(&self, kind: StateKind) -> Result<Vec<Item>> {
        self.ledger.load_items(self.job, kind, 0, usize::MAX)
    }
}

fn create_ledger(root: &Path) -> Result<Ledger> {
    std::fs::create_dir_all(root.join(".poll"))?;
    Ledger::create(&root.join(".poll/ledger.db"))
}

/// Resolves and configures the job with the keys `spec`, and records a scan.
fn start_job(ledger: &Ledger, base: &Path, mut spec: serde_json::Value) -> Result<JobId> {
    spec["run"] = json!(["true"]);
    let job = Job::from_stored_spec(serde_json::from_value(spec)?, base)?;
    let id = ledger.resolve_jobs(&[&job])?[0];
    ledger.set_configured_jobs(&[(id, &job)])?;
    let changes = Changes {
        scan_record: Some(ScanRecord {
            has_scanned: true,
            ..ScanRecord::default()
        }),
        ..Changes::default()
    };
    ledger.commit(id, &changes)?;
    Ok(id)
}

#[test]
fn items_round_trip_in_every_open_state() -> Result<()> {
    let fixture = Fixture::create()?;
    let run = fixture.ledger.allocate_run_id();
    let states = [
        ItemState::Waiting,
        ItemState::Running { run },
        ItemState::Retrying {
            retry_at: Timestamp::constant(1_800_000_000, 0),
            delay: Duration::from_millis(1500),
        },
        ItemState::Succeeded {
            run,
            unsynced: Some(CacheEpoch(u64::MAX)),
        },
        ItemState::Failing,
        ItemState::Failed,
    ];
    let mut item = Item {
        input: Input::Claimed(ClaimedInput::new(
            Some("/in/a".into()),
            ClaimLocation::Claim,
        )),
        reason: Some(Failure::with_detail("exit 1", "secret")),
        output_directory: Some("/in/out".into()),
        ordering_key: Some("key".into()),
        ..fixture.create_item(ItemState::Waiting)
    };
    for state in states {
        item.state = state;
        item.counters.crash_count += 1;
        fixture.commit_items(std::slice::from_ref(&item), &[])?;
        let kind = item.state.get_kind();
        assert_eq!(fixture.load_items(kind)?, [item.clone()]);
        assert_eq!(fixture.ledger.count_items(fixture.job, kind)?, 1);
    }
    assert_eq!(fixture.ledger.list_claimed_items()?, []);
    Ok(())
}

#[test]
fn run_is_open_until_it_has_a_result() -> Result<()> {
    let fixture = Fixture::create()?;
    let mut run = RunRecord {
        id: fixture.ledger.allocate_run_id(),
        items: vec![(1, 2), (3, 1)],
        started_at: Timestamp::constant(1_700_000_000, 0),
        handle: Some(RunHandle::Slurm("7".into())),
        is_crash_exempt: true,
        result: None,
    };
    fixture.commit_items(&[], std::slice::from_ref(&run))?;
    assert_eq!(fixture.ledger.get_open_run(run.id)?, Some(run.clone()));
    run.result = Some(RunResult::new(Outcome::Success, Failure::new("exit 0")));
    fixture.commit_items(&[], std::slice::from_ref(&run))?;
    assert_eq!(fixture.ledger.get_open_run(run.id)?, None);
    Ok(())
}

#[test]
fn state_and_hooks_survive_reopening() -> Result<()> {
    let Fixture { root, ledger, job } = Fixture::create()?;
    let create_hook = |kind| Hook {
        kind,
        error: None,
        item: None,
    };
    let keys = (0..2048)
        .map(|index| format!("f{index}"))
        .chain(["g".into()]);
    let changes = Changes {
        state: keys.map(|key| (key.into(), Some("1".into()))).collect(),
        hooks: [HookKind::Failure, HookKind::Success]
            .map(create_hook)
            .into(),
        is_durable: true,
        ..Changes::default()
    };
    ledger.commit(job, &changes)?;
    drop(ledger);
    let ledger = create_ledger(root.path())?;
    let mut key_count = 0;
    ledger.scan_state_prefix(job, b"f", |_, _| key_count += 1)?;
    assert_eq!(key_count, 2048);
    assert_eq!(
        ledger.get_state(job, &[b"g", b"h"])?,
        [Some("1".into()), None]
    );
    for expected in changes.hooks {
        let (id, actual) = ledger.get_next_hook(job)?.unwrap();
        assert_eq!(actual, expected);
        ledger.delete_hook(id)?;
    }
    assert_eq!(ledger.count_hooks(job)?, 0);
    Ok(())
}

#[test]
fn rerun_copies_the_payload_under_a_new_id() -> Result<()> {
    let fixture = Fixture::create()?;
    let (ledger, done) = (&fixture.ledger, fixture.create_item(ItemState::Done));
    let failed = fixture.create_item(ItemState::Failed);
    let changes = Changes {
        items: vec![done.clone(), failed.clone()],
        payloads: vec![(done.seq, "{}".into())],
        ..Changes::default()
    };
    ledger.commit(fixture.job, &changes)?;
    ledger.apply_update(fixture.job, &JobUpdate::Rerun(vec![done.seq, failed.seq]))?;
    let waiting = ledger.load_newest_waiting(fixture.job, 10)?;
    assert_eq!(waiting.len(), 1);
    assert_ne!(waiting[0].id, done.id);
    assert_eq!(ledger.get_payload(waiting[0].seq)?.as_deref(), Some("{}"));
    Ok(())
}

#[test]
fn resume_deletes_only_the_remembered_mounts() -> Result<()> {
    let Fixture {
        ledger,
        job,
        root: _root,
    } = Fixture::create()?;
    let keys: [&[u8]; 3] = [b"l", b"mount/a", b"z"];
    let changes = Changes {
        state: keys.map(|key| (key.to_vec(), Some(String::new()))).into(),
        ..Changes::default()
    };
    ledger.commit(job, &changes)?;
    ledger.apply_update(job, &JobUpdate::Pause)?;
    assert!(ledger.get_records(job)?.0.is_paused);
    ledger.apply_update(job, &JobUpdate::Resume)?;
    assert!(!ledger.get_records(job)?.0.is_paused);
    let present: Vec<_> = ledger
        .get_state(job, &keys)?
        .iter()
        .map(Option::is_some)
        .collect();
    assert_eq!(present, [true, false, true]);
    Ok(())
}

#[test]
fn only_closed_history_expires() -> Result<()> {
    let fixture = Fixture::create()?;
    let ledger = &fixture.ledger;
    let states = [ItemState::Failed, ItemState::Waiting, ItemState::Done];
    for state in states.iter().cycle().take(600) {
        let item = fixture.create_item(state.clone());
        fixture.record_run(&item, ledger.allocate_run_id(), Timestamp::now())?;
    }
    let count_history = |ledger: &Ledger| -> Result<_> {
        let (mut item_count, mut run_count) = (0, 0);
        ledger.visit_all_items(|_| {
            item_count += 1;
            Ok(())
        })?;
        ledger.visit_runs(
            None,
            |_, _| true,
            |_, _| {
                run_count += 1;
                Ok(())
            },
        )?;
        Ok((item_count, run_count))
    };
    ledger.prune_history(|| false)?;
    assert_eq!(count_history(ledger)?, (600, 600));
    ledger.prune_before(Timestamp::now() + SignedDuration::from_secs(1), || false)?;
    assert_eq!(count_history(ledger)?, (400, 200));
    assert_eq!(ledger.list_item_runs(1)?.len(), 1);
    drop(fixture.ledger);
    assert_eq!(create_ledger(fixture.root.path())?.allocate_seq(), 601);
    Ok(())
}

#[test]
fn search_by_time_finds_a_run_that_waited_in_a_queue() -> Result<()> {
    let fixture = Fixture::create()?;
    let get_time = |minute: i64| Timestamp::constant(1_700_000_000 + minute * 60, 0);
    // The minutes of allocation and of the start.
    for (allocated, started) in [(0, 95), (10, 10), (89, 90), (92, 92)] {
        let id = RunId(get_time(allocated).as_microsecond());
        fixture.record_run(&fixture.create_item(ItemState::Done), id, get_time(started))?;
    }
    let mut starts = Vec::new();
    fixture.ledger.visit_runs(
        Some(get_time(90)),
        |_, _| true,
        |run, _| {
            starts.push(run.started_at);
            Ok(())
        },
    )?;
    assert_eq!(starts, [90, 92, 95].map(get_time));
    Ok(())
}

#[test]
fn transfer_moves_the_runs_of_an_item() -> Result<()> {
    let fixture = Fixture::create()?;
    let (ledger, item) = (&fixture.ledger, fixture.create_item(ItemState::Waiting));
    fixture.record_run(&item, ledger.allocate_run_id(), Timestamp::now())?;
    let other = start_job(
        ledger,
        fixture.root.path(),
        json!({"name": "b", "dir": "in"}),
    )?;
    ledger.transfer_items(&[item.seq], other)?;
    assert_eq!(ledger.count_items(other, StateKind::Waiting)?, 1);
    assert_eq!(ledger.list_item_runs(item.seq)?[0].job, other);
    Ok(())
}

#[test]
fn unnamed_job_does_not_inherit_another_listing() -> Result<()> {
    let Fixture { root, ledger, job } = Fixture::create()?;
    let error = start_job(&ledger, root.path(), json!({"list-command": "ls -a"})).unwrap_err();
    assert!(error.to_string().contains("--name default"), "{error}");
    let named = json!({"list-command": "ls -a", "name": "default"});
    assert_eq!(start_job(&ledger, root.path(), named)?, job);
    assert_eq!(
        start_job(&ledger, root.path(), json!({"list-command": "ls -a"}))?,
        job
    );
    Ok(())
}

#[test]
fn history_is_per_directory_and_follows_a_moved_project() -> Result<()> {
    let root = tempfile::tempdir()?;
    let (old, new) = (root.path().join("old"), root.path().join("new"));
    let ledger = create_ledger(&old)?;
    let first = start_job(&ledger, &old, json!({"dir": "a"}))?;
    assert_ne!(start_job(&ledger, &old, json!({"dir": "b"}))?, first);
    assert_eq!(start_job(&ledger, &old, json!({"dir": "a"}))?, first);
    let input = ClaimedInput::new(Some(old.join("a/.working/1/x")), ClaimLocation::Claim);
    let changes = Changes {
        items: vec![Item::new(1, "x", ItemEvent::New, Input::Claimed(input))],
        ..Changes::default()
    };
    ledger.commit(first, &changes)?;
    drop(ledger);
    std::fs::rename(&old, &new)?;
    let ledger = create_ledger(&new)?;
    assert_eq!(start_job(&ledger, &new, json!({"dir": "a"}))?, first);
    let items = ledger.list_claimed_items()?;
    assert_eq!(items[0].1.get_path(), Some(&*new.join("a/.working/1/x")));
    Ok(())
}

#[test]
fn new_ledger_ignores_the_wal_of_one_that_was_moved_aside() -> Result<()> {
    let fixture = Fixture::create()?;
    let other_root = fixture.root.path().join("other");
    std::fs::create_dir_all(other_root.join(".poll"))?;
    let wal = ".poll/ledger.db-wal";
    std::fs::copy(fixture.root.path().join(wal), other_root.join(wal))?;
    assert!(create_ledger(&other_root)?.list_jobs()?.is_empty());
    Ok(())
}

#[test]
fn output_directory_follows_only_a_base_directory_that_moved() -> Result<()> {
    let fixture = Fixture::create()?;
    let [first, second] = ["first", "second"].map(|name| fixture.root.path().join(name));
    let start_from = |base| start_job(&fixture.ledger, base, json!({"list-command": "ls"}));
    let get_output_directory = || {
        anyhow::Ok(
            fixture
                .load_items(StateKind::Failing)?
                .remove(0)
                .output_directory,
        )
    };
    std::fs::create_dir_all(first.join("out"))?;
    start_from(&first)?;
    let item = Item {
        output_directory: Some(first.join("out")),
        ..fixture.create_item(ItemState::Failing)
    };
    fixture.commit_items(&[item], &[])?;
    start_from(&second)?;
    assert_eq!(get_output_directory()?, Some(first.join("out")));
    start_from(&first)?;
    std::fs::rename(&first, &second)?;
    start_from(&second)?;
    assert_eq!(get_output_directory()?, Some(second.join("out")));
    Ok(())
}
