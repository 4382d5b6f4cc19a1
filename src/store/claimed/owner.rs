//! The owner record, `.working/owner`. On a share a lock may not reach other hosts, and may be
//! dropped without notice, so the owner also rewrites this record at a fixed interval. An observer
//! measures on its own clock for how long the record has not changed.

use crate::fs::dir::Dir;
use crate::state::paths::StatePaths;
use crate::store::mounts::BOOT_ID;
use crate::util::clock::BootInstant;
use crate::util::text::{PathContext, escape_for_display, format_duration};
use crate::util::{compute_fingerprint, generate_random, lock_mutex};
use anyhow::{Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

const RECORD_NAME: &str = "owner";

/// Every record is padded to this length, so a cached file size cannot truncate one.
const RECORD_BYTES: usize = 512;

const RENEWAL_INTERVAL: Duration = Duration::from_secs(2);

/// The time without a renewal after which the owner starts nothing.
const OWNERSHIP_TIMEOUT: Duration = Duration::from_secs(10);

/// The time for which a record must be unchanged before another poller replaces it.
const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(30);

/// How long a start observes a record. A live owner renews it at least twice meanwhile.
const OBSERVATION_TIME: Duration = Duration::from_secs(5);

const OBSERVATION_INTERVAL: Duration = Duration::from_millis(200);

/// Who claims from a directory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct OwnerRecord {
    host: String,
    pid: i32,
    /// The fingerprint of the machine id and the host name.
    machine: u64,
    /// The fingerprint of the boot id.
    boot: u64,
    pid_namespace: u64,
    /// The start time of `pid`, in clock ticks after boot.
    start_time: u64,
    /// Identifies the state root, which only one poller can have locked.
    state_root: u64,
    /// Identifies one period of ownership.
    token: u64,
    renewal_count: u64,
}

/// What is known about the poller that wrote a record.
#[derive(PartialEq)]
enum Liveness {
    Alive,
    Dead,
    Unknown,
}

fn get_start_time(pid: i32) -> Option<u64> {
    let stat = procfs::process::Process::new(pid).ok()?.stat().ok()?;
    (stat.state != 'Z').then_some(stat.starttime)
}

impl OwnerRecord {
    fn describe_self(paths: &StatePaths) -> Self {
        let host = nix::unistd::gethostname().unwrap_or_default();
        let machine_id = std::fs::read("/etc/machine-id").unwrap_or_default();
        let root = std::fs::metadata(&paths.root).map(|metadata| [metadata.dev(), metadata.ino()]);
        let pid = std::process::id() as i32;
        Self {
            host: escape_for_display(&host),
            pid,
            machine: compute_fingerprint(&[&machine_id, host.as_bytes()]),
            boot: *BOOT_ID,
            pid_namespace: std::fs::metadata("/proc/self/ns/pid")
                .map_or(0, |metadata| metadata.ino()),
            start_time: get_start_time(pid).unwrap_or_default(),
            state_root: compute_fingerprint(&[root
                .unwrap_or_default()
                .map(u64::to_le_bytes)
                .as_flattened()]),
            token: generate_random(),
            renewal_count: 0,
        }
    }

    fn parse(content: &[u8]) -> Option<Self> {
        serde_json::from_slice(content).ok()
    }

    fn encode(&self) -> Vec<u8> {
        let json = serde_json::to_string(self).expect("every field has a JSON representation");
        format!("{json:RECORD_BYTES$}").into_bytes()
    }

    fn get_liveness(&self, observer: &Self) -> Liveness {
        if self.boot != observer.boot {
            // A record from an earlier boot of this machine.
            return if self.machine == observer.machine {
                Liveness::Dead
            } else {
                Liveness::Unknown
            };
        }
        if self.state_root == observer.state_root {
            return Liveness::Dead;
        }
        if self.pid_namespace != observer.pid_namespace {
            return Liveness::Unknown;
        }
        match get_start_time(self.pid) {
            Some(start_time) if start_time == self.start_time => Liveness::Alive,
            _ => Liveness::Dead,
        }
    }
}

fn format_owner(content: &[u8]) -> String {
    match OwnerRecord::parse(content) {
        Some(record) => format!(
            " (pid {} on {})",
            record.pid,
            escape_for_display(&record.host)
        ),
        None => String::new(),
    }
}

/// Returns the error for a `directory` from which another poller claims, with the name of that
/// poller if `working` has an owner record.
pub fn describe_refusal(working: &Dir, directory: &Path) -> anyhow::Error {
    let content = working.read_file(RECORD_NAME.as_ref()).ok().flatten();
    anyhow!(
        "another poller is already claiming from {}{}; stop it, or add this job to its config",
        escape_for_display(directory),
        format_owner(&content.unwrap_or_default())
    )
}

/// Removes a record whose owner is known to be gone.
pub fn remove_record(working: &Dir) -> std::io::Result<()> {
    working.remove_tree(RECORD_NAME.as_ref())
}

/// The error while a record has been observed for too short a time to be replaced.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TakeoverPending(String);

/// What one job has seen of another poller's record.
#[derive(Default)]
pub struct OwnerObserver {
    /// The record, and since when it has been unchanged.
    unchanged: Option<(Vec<u8>, BootInstant)>,
    /// Whether the record has been seen to change, so that a later check need not wait for that.
    has_seen_renewal: bool,
}

impl OwnerObserver {
    /// Succeeds if `working` has no live owner. Observes an unknown owner for a few seconds or, if
    /// it `waits_for_takeover`, until that is decided.
    pub fn check_unowned(
        &mut self,
        working: &Dir,
        directory: &Path,
        paths: &StatePaths,
        waits_for_takeover: bool,
    ) -> Result<()> {
        let observer = OwnerRecord::describe_self(paths);
        loop {
            let content = working.read_file(RECORD_NAME.as_ref()).with_path_context(
                "read the owner record in",
                &working.path,
                "check its mode and its mount",
            )?;
            let Some(content) = content else {
                return Ok(());
            };
            let record = OwnerRecord::parse(&content);
            let liveness =
                record.map_or(Liveness::Unknown, |record| record.get_liveness(&observer));
            if liveness == Liveness::Dead {
                return Ok(());
            }
            let now = BootInstant::now();
            let (previous, since) = self.unchanged.get_or_insert_with(|| (content.clone(), now));
            if liveness == Liveness::Alive || *previous != content {
                self.unchanged = Some((content, now));
                self.has_seen_renewal = true;
                return Err(describe_refusal(working, directory));
            }
            let unchanged_time = now.saturating_duration_since(*since);
            if unchanged_time >= TAKEOVER_TIMEOUT {
                return Ok(());
            }
            if unchanged_time >= OBSERVATION_TIME && !waits_for_takeover {
                bail!(TakeoverPending(format!(
                    "another poller{} has stopped renewing its ownership of {}; this job takes over after {}",
                    format_owner(&content),
                    escape_for_display(directory),
                    format_duration(TAKEOVER_TIMEOUT)
                )));
            }
            if self.has_seen_renewal && unchanged_time < OBSERVATION_TIME {
                return Err(describe_refusal(working, directory));
            }
            std::thread::sleep(OBSERVATION_INTERVAL);
        }
    }
}

#[derive(Clone, Copy)]
enum RenewalState {
    /// When the last successful renewal began.
    RenewedAt(BootInstant),
    /// Another poller has replaced the record.
    Replaced,
}

/// This poller's ownership of a directory. A thread renews the record until this is dropped.
pub struct Ownership {
    state: Arc<Mutex<RenewalState>>,
    stop_sender: mpsc::Sender<()>,
    /// Disconnects when the thread has removed the record.
    exit_receiver: Mutex<mpsc::Receiver<()>>,
}

impl Ownership {
    /// Writes this poller's record. The caller has checked that `working` has no live owner.
    pub fn acquire(working: &Dir, directory: &Path, paths: &StatePaths) -> Result<Self> {
        let mut renewer = Renewer {
            working: working.open_subdirectory("")?,
            record: OwnerRecord::describe_self(paths),
            can_overwrite: true,
        };
        let started_at = BootInstant::now();
        renewer.write_record().with_path_context(
            "write the owner record in",
            &working.path,
            "check its mode and free space",
        )?;
        // Of two pollers that start together, only the last to write finds its own record.
        std::thread::sleep(Duration::from_millis(50));
        if renewer.is_replaced()? {
            return Err(describe_refusal(working, directory));
        }
        let state = Arc::new(Mutex::new(RenewalState::RenewedAt(started_at)));
        let (stop_sender, stop_receiver) = mpsc::channel();
        let (exit_sender, exit_receiver) = mpsc::channel();
        let shared_state = state.clone();
        std::thread::Builder::new()
            .name("owner".into())
            .spawn(move || {
                renewer.renew_until_stopped(&shared_state, &stop_receiver);
                drop(exit_sender);
            })?;
        Ok(Self {
            state,
            stop_sender,
            exit_receiver: Mutex::new(exit_receiver),
        })
    }

    /// Returns true if another poller has taken over.
    pub fn is_replaced(&self) -> bool {
        matches!(*lock_mutex(&self.state), RenewalState::Replaced)
    }

    /// Fails unless the record was renewed recently. Does no I/O.
    pub fn check_current(&self, directory: &Path) -> Result<()> {
        let RenewalState::RenewedAt(renewed_at) = *lock_mutex(&self.state) else {
            bail!(
                "another poller has taken over {}; stop one of the two",
                escape_for_display(directory)
            );
        };
        ensure!(
            BootInstant::now() < renewed_at + OWNERSHIP_TIMEOUT,
            "cannot renew the owner record of {} for more than {}; check its mount and free space",
            escape_for_display(directory),
            format_duration(OWNERSHIP_TIMEOUT)
        );
        Ok(())
    }
}

impl Drop for Ownership {
    fn drop(&mut self) {
        let _ = self.stop_sender.send(());
        // The server may be unreachable.
        let _ = lock_mutex(&self.exit_receiver).recv_timeout(Duration::from_secs(1));
    }
}

struct Renewer {
    working: Dir,
    record: OwnerRecord,
    /// False on a filesystem that can only write a file anew, as rclone without its cache.
    can_overwrite: bool,
}

impl Renewer {
    fn write_record(&mut self) -> std::io::Result<()> {
        self.record.renewal_count += 1;
        let (name, content) = (RECORD_NAME.as_ref(), self.record.encode());
        if self.can_overwrite {
            match self.working.overwrite_file(name, &content) {
                Ok(file) => return file.sync_data(),
                Err(error) => self.can_overwrite = error.kind() == std::io::ErrorKind::NotFound,
            }
        }
        self.working.write_file(name, &content)?.sync_data()
    }

    fn is_replaced(&self) -> std::io::Result<bool> {
        let content = self.working.read_file(RECORD_NAME.as_ref())?;
        let record = content.and_then(|content| OwnerRecord::parse(&content));
        Ok(record.is_some_and(|record| record.token != self.record.token))
    }

    fn renew_until_stopped(&mut self, state: &Mutex<RenewalState>, stop: &mpsc::Receiver<()>) {
        while stop.recv_timeout(RENEWAL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            let started_at = BootInstant::now();
            match self.is_replaced() {
                Ok(true) => return *lock_mutex(state) = RenewalState::Replaced,
                Ok(false) if self.write_record().is_ok() => {
                    *lock_mutex(state) = RenewalState::RenewedAt(started_at);
                }
                _ => {}
            }
        }
        if matches!(self.is_replaced(), Ok(false)) {
            let _ = remove_record(&self.working);
        }
    }
}
