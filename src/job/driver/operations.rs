//! The I/O behind each effect, as functions that can run on any thread.

use crate::executor;
use crate::job::admission::JobErrorKind;
use crate::job::machine::PAGE_SIZE;
use crate::job::protocol::{
    BacklogSummary, FinalizeLane, JobEvent, PageRequest, RecoveredClaims, ScanReport, ScanRequest,
    StoredState,
};
use crate::model::{Failure, Item, ItemState, RunRecord, StateChanges, StateKind};
use crate::source::{Delivery, ScanTransaction, Source};
use crate::store::{FinalizeRequest, ItemStore, JobContext, Preparation};
use crate::util::cancellation::CancellationToken;
use anyhow::Result;
use std::collections::BTreeMap;
use std::sync::Arc;

/// The result of an operation.
#[derive(Default)]
pub struct Completion {
    pub event: Option<JobEvent>,
    /// The source, if the operation had borrowed it.
    pub source: Option<Box<dyn Source>>,
}

/// The ledger and the store of one job.
pub struct JobStorage {
    pub context: JobContext,
    pub store: Arc<dyn ItemStore>,
}

type JobError = (JobErrorKind, Failure);

fn classify_error(kind: JobErrorKind) -> impl Fn(anyhow::Error) -> JobError {
    move |error| (kind, error.into())
}

impl JobStorage {
    pub fn load_state(&self) -> Result<StoredState> {
        let JobContext { ledger, job_id, .. } = &self.context;
        let (job_record, scan_record) = ledger.get_records(*job_id)?;
        let mut items = Vec::new();
        for kind in [
            StateKind::Running,
            StateKind::Retrying,
            StateKind::Succeeded,
        ] {
            ledger.visit_items(*job_id, kind, |item| items.push(item))?;
        }
        Ok(StoredState {
            job_record,
            scan_record,
            runs: self.load_runs(&items)?,
            items,
            backlog: self.load_summary()?,
        })
    }

    /// Returns the run of each running item. Only the items say who belongs to it, so that no
    /// running item is left without one.
    fn load_runs(&self, items: &[Item]) -> Result<Vec<RunRecord>> {
        let mut members = BTreeMap::<_, Vec<&Item>>::new();
        for item in items {
            if let ItemState::Running { run } = item.state {
                members.entry(run).or_default().push(item);
            }
        }
        let mut runs = Vec::new();
        for (id, items) in members {
            let stored = self.context.ledger.get_open_run(id)?;
            let attempts = items
                .iter()
                .map(|item| (item.seq, item.counters.attempt_count + 1));
            runs.push(RunRecord {
                id,
                items: attempts.collect(),
                started_at: stored
                    .as_ref()
                    .map_or(items[0].attempts_started_at, |run| run.started_at),
                is_crash_exempt: stored.as_ref().is_some_and(|run| run.is_crash_exempt),
                handle: stored.and_then(|run| run.handle),
                result: None,
            });
        }
        Ok(runs)
    }

    pub fn load_summary(&self) -> Result<BacklogSummary> {
        let JobContext { ledger, job_id, .. } = &self.context;
        let mut failing_items = Vec::new();
        ledger.visit_items(*job_id, StateKind::Failing, |item| failing_items.push(item))?;
        let oldest_failed = ledger.load_items(*job_id, StateKind::Failed, 0, 1)?;
        Ok(BacklogSummary {
            waiting_count: ledger.count_items(*job_id, StateKind::Waiting)?,
            failed_count: ledger.count_items(*job_id, StateKind::Failed)?,
            oldest_failed: oldest_failed.first().map(|item| item.seq),
            failing_items,
        })
    }

    pub fn load_page(&self, request: PageRequest) -> Result<Vec<Item>> {
        let JobContext { ledger, job_id, .. } = &self.context;
        match request {
            PageRequest::After(seq) => {
                ledger.load_items(*job_id, StateKind::Waiting, seq, PAGE_SIZE)
            }
            PageRequest::Newest => ledger.load_newest_waiting(*job_id, 1),
        }
    }

    pub fn check_storage(&self) -> Result<()> {
        self.context.ledger.check_space()?;
        self.store.check_available()
    }

    pub fn scan_source(
        &self,
        source: &mut dyn Source,
        request: ScanRequest,
        cancellation: &CancellationToken,
    ) -> ScanReport {
        let job = &self.context.job;
        let mut scan = ScanTransaction::new(&self.context, cancellation);
        scan.skips_existing = request.skips_existing && job.spec.skip_existing;
        scan.scheduled_at = request.scheduled_at;
        let checks_program = request.checks_program;
        let error = self.run_scan(source, &mut scan, request).err();
        if error.is_none()
            && let Err(error) = self.store.expire_inputs(cancellation)
        {
            scan.errors.push(error.into());
        }
        ScanReport {
            error,
            partial_errors: scan.errors,
            items_seen: scan.items_seen,
            has_changed_items: scan.has_changed_items,
            is_program_usable: checks_program && executor::check_program(job).is_ok(),
        }
    }

    fn run_scan(
        &self,
        source: &mut dyn Source,
        scan: &mut ScanTransaction,
        request: ScanRequest,
    ) -> Result<(), JobError> {
        let checked = match source.get_delivery() {
            Delivery::Candidates => self.check_storage(),
            // Their items wait in the ledger for an absent destination.
            Delivery::Ledger | Delivery::Ticks => self.context.ledger.check_space(),
        };
        checked.map_err(classify_error(JobErrorKind::Storage))?;
        let scanned = source.scan_source(scan).and_then(|()| {
            // In one commit with the items, so that a tick is neither lost nor repeated.
            scan.changes.scan_record = request.record;
            scan.commit()
        });
        scanned.map_err(classify_error(JobErrorKind::Source))
    }

    pub fn recover_claims(&self) -> Result<RecoveredClaims> {
        let recovery = self.store.recover_claims()?;
        let unrecorded = recovery.unrecorded.into_iter();
        let ledger = &self.context.ledger;
        Ok(RecoveredClaims {
            runs: self.load_runs(&recovery.transferred)?,
            items: recovery.transferred,
            unrecorded: unrecorded
                .map(|item| (ledger.allocate_run_id(), item))
                .collect(),
        })
    }

    pub fn prepare_run(&self, items: Vec<Item>, checks_program: bool) -> JobEvent {
        let job = &self.context.job;
        // The items that the command can be given come first.
        let (mut accepted, mut rejected, mut rejections) = (Vec::new(), Vec::new(), Vec::new());
        for item in items {
            match executor::get_rejection_reason(job, &item) {
                None => accepted.push(item),
                Some(reason) => {
                    rejected.push(item);
                    rejections.push(Preparation::Lost(reason));
                }
            }
        }
        let mut state = StateChanges::new();
        let mut result = self.prepare_items(&mut accepted, &mut state, checks_program);
        if let Ok(preparations) = &mut result {
            preparations.extend(rejections);
        }
        accepted.extend(rejected);
        JobEvent::Prepared {
            run: self.context.ledger.allocate_run_id(),
            items: accepted,
            state,
            result,
        }
    }

    fn prepare_items(
        &self,
        items: &mut [Item],
        state: &mut StateChanges,
        checks_program: bool,
    ) -> Result<Vec<Preparation>, JobError> {
        let has_space = self.context.ledger.check_space();
        has_space.map_err(classify_error(JobErrorKind::Storage))?;
        if checks_program {
            executor::check_program(&self.context.job)
                .map_err(classify_error(JobErrorKind::Launch))?;
        }
        if items.is_empty() {
            return Ok(Vec::new());
        }
        let result = self.store.prepare_run(items, state);
        result.map_err(|error| self.diagnose_error(JobErrorKind::Launch, error))
    }

    /// Returns a storage error if one explains `error`, so that one cause is reported once.
    pub fn diagnose_error(&self, kind: JobErrorKind, error: anyhow::Error) -> JobError {
        match self.check_storage() {
            Err(cause) => (JobErrorKind::Storage, cause.into()),
            Ok(()) => (kind, error.into()),
        }
    }

    pub fn finalize_runs(
        &self,
        lane: FinalizeLane,
        mut requests: Vec<FinalizeRequest>,
    ) -> JobEvent {
        let mut state = StateChanges::new();
        let results = self.store.finalize_runs(&mut requests, &mut state);
        JobEvent::Finalized {
            lane,
            requests,
            state,
            results,
        }
    }

    pub fn release_claims(&self, items: Vec<Item>) -> JobEvent {
        let mut state = StateChanges::new();
        let mut results = Vec::new();
        let mut result = Ok(());
        for mut item in items {
            // In an ordered job, no file may go back while a newer one stays claimed.
            if result.is_ok() || !self.context.job.spec.ordered {
                result = self
                    .store
                    .release_claim(&mut item, &mut state)
                    .map_err(Failure::from);
            }
            results.push((item, result.clone()));
        }
        JobEvent::ClaimsReleased(results, state)
    }
}
