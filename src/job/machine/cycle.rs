//! Scans, cycles and the end of a job. A cycle begins with a scan or a run, and ends when nothing
//! is left that could run now.

use super::JobMachine;
use crate::job::admission::{Admission, JobErrorKind};
use crate::job::protocol::{Effect, Notification, RequestId, ScanReport, StopMode};
use crate::job::storage_monitor::{CHECK_TIMEOUT, StorageAction};
use crate::model::{Failure, Seq};
use crate::source::Delivery;
use crate::util::clock::{BootInstant, Clocks};
use crate::util::text::format_duration;

impl JobMachine {
    pub(super) fn handle_wake(&mut self, request: RequestId, forces_tick: bool, now: Clocks) {
        self.cancel_backoffs();
        if !self.scan_planner.request_scan(request, forces_tick, now) {
            self.cycle_requests.push(request);
        }
    }

    fn has_ledger_error(&self) -> bool {
        self.admission.has_error(JobErrorKind::LedgerWrite)
            || self.admission.has_error(JobErrorKind::LedgerRead)
    }

    fn can_scan(&self) -> bool {
        let is_between_cycles = !self.statistics.is_in_cycle();
        let is_source_free = match self.policy.delivery {
            Delivery::Ledger => true,
            // A scan would only find again the candidates that are queued.
            Delivery::Candidates => is_between_cycles || self.intake.source.ready_count == 0,
            // A tick that is added during a pause would run at the resume, off its schedule.
            Delivery::Ticks => is_between_cycles && !self.admission.is_paused,
        };
        is_source_free
            && self.stop_mode.is_none()
            && self.scan_planner.get_scan_start().is_none()
            && !self.intake.is_busy()
            && !self.has_ledger_error()
    }

    pub(super) fn get_scan_deadline(&self, now: Clocks) -> Option<BootInstant> {
        if !self.can_scan() {
            return None;
        }
        self.scan_planner.get_deadline(self.get_rescan_time(), now)
    }

    /// While a mount is absent no scan reaches the source, which would keep asking for one.
    fn get_rescan_time(&self) -> Option<BootInstant> {
        if self.has_storage_error() {
            return None;
        }
        self.intake.source.rescan_at
    }

    /// The job must wait for a thread, which does not make it miss a time that is due.
    pub fn reserve_due_time(&mut self, now: Clocks) {
        if self.can_scan() {
            self.scan_planner.reserve_due_time(now);
        }
    }

    pub(super) fn plan_scan(&mut self, now: Clocks) -> Option<Effect> {
        let rescan_at = self.get_rescan_time();
        if !self.can_scan() || !self.scan_planner.is_scan_due(rescan_at, now) {
            return None;
        }
        // Scans that take longer than the interval must not keep a cycle from ending.
        let is_cycle_over = self.statistics.is_in_cycle() && !self.is_cycle_busy(now);
        if is_cycle_over && !self.scan_planner.is_requested() {
            return None;
        }
        if !self.commit_buffer.is_empty() {
            return self.plan_commit(now);
        }
        self.statistics.begin_cycle();
        let checks_program =
            self.admission.has_error(JobErrorKind::Launch) && !self.has_startable_items();
        let request = self.scan_planner.start_scan(checks_program, now);
        self.cycle_requests
            .extend(self.scan_planner.take_requests());
        Some(Effect::Scan(request))
    }

    pub(super) fn handle_scan_report(&mut self, report: ScanReport, now: Clocks) {
        self.scan_planner.finish_scan(report.error.is_some());
        self.statistics.count_scan(report.items_seen);
        if report.has_changed_items {
            self.intake.invalidate_summary();
        }
        if report.is_program_usable {
            self.clear_error(JobErrorKind::Launch);
        }
        match self.policy.delivery {
            Delivery::Ledger if report.has_changed_items => self.admission.breaker.record_arrival(),
            // A tick that is delayed stands for the new one.
            Delivery::Ticks => self.scheduler.expire_delays(BootInstant::MAX),
            Delivery::Ledger | Delivery::Candidates => {}
        }
        match report.error {
            // The stop has cancelled the scan.
            Some(_) if self.stop_mode.is_some() => {}
            Some((kind, error)) => self.set_error(kind, error, now),
            None => {
                let error = report.partial_errors.into_iter().reduce(join_failures);
                self.update_error(JobErrorKind::Source, error.map_or(Ok(()), Err), now);
            }
        }
    }

    pub(super) fn has_storage_error(&self) -> bool {
        self.admission.has_error(JobErrorKind::Storage)
    }

    pub(super) fn plan_storage_check(&mut self, now: Clocks) -> Option<Effect> {
        let has_error = self.has_storage_error();
        match self.storage_monitor.take_action(has_error, now.boot)? {
            StorageAction::StartCheck => Some(Effect::CheckStorage),
            StorageAction::ReportTimeout => {
                let error = Failure::new(format!(
                    "a filesystem of the job has not responded for {}; check its mount and its server",
                    format_duration(CHECK_TIMEOUT)
                ));
                self.set_error(JobErrorKind::Storage, error, now);
                self.plan_commit(now)
            }
        }
    }

    pub(super) fn handle_storage_check(&mut self, result: Result<(), Failure>, now: Clocks) {
        self.storage_monitor.finish_check(now.boot);
        let had_error = self.has_storage_error();
        if self
            .update_error(JobErrorKind::Storage, result, now)
            .is_some()
            && had_error
        {
            self.scan_planner.repeat_failed_scan();
            self.finalize_queue.expire_delays(BootInstant::MAX);
        }
    }

    pub(super) fn get_idle_deadline(&self, now: Clocks) -> Option<BootInstant> {
        // With `--once` the cycle may yet succeed.
        let is_watching = self.stop_mode.is_some() == self.policy.is_once;
        if !is_watching || self.admission.is_paused || self.admission.has_error(JobErrorKind::Idle)
        {
            return None;
        }
        Some(now.to_boot_instant(self.record.idle_since) + self.policy.max_idle?)
    }

    pub(super) fn check_idle_time(&mut self, now: Clocks) {
        let Some(max_idle) = self.policy.max_idle else {
            return;
        };
        if self.admission.is_paused {
            self.clear_error(JobErrorKind::Idle);
        }
        // The clock has been set back.
        if self.record.idle_since > now.wall {
            self.update_record(now, |record| record.idle_since = now.wall);
        }
        if self
            .get_idle_deadline(now)
            .is_some_and(|deadline| deadline <= now.boot)
        {
            let error = Failure::new(format!(
                "no item has succeeded for more than {} (--max-idle); check what feeds the job",
                format_duration(max_idle)
            ));
            self.set_error(JobErrorKind::Idle, error, now);
        }
    }

    /// Returns true while the cycle has work in progress, or work that will soon be admitted.
    fn is_cycle_busy(&self, now: Clocks) -> bool {
        if self.has_store_operations() || self.scan_planner.get_scan_start().is_some() {
            return true;
        }
        let is_last_cycle = self.policy.is_once && self.stop_mode.is_none();
        if is_last_cycle && self.admission.has_error(JobErrorKind::Executor) {
            return false;
        }
        let is_admission_near = matches!(
            self.check_admission(now),
            Admission::Throttled(_) | Admission::Congested
        );
        self.runs.has_own_runs()
            || (is_admission_near && self.has_startable_items())
            || (is_last_cycle
                && (self.runs.count_runs() > 0 || self.intake.source.expects_candidates))
    }

    /// Runs after every other step has found nothing to do.
    pub(super) fn plan_cycle_end(&mut self, now: Clocks) -> Option<Effect> {
        if self.is_cycle_busy(now) {
            return None;
        }
        let has_candidates =
            self.intake.source.ready_count > 0 || self.intake.source.expects_candidates;
        if !has_candidates
            && self.stop_mode.is_none()
            && let Some(record) = self.scan_planner.mark_candidates_taken()
        {
            self.commit_buffer.edit_changes(now.boot).scan_record = Some(record);
        }
        if self.scheduler.count_items() == 0 && !has_candidates {
            // No item is left for the outage to hold up. The breaker stays open.
            self.clear_error(JobErrorKind::Outage);
        }
        // There will be no scan to wait for.
        let is_paused_tick = self.policy.delivery == Delivery::Ticks && self.admission.is_paused;
        if self.has_ledger_error() || self.stop_mode.is_some() || is_paused_tick {
            self.cycle_requests
                .extend(self.scan_planner.take_requests());
        }
        let is_interrupted = self.stop_mode.is_some();
        let ended_cycle = self.statistics.end_cycle(is_interrupted, now.wall);
        if let Some((cycle, is_notable)) = ended_cycle {
            if self.policy.delivery == Delivery::Ticks {
                self.scan_planner.skip_missed_times(now);
            }
            let is_notable = is_notable || self.policy.is_once;
            self.notify(Notification::CycleEnded { cycle, is_notable });
        }
        if !self.cycle_requests.is_empty() {
            let requests = std::mem::take(&mut self.cycle_requests);
            self.deferred_effects.push_back(Effect::Respond(requests));
        }
        let is_scan_due = self.get_scan_deadline(now) == Some(BootInstant::ZERO);
        let is_last_cycle = self.policy.is_once && self.stop_mode.is_none() && !is_scan_due;
        if is_last_cycle {
            self.begin_stop(StopMode::Graceful, now);
            return self.next_effect(now);
        }
        self.plan_commit(now)
    }

    pub(super) fn begin_stop(&mut self, mode: StopMode, now: Clocks) {
        let previous = self.stop_mode;
        if previous >= Some(mode) {
            return;
        }
        self.stop_mode = Some(mode);
        if mode == StopMode::Drain {
            // Its executor goes on, so that reattached runs end and their claims can go back.
            self.mark_all_claims_releasable();
            return self.urgent_effects.push_back(Effect::CancelScan);
        }
        if mode == StopMode::Forced {
            self.urgent_effects.push_back(Effect::CancelRuns);
        }
        if previous < Some(StopMode::Graceful) {
            self.urgent_effects
                .extend([Effect::CancelScan, Effect::BeginShutdown]);
            for run in self.runs.iter_runs_mut().filter(|run| run.is_own()) {
                run.record.is_crash_exempt = true;
                self.commit_buffer.put_run(run.record.clone(), now.boot);
            }
        }
    }

    /// Counts a failed attempt of `seq`.
    pub(super) fn count_failure(&mut self, seq: Seq, reason: &Failure, now: Clocks) {
        self.statistics.count_failure();
        let item = self.scheduler.get_item(seq);
        self.statistics.set_last_error(Some(item), reason, now.wall);
    }
}

fn join_failures(first: Failure, second: Failure) -> Failure {
    Failure {
        summary: format!("{}; {}", first.summary, second.summary),
        detail: first.detail.or(second.detail),
    }
}
