//! Carries out a machine's effects. Whatever can be slow or hang runs on another thread, and the
//! rest runs inline, because a handoff would add to a lone item's latency.

use super::JobDriver;
use super::operations::{Completion, JobStorage};
use super::report::log_notification;
use crate::executor::{RunInput, RunRequest};
use crate::job::admission::JobErrorKind;
use crate::job::protocol::{Effect, JobEvent, Notification, ScanReport, ScanRequest};
use crate::job::thread_pool::spawn_task;
use crate::model::{Changes, Failure, Input, Item, RunId, StateChanges};
use crate::source::{Delivery, Source, TakeOrder};
use crate::util::cancellation::CancellationToken;
use crate::util::poll_set::ReadySet;
use anyhow::{Context, Result};
use std::sync::Arc;

/// More items than this are finalized on another thread, while the next command is started.
const MAX_INLINE_ITEMS: usize = 8;

/// Where an operation runs.
#[derive(Clone, Copy, PartialEq)]
enum Placement {
    Inline,
    Background,
}

impl Placement {
    fn inline_if(is_quick: bool) -> Self {
        if is_quick {
            Self::Inline
        } else {
            Self::Background
        }
    }
}

impl JobDriver {
    pub(super) fn execute_effect(&mut self, effect: Effect) {
        let storage = self.storage.clone();
        let store = &storage.store;
        let is_local = !store.may_block();
        match effect {
            Effect::Commit(changes) => _ = self.commit_changes(changes),
            Effect::LoadPage(request) => {
                let page = storage.load_page(request).map_err(Failure::from);
                self.send_event(JobEvent::PageLoaded(request, page));
            }
            Effect::LoadSummary => {
                let summary = storage.load_summary().map_err(Failure::from);
                self.send_event(JobEvent::SummaryLoaded(summary));
            }
            Effect::Scan(_) | Effect::Take { .. } | Effect::TakeAhead { .. }
                if self.source.is_none() =>
            {
                self.postponed_source_effect = Some(effect);
            }
            Effect::Scan(request) => self.start_scan(request),
            Effect::Take { count, order } => self.run_source_operation(false, move |_, source| {
                let mut state = StateChanges::new();
                let items = source.take_items(count, order, &mut state);
                Some(JobEvent::Taken(items, state))
            }),
            Effect::TakeAhead {
                run_size,
                run_count,
            } => self.run_source_operation(true, move |_, source| {
                let (mut items, mut state) = (Vec::new(), StateChanges::new());
                for _ in 0..run_count {
                    let mut run = source.take_items(run_size, TakeOrder::Oldest, &mut state);
                    if run.is_empty() {
                        break;
                    }
                    items.append(&mut run);
                }
                Some(JobEvent::Taken(items, state))
            }),
            Effect::CheckStorage => self.run_operation(Placement::inline_if(is_local), |storage| {
                JobEvent::StorageChecked(storage.check_storage().map_err(Failure::from))
            }),
            Effect::RecoverClaims => {
                let is_quick = is_local && !self.machine.has_own_runs();
                self.run_operation(Placement::inline_if(is_quick), |storage| {
                    let result = storage.recover_claims();
                    JobEvent::ClaimsRecovered(
                        result
                            .map_err(|error| storage.diagnose_error(JobErrorKind::Recovery, error)),
                    )
                });
            }
            Effect::Prepare {
                items,
                checks_program,
            } => {
                let is_quick = is_local && store.is_quick_to_prepare(&items);
                self.run_operation(Placement::inline_if(is_quick), move |storage| {
                    storage.prepare_run(items, checks_program)
                });
            }
            Effect::Submit { run, items } => {
                self.publish_before_start();
                let result = self.submit_run(run, items).map_err(Failure::from);
                self.send_event(JobEvent::Submitted(run, result));
                self.forward_executor_events();
            }
            Effect::Reattach { runs, workers } => self.executor.reattach_runs(runs, &workers),
            Effect::ReleaseRun(run) => self.executor.release_run(run),
            Effect::Finalize { lane, requests } => {
                let item_count: usize = requests.iter().map(|request| request.items.len()).sum();
                let is_quick = is_local
                    && item_count <= MAX_INLINE_ITEMS
                    && requests
                        .iter()
                        .all(|request| store.is_quick_to_finalize(request));
                self.run_operation(Placement::inline_if(is_quick), move |storage| {
                    storage.finalize_runs(lane, requests)
                });
            }
            Effect::ReleaseClaims(items) => {
                self.run_operation(Placement::Background, |storage| {
                    storage.release_claims(items)
                });
            }
            Effect::CancelScan => {
                if let Some(cancellation) = &self.scan_cancellation {
                    cancellation.cancel();
                }
            }
            Effect::BeginShutdown => self.shut_down_executor(),
            Effect::CancelRuns => {
                self.executor.cancel_runs();
                self.hooks.cancel_hooks();
            }
            Effect::Respond(requests) => {
                for request in requests {
                    self.due_replies.extend(self.wake_replies.remove(&request));
                }
            }
            Effect::Notify(notification) => {
                let has_cycle_ended = matches!(notification, Notification::CycleEnded { .. });
                log_notification(&storage.context.log, &storage.context.job, notification);
                if has_cycle_ended {
                    self.run_task(Placement::inline_if(is_local), |storage| {
                        storage.store.release_resources();
                        Completion::default()
                    });
                }
            }
        }
    }

    pub(super) fn commit_changes(&mut self, changes: Box<Changes>) -> Result<(), Failure> {
        let context = &self.storage.context;
        if let Err(error) = context.ledger.commit(context.job_id, &changes) {
            let error = Failure::from(error);
            self.send_event(JobEvent::CommitFailed(changes, error.clone()));
            return Err(error);
        }
        if !changes.hooks.is_empty() {
            self.hooks.add_pending(changes.hooks.len());
        }
        self.send_event(JobEvent::Committed);
        Ok(())
    }

    fn submit_run(&mut self, run: RunId, items: Vec<Item>) -> Result<()> {
        let output_directory = items.iter().find_map(|item| item.output_directory.clone());
        let output_directory = output_directory.context("the run has no output directory")?;
        let mut inputs = Vec::with_capacity(items.len());
        for item in items {
            let payload = match item.input {
                Input::Inline { has_payload: true } => {
                    self.storage.context.ledger.get_payload(item.seq)?
                }
                _ => None,
            };
            inputs.push(RunInput { item, payload });
        }
        let request = RunRequest {
            run,
            inputs,
            output_directory,
        };
        self.executor.submit_run(request, &mut self.executor_events)
    }

    pub(super) fn shut_down_executor(&mut self) {
        if !std::mem::replace(&mut self.is_executor_shut_down, true) {
            self.executor.begin_shutdown();
        }
    }

    fn start_scan(&mut self, request: ScanRequest) {
        let cancellation = match CancellationToken::new().context("cannot start a scan") {
            Ok(cancellation) => Arc::new(cancellation),
            Err(error) => {
                return self.send_event(JobEvent::ScanEnded(ScanReport {
                    error: Some((JobErrorKind::Source, error.into())),
                    ..ScanReport::default()
                }));
            }
        };
        self.scan_cancellation = Some(cancellation.clone());
        let is_slow = self.policy.delivery != Delivery::Ticks;
        self.run_source_operation(is_slow, move |storage, source| {
            Some(JobEvent::ScanEnded(storage.scan_source(
                source,
                request,
                &cancellation,
            )))
        });
    }

    pub(super) fn handle_source_events(&mut self, ready: &ReadySet) {
        let ready = ready.clone();
        self.run_source_operation(false, move |_, source| {
            source.handle_events(&ready);
            None
        });
    }

    /// Lends the source to `operation`.
    fn run_source_operation(
        &mut self,
        is_slow: bool,
        operation: impl FnOnce(&JobStorage, &mut dyn Source) -> Option<JobEvent> + Send + 'static,
    ) {
        let Some(mut source) = self.source.take() else {
            return;
        };
        let placement = Placement::inline_if(!is_slow && !source.may_block());
        self.run_task(placement, move |storage| Completion {
            event: operation(storage, &mut *source),
            source: Some(source),
        });
    }

    fn run_operation(
        &mut self,
        placement: Placement,
        operation: impl FnOnce(&JobStorage) -> JobEvent + Send + 'static,
    ) {
        self.run_task(placement, move |storage| Completion {
            event: Some(operation(storage)),
            source: None,
        });
    }

    fn run_task(
        &mut self,
        placement: Placement,
        task: impl FnOnce(&JobStorage) -> Completion + Send + 'static,
    ) {
        if placement == Placement::Inline {
            let completion = task(&self.storage);
            return self.handle_completion(completion);
        }
        let (storage, handle) = (self.storage.clone(), self.handle.clone());
        self.background_task_count += 1;
        let spawned = spawn_task(Box::new(move || {
            let completion = task(&storage);
            // The driver, and not this thread, must be the last to hold the store and its lock.
            drop(storage);
            handle.push_message(|inbox| inbox.completions.push(completion));
        }));
        if let Err(task) = spawned {
            task();
        }
    }

    pub(super) fn handle_completion(&mut self, completion: Completion) {
        if completion.source.is_some() {
            self.source = completion.source;
        }
        // A store can hand a file back to its source, so any operation can change this.
        if let Some(source) = &self.source {
            self.send_event(JobEvent::SourceChanged(source.get_status()));
        }
        if let Some(event) = completion.event {
            if matches!(event, JobEvent::ScanEnded(_)) {
                self.scan_cancellation = None;
            }
            self.send_event(event);
        }
        self.report_store_state();
        if self.source.is_some()
            && let Some(effect) = self.postponed_source_effect.take()
        {
            self.execute_effect(effect);
        }
    }
}
