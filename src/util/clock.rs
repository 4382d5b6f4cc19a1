//! Timers run on the boot clock, which nobody can set and which keeps counting through suspend.

use jiff::Timestamp;
use rustix::time::{
    ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec,
};
use rustix::time::{clock_gettime, timerfd_create, timerfd_settime};
use std::ops::{Add, Sub};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

/// Nanoseconds since boot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct BootInstant(i64);

impl BootInstant {
    /// The boot. As a deadline it means "now".
    pub const ZERO: Self = Self(0);
    /// Later than any deadline.
    pub const MAX: Self = Self(i64::MAX);

    pub fn now() -> Self {
        let now = clock_gettime(ClockId::Boottime);
        Self(now.tv_sec * 1_000_000_000 + now.tv_nsec)
    }

    /// The moment at which the wall clock, as it is now set, shows `time`.
    pub fn from_timestamp(time: Timestamp) -> Self {
        Clocks::now().to_boot_instant(time)
    }

    pub fn to_timestamp(self) -> Timestamp {
        Clocks::now().to_timestamp(self)
    }

    /// Returns `self - earlier`, or `Duration::ZERO` if `earlier` is later than `self`.
    pub fn saturating_duration_since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0).max(0) as u64)
    }
}

/// One reading of both clocks. Decisions made from the same reading cannot disagree.
#[derive(Clone, Copy)]
pub struct Clocks {
    pub boot: BootInstant,
    pub wall: Timestamp,
}

impl Clocks {
    pub fn now() -> Self {
        Self {
            boot: BootInstant::now(),
            wall: Timestamp::now(),
        }
    }

    pub fn to_boot_instant(self, time: Timestamp) -> BootInstant {
        let ahead = time.duration_since(self.wall);
        if ahead.is_negative() {
            self.boot - ahead.unsigned_abs()
        } else {
            self.boot + ahead.unsigned_abs()
        }
    }

    pub fn to_timestamp(self, moment: BootInstant) -> Timestamp {
        let ahead = jiff::SignedDuration::from_nanos(moment.0.saturating_sub(self.boot.0));
        self.wall.checked_add(ahead).unwrap_or(Timestamp::MAX)
    }
}

fn nanos(duration: Duration) -> i64 {
    duration.as_nanos().try_into().unwrap_or(i64::MAX)
}

impl Add<Duration> for BootInstant {
    type Output = Self;
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(nanos(duration)))
    }
}

impl Sub<Duration> for BootInstant {
    type Output = Self;
    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(nanos(duration)))
    }
}

/// How long ago `time` was; zero if it lies ahead.
pub fn get_elapsed(time: Timestamp) -> Duration {
    Timestamp::now()
        .duration_since(time)
        .try_into()
        .unwrap_or_default()
}

/// Times are shown in whole seconds.
pub fn truncate_to_seconds(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}

pub fn now() -> Timestamp {
    truncate_to_seconds(Timestamp::now())
}

/// Becomes readable when the wall clock is set, and after a suspend.
pub struct ClockStepMonitor(OwnedFd);

impl ClockStepMonitor {
    pub fn new() -> std::io::Result<Self> {
        let steps = Self(timerfd_create(
            TimerfdClockId::Realtime,
            TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
        )?);
        steps.rearm();
        Ok(steps)
    }

    pub fn rearm(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
        let never = Itimerspec {
            it_interval: Timespec::default(),
            it_value: Timespec {
                tv_sec: i64::MAX,
                tv_nsec: 0,
            },
        };
        let _ = timerfd_settime(
            &self.0,
            TimerfdTimerFlags::ABSTIME | TimerfdTimerFlags::CANCEL_ON_SET,
            &never,
        );
    }
}

impl AsFd for ClockStepMonitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
