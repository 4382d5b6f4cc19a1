use super::*;
use std::collections::HashSet;

/// 08:00 UTC.
const EPOCH_SECOND: i64 = 1_800_000_000;
const DAY: i64 = 86_400;
const MINUTELY: &str = "interval = 60";
const EVERY_FIVE_MINUTES: &str = "cron = '*/5 * * * *'\ntimezone = 'UTC'";
const DAILY: &str = "cron = '0 8 * * *'\ntimezone = 'UTC'";
const REBOOT: &str = "cron = '@reboot'";

/// Returns both clocks, in seconds from `EPOCH_SECOND`.
fn create_clocks(boot: i64, wall: i64) -> Clocks {
    Clocks {
        boot: BootInstant::default() + Duration::from_secs((1_000_000 + boot) as u64),
        wall: Timestamp::from_second(EPOCH_SECOND + wall).unwrap(),
    }
}

fn get_clocks(seconds: i64) -> Clocks {
    create_clocks(seconds, seconds)
}

fn start_on_host(
    keys: &str,
    stored: Option<&ScheduleRecord>,
    now: i64,
    boot_id: &str,
    host_name: &str,
) -> Schedule {
    let spec = toml::from_str(&format!("run = 'true'\n{keys}")).unwrap();
    let job = Job::new(spec, "".as_ref()).unwrap();
    let host = HostIdentity {
        boot_id: boot_id.into(),
        location: (host_name.into(), "/".into()),
    };
    Schedule::with_host(&job, stored, get_clocks(now), &host)
}

fn start_schedule(keys: &str, stored: Option<&ScheduleRecord>, now: i64) -> Schedule {
    start_on_host(keys, stored, now, "boot", "host")
}

fn create_scanned_schedule(keys: &str, scanned_at: i64) -> Schedule {
    let mut schedule = start_schedule(keys, None, scanned_at);
    schedule.record_scan(get_clocks(scanned_at), false);
    schedule
}

/// Returns the schedule `keys` at `now`, after the schedule `old_keys` scanned at 0.
fn restart_schedule(old_keys: &str, keys: &str, now: i64) -> Schedule {
    start_schedule(
        keys,
        create_scanned_schedule(old_keys, 0).get_record().as_ref(),
        now,
    )
}

/// Returns the seconds until the next scan, and checks that `get_due_time` agrees.
fn get_wait(schedule: &mut Schedule, now: Clocks) -> u64 {
    let is_due = schedule.get_due_time(now).is_some();
    let wait = schedule
        .get_deadline(now)
        .unwrap()
        .saturating_duration_since(now.boot);
    assert_eq!(is_due, wait.is_zero());
    wait.as_secs()
}

fn get_due_second(schedule: &mut Schedule, now: i64) -> Option<i64> {
    Some(schedule.get_due_time(get_clocks(now))?.as_second() - EPOCH_SECOND)
}

#[test]
fn a_start_continues_from_the_stored_scan() {
    for (keys, last_scan, expected) in [
        (MINUTELY, None, 0),
        (MINUTELY, Some(80), 40),
        (MINUTELY, Some(-5000), 0),
        (MINUTELY, Some(5000), 60),
        (EVERY_FIVE_MINUTES, None, 200),
        (EVERY_FIVE_MINUTES, Some(0), 200),
        (EVERY_FIVE_MINUTES, Some(-1), 0),
        (EVERY_FIVE_MINUTES, Some(5000), 200),
    ] {
        let stored = last_scan.map(|second| ScheduleRecord {
            last_scan_at: get_clocks(second).wall,
            key: None,
        });
        let mut schedule = start_schedule(keys, stored.as_ref(), 100);
        assert_eq!(
            get_wait(&mut schedule, get_clocks(100)),
            expected,
            "{keys} after {last_scan:?}"
        );
    }
}

#[test]
fn a_first_time_survives_a_restart_before_its_scan() {
    for (keys, restarted_at) in [(MINUTELY, 1), (DAILY, DAY + 500), (REBOOT, 1)] {
        let stored = start_schedule(keys, None, 0).get_record();
        let mut schedule = start_schedule(keys, stored.as_ref(), restarted_at);
        assert_eq!(
            get_wait(&mut schedule, get_clocks(restarted_at)),
            0,
            "{keys}"
        );
    }
}

#[test]
fn a_source_on_an_interval_has_no_record_and_scans_at_each_start() {
    let mut schedule = restart_schedule(MINUTELY, "interval = 60\nlist-command = 'true'", 10);
    assert_eq!(get_wait(&mut schedule, get_clocks(10)), 0);
    assert_eq!(
        (
            schedule.get_record(),
            schedule.get_next_time(get_clocks(10))
        ),
        (None, None)
    );
    assert!(
        start_schedule(&format!("{DAILY}\nlist-command = 'true'"), None, 0)
            .get_record()
            .is_some()
    );
}

#[test]
fn a_late_scan_keeps_the_phase_and_missed_times_run_once_as_the_latest() {
    for (keys, now, expected_time, expected_wait) in [
        (MINUTELY, 60, 60, 60),
        (MINUTELY, 65, 60, 55),
        (MINUTELY, 120, 120, 60),
        (MINUTELY, 9010, 9000, 60),
        (EVERY_FIVE_MINUTES, 305, 300, 295),
        (EVERY_FIVE_MINUTES, 600, 600, 300),
        (EVERY_FIVE_MINUTES, 9010, 9000, 290),
        (EVERY_FIVE_MINUTES, 3650 * DAY + 299, 3650 * DAY, 1),
        (DAILY, 400 * DAY - 1, 399 * DAY, 1),
    ] {
        let mut schedule = create_scanned_schedule(keys, 0);
        assert_eq!(
            get_due_second(&mut schedule, now),
            Some(expected_time),
            "{keys} at {now}"
        );
        schedule.record_scan(get_clocks(now), false);
        assert_eq!(
            get_wait(&mut schedule, get_clocks(now)),
            expected_wait,
            "{keys} at {now}"
        );
        assert_eq!(
            schedule.get_record().unwrap().last_scan_at,
            get_clocks(now).wall
        );
    }
}

#[test]
fn a_requested_scan_restarts_an_interval_and_keeps_a_cron_time() {
    for (keys, expected) in [(MINUTELY, 119), (EVERY_FIVE_MINUTES, 300)] {
        let mut schedule = create_scanned_schedule(keys, 0);
        schedule.record_scan(get_clocks(59), false);
        assert_eq!(
            schedule.get_next_time(get_clocks(60)),
            Some(get_clocks(expected).wall)
        );
    }
}

#[test]
fn a_failed_scan_is_retried_before_the_next_cron_time() {
    let mut schedule = start_schedule(EVERY_FIVE_MINUTES, None, 0);
    schedule.record_scan(get_clocks(300), true);
    assert_eq!(get_wait(&mut schedule, get_clocks(300)), 60);
    assert_eq!(get_due_second(&mut schedule, 360), Some(360));
    schedule.record_scan(get_clocks(360), false);
    assert_eq!(get_wait(&mut schedule, get_clocks(360)), 240);

    let mut schedule = start_schedule("interval = 600", None, 0);
    schedule.record_scan(get_clocks(0), true);
    assert_eq!(get_wait(&mut schedule, get_clocks(0)), 600);
}

#[test]
fn an_interval_ignores_the_wall_clock() {
    for step in [-DAY, DAY] {
        assert_eq!(
            get_wait(
                &mut create_scanned_schedule(MINUTELY, 0),
                create_clocks(10, step)
            ),
            50
        );
    }
}

#[test]
fn cron_follows_a_clock_step_without_a_repeat_or_a_long_gap() {
    let in_named_hours = "cron = '*/5 0-23 * * *'\ntimezone = 'UTC'";
    for (keys, step, expected) in [
        (EVERY_FIVE_MINUTES, -60, 360),
        (EVERY_FIVE_MINUTES, -61, 61),
        (in_named_hours, -10_800, 11_100),
        (in_named_hours, -10_801, 1),
    ] {
        let now = create_clocks(1, step);
        assert_eq!(
            get_wait(&mut create_scanned_schedule(keys, 0), now),
            expected,
            "{keys} by {step}"
        );
        let mut schedule = create_scanned_schedule(keys, 0);
        schedule.record_scan(now, false);
        assert_eq!(
            schedule.get_next_time(now),
            Some(get_clocks(step + expected as i64).wall)
        );
    }
    assert_eq!(
        get_wait(
            &mut create_scanned_schedule(DAILY, 0),
            create_clocks(1, DAY)
        ),
        0
    );
}

#[test]
fn a_skipped_forward_step_does_not_outlast_its_correction() {
    let mut schedule = create_scanned_schedule(&format!("{DAILY}\ncatch-up = false"), 0);
    assert_eq!(
        schedule.get_due_time(create_clocks(1, 365 * DAY + 500)),
        None
    );
    assert_eq!(get_wait(&mut schedule, get_clocks(100)), DAY as u64 - 100);
}

#[test]
fn a_changed_schedule_catches_up_on_nothing() {
    for (old_keys, keys, expected) in [
        (DAILY, EVERY_FIVE_MINUTES, 200),
        (MINUTELY, EVERY_FIVE_MINUTES, 200),
        (
            EVERY_FIVE_MINUTES,
            "cron = '*/5 * * * *'\ntimezone = 'XXX-1'",
            200,
        ),
        (DAILY, MINUTELY, 60),
        ("interval = '1d'", MINUTELY, 60),
        ("interval = '1d'", "interval = 1200", 200),
        (
            EVERY_FIVE_MINUTES,
            "cron = ' */5  * * * *'\ntimezone = 'UTC0'\nattempts = 2",
            0,
        ),
        (MINUTELY, "interval = '1m'", 0),
    ] {
        let mut schedule = restart_schedule(old_keys, keys, 1000);
        assert_eq!(
            get_wait(&mut schedule, get_clocks(1000)),
            expected,
            "{old_keys} to {keys}"
        );
        let mut restarted = start_schedule(keys, schedule.get_record().as_ref(), 1000);
        assert_eq!(
            get_wait(&mut restarted, get_clocks(1000)),
            expected,
            "{old_keys} to {keys}"
        );
    }
}

#[test]
fn catch_up_decides_by_the_latest_missed_time() {
    for schedule_keys in [DAILY, "interval = '1d'"] {
        for (catch_up, lateness, is_due) in [
            ("true", 50_000, true),
            ("false", 1, true),
            ("false", 2, false),
            ("'1h'", 3599, true),
            ("'1h'", 3601, false),
        ] {
            let keys = format!("{schedule_keys}\ncatch-up = {catch_up}");
            let now = 3 * DAY + lateness;
            let mut schedule = restart_schedule(&keys, &keys, now);
            assert_eq!(
                get_due_second(&mut schedule, now),
                is_due.then_some(3 * DAY),
                "{keys} at {lateness}"
            );
            let expected_wait = if is_due { 0 } else { DAY - lateness };
            assert_eq!(
                get_wait(&mut schedule, get_clocks(now)),
                expected_wait as u64
            );
        }
    }
}

#[test]
fn without_catch_up_a_slow_poller_is_late_and_a_busy_job_skips() {
    for schedule_keys in [EVERY_FIVE_MINUTES, "interval = 300"] {
        let schedule = create_scanned_schedule(&format!("{schedule_keys}\ncatch-up = false"), 0);
        assert_eq!(get_due_second(&mut schedule.clone(), 360), Some(300));
        assert_eq!(get_due_second(&mut schedule.clone(), 361), None);
        let mut busy = schedule;
        busy.skip_missed_times(get_clocks(301));
        assert_eq!(get_wait(&mut busy, get_clocks(301)), 299);
    }
    let mut schedule = create_scanned_schedule(EVERY_FIVE_MINUTES, 0);
    schedule.skip_missed_times(get_clocks(301));
    assert_eq!(get_due_second(&mut schedule, 301), Some(300));
}

#[test]
fn jitter_delays_every_time_within_its_bound_and_drops_none() {
    for schedule_keys in [EVERY_FIVE_MINUTES, "interval = 300"] {
        for (jitter, bound) in [(100, 100), (5000, 300)] {
            let mut schedule = create_scanned_schedule(
                &format!("{schedule_keys}\njitter = {jitter}\ncatch-up = false"),
                0,
            );
            let mut delays = Vec::new();
            for scheduled_at in (1..=100).map(|index| index * 300) {
                let boot = schedule.get_deadline(get_clocks(0)).unwrap();
                let now = Clocks {
                    boot,
                    wall: get_clocks(0).to_timestamp(boot),
                };
                schedule.skip_missed_times(now);
                assert_eq!(
                    schedule.get_due_time(now),
                    Some(get_clocks(scheduled_at).wall)
                );
                delays.push(
                    boot.saturating_duration_since(get_clocks(scheduled_at).boot)
                        .as_secs(),
                );
                schedule.record_scan(now, false);
            }
            delays.sort();
            assert!(
                delays[0] < bound / 4 && (bound * 3 / 4..bound).contains(&delays[99]),
                "{delays:?}"
            );
        }
    }
}

#[test]
fn a_restart_within_the_jitter_keeps_the_delayed_time() {
    let keys = format!("{DAILY}\njitter = '20h'\ncatch-up = false");
    let expected = restart_schedule(&keys, &keys, 3 * DAY - 10).get_next_time(get_clocks(0));
    assert!(expected > Some(get_clocks(3 * DAY + 10).wall));
    assert_eq!(
        restart_schedule(&keys, &keys, 3 * DAY + 10).get_next_time(get_clocks(0)),
        expected
    );
}

#[test]
fn jitter_differs_between_hosts() {
    for schedule_keys in [DAILY, REBOOT, "interval = '1d'"] {
        let keys = format!("{schedule_keys}\njitter = '1h'");
        let deadlines = ["a", "b", "c"]
            .map(|host| start_on_host(&keys, None, 0, "boot", host).get_next_time(get_clocks(0)));
        assert_eq!(HashSet::from(deadlines).len(), 3, "{keys}");
    }
}

#[test]
fn reboot_runs_once_per_boot() {
    let mut schedule = start_schedule(REBOOT, None, 0);
    assert_eq!(get_due_second(&mut schedule, 5), Some(5));
    schedule.record_scan(get_clocks(5), false);
    assert_eq!(schedule.get_deadline(get_clocks(5)), None);
    for stored in [
        schedule.get_record(),
        restart_schedule(DAILY, REBOOT, 5).get_record(),
    ] {
        assert_eq!(
            get_due_second(&mut start_schedule(REBOOT, stored.as_ref(), 10), 10),
            None
        );
        let mut rebooted = start_on_host(REBOOT, stored.as_ref(), 10, "next boot", "host");
        assert_eq!(get_due_second(&mut rebooted, 10), Some(10));
    }
}
