//! When a job scans its source, and which `wake` requests each scan serves.

use super::policy::Policy;
use super::protocol::{RequestId, ScanRequest};
use super::schedule::Schedule;
use crate::model::ScanRecord;
use crate::source::Delivery;
use crate::util::clock::{BootInstant, Clocks};
use jiff::Timestamp;

/// A scan in progress.
struct ActiveScan {
    started: Clocks,
    /// False for a scan that only the source or the store asked for, which the schedule ignores.
    is_planned: bool,
    record: ScanRecord,
}

pub struct ScanPlanner {
    delivery: Delivery,
    schedule: Schedule,
    /// As it is in the ledger, or in the commit buffer.
    record: ScanRecord,
    /// Whether the schedule and the source can make a scan due.
    is_automatic: bool,
    /// Whether a scan is due that counts for the schedule.
    is_requested: bool,
    /// Whether a scan is due that does not.
    is_rescan_needed: bool,
    /// A time of the schedule that is due, and is run however late the job gets its turn.
    reserved_time: Option<Timestamp>,
    /// The requests that wait for the next scan to start.
    requests: Vec<RequestId>,
    active_scan: Option<ActiveScan>,
    /// Whether the last scan failed. `None` before the first has ended.
    has_failed: Option<bool>,
    /// The time of the schedule that the last scan was for.
    scheduled_at: Option<Timestamp>,
}

impl ScanPlanner {
    pub fn new(policy: &Policy, schedule: Schedule, record: ScanRecord) -> Self {
        Self {
            delivery: policy.delivery,
            schedule,
            is_automatic: !policy.is_once,
            is_requested: false,
            is_rescan_needed: record.is_scan_pending && !policy.is_once,
            record,
            reserved_time: None,
            requests: Vec::new(),
            active_scan: None,
            has_failed: None,
            scheduled_at: None,
        }
    }

    /// Returns the record to commit if the schedule differs from the stored one. It is stored at
    /// once, so that a first time which is missed can be caught up.
    pub fn update_schedule_record(&mut self) -> Option<ScanRecord> {
        let schedule = self.schedule.get_record();
        if schedule == self.record.schedule {
            return None;
        }
        self.record.schedule = schedule;
        Some(self.record.clone())
    }

    /// Makes a scan due. Returns false, and drops `request`, for a tick that is neither forced
    /// nor due.
    pub fn request_scan(&mut self, request: RequestId, forces_tick: bool, now: Clocks) -> bool {
        if self.delivery == Delivery::Ticks
            && !forces_tick
            && self.schedule.get_due_time(now).is_none()
        {
            return false;
        }
        self.is_requested = true;
        self.requests.push(request);
        true
    }

    /// Repeats the last scan if it failed, because the cause may have gone.
    pub fn repeat_failed_scan(&mut self) {
        if self.has_failed == Some(true) {
            self.request_rescan();
        }
    }

    /// Makes a scan due that the schedule ignores.
    pub fn request_rescan(&mut self) {
        self.is_rescan_needed = self.is_automatic && self.delivery != Delivery::Ticks;
    }

    /// Returns true if a `wake` waits for the next scan.
    pub fn is_requested(&self) -> bool {
        self.is_requested
    }

    /// Returns the requests that no scan has served yet.
    pub fn take_requests(&mut self) -> Vec<RequestId> {
        self.is_requested = false;
        std::mem::take(&mut self.requests)
    }

    /// Returns when the next scan is due. `rescan_at` is the source's own wish.
    pub fn get_deadline(&self, rescan_at: Option<BootInstant>, now: Clocks) -> Option<BootInstant> {
        if self.is_requested || self.is_rescan_needed || self.reserved_time.is_some() {
            return Some(BootInstant::ZERO);
        }
        if !self.is_automatic {
            return None;
        }
        let deadlines = [self.schedule.get_deadline(now), rescan_at];
        deadlines.into_iter().flatten().min()
    }

    /// Returns true if a scan is due. Otherwise `get_deadline` is later than `now`.
    pub fn is_scan_due(&mut self, rescan_at: Option<BootInstant>, now: Clocks) -> bool {
        self.schedule.get_due_time(now);
        let deadline = self.get_deadline(rescan_at, now);
        deadline.is_some_and(|deadline| deadline <= now.boot)
    }

    /// Keeps a time that is due from counting as missed.
    pub fn reserve_due_time(&mut self, now: Clocks) {
        if self.reserved_time.is_none() {
            self.reserved_time = self.schedule.get_due_time(now);
        }
    }

    pub fn start_scan(&mut self, checks_program: bool, now: Clocks) -> ScanRequest {
        let due_time = self
            .reserved_time
            .take()
            .or(self.schedule.get_due_time(now));
        let is_planned = due_time.is_some() || self.is_requested;
        (self.is_requested, self.is_rescan_needed) = (false, false);
        let mut schedule = self.schedule.clone();
        if is_planned {
            schedule.record_scan(now, false);
        }
        let schedule = schedule.get_record();
        if is_planned && schedule.is_some() {
            self.scheduled_at = Some(due_time.unwrap_or(now.wall));
        }
        let record = ScanRecord {
            has_scanned: true,
            is_scan_pending: self.delivery == Delivery::Candidates && schedule.is_some(),
            schedule,
        };
        let request = ScanRequest {
            skips_existing: !self.record.has_scanned,
            scheduled_at: self.scheduled_at,
            record: (record != self.record).then(|| record.clone()),
            checks_program,
        };
        self.active_scan = Some(ActiveScan {
            started: now,
            is_planned,
            record,
        });
        request
    }

    pub fn finish_scan(&mut self, has_failed: bool) {
        let Some(scan) = self.active_scan.take() else {
            return;
        };
        self.has_failed = Some(has_failed);
        if scan.is_planned {
            self.schedule.record_scan(scan.started, has_failed);
        }
        if !has_failed {
            self.record = scan.record;
        }
    }

    /// Drops the times that passed while the job could not scan, unless it catches up.
    pub fn skip_missed_times(&mut self, now: Clocks) {
        self.schedule.skip_missed_times(now);
    }

    /// Every candidate of the last scan has been taken. Returns the record to commit, if any.
    pub fn mark_candidates_taken(&mut self) -> Option<ScanRecord> {
        let is_scan_due = self.is_requested || self.is_rescan_needed;
        if !self.record.is_scan_pending || is_scan_due {
            return None;
        }
        self.record.is_scan_pending = false;
        Some(self.record.clone())
    }

    /// Returns true if the first scan is in progress, or is about to start because one `is_due`.
    pub fn is_first_scan_pending(&self, is_due: bool) -> bool {
        self.has_failed.is_none() && (is_due || self.active_scan.is_some())
    }

    /// Returns when the scan in progress started.
    pub fn get_scan_start(&self) -> Option<Timestamp> {
        self.active_scan.as_ref().map(|scan| scan.started.wall)
    }

    pub fn get_scheduled_time(&self) -> Option<Timestamp> {
        self.scheduled_at
    }

    pub fn get_next_time(&self, now: Clocks) -> Option<Timestamp> {
        self.schedule.get_next_time(now)
    }
}
