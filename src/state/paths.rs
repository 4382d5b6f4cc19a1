//! Every path that a poller generates, declared once with its purpose.

use crate::config::Paths;
use crate::fs::mount::MountKind;
use crate::util::text::{PathContext, escape_for_display};
use anyhow::{Result, ensure};
use std::io::Write;
use std::path::{Path, PathBuf};

struct GeneratedPath {
    path: &'static str,
    reason: &'static str,
}

impl GeneratedPath {
    const fn new(path: &'static str, reason: &'static str) -> Self {
        Self { path, reason }
    }
}

const PIDFILE: GeneratedPath =
    GeneratedPath::new("poll.pid", "The pid, and the lock that proves life");
const HEARTBEAT: GeneratedPath = GeneratedPath::new(
    "poll-status.json",
    "The heartbeat, read by status and health",
);
const PRIVATE_HEARTBEAT: GeneratedPath = GeneratedPath::new(
    "poll-status.json.private",
    "Its messages with listed lines or command output, for the owner",
);
const LOG: GeneratedPath = GeneratedPath::new("logs/poller.out", "A daemon's log");
const EVENTS: GeneratedPath =
    GeneratedPath::new("logs/events.jsonl", "The event log, for programs");
const LEDGER: GeneratedPath =
    GeneratedPath::new("ledger.db", "Items, their attempts, and what has been seen");
const WAL: GeneratedPath = GeneratedPath::new("ledger.db-wal", "The ledger's latest changes");
const SHM: GeneratedPath = GeneratedPath::new("ledger.db-shm", "SQLite's index of those changes");
const RESERVE: GeneratedPath = GeneratedPath::new(
    "ledger.db-reserve",
    "Space for recording results when the disk is full",
);
const SOCKET: GeneratedPath =
    GeneratedPath::new("control.sock", "Carries the requests of subcommands");
const WORK: GeneratedPath = GeneratedPath::new(
    "work/",
    "Results of attempts in progress, where no file is claimed",
);
const IGNORE: GeneratedPath = GeneratedPath::new(".gitignore", "Keeps all of this out of git");
const GENERATED: [GeneratedPath; 12] = [
    PIDFILE,
    HEARTBEAT,
    PRIVATE_HEARTBEAT,
    LOG,
    EVENTS,
    LEDGER,
    WAL,
    SHM,
    RESERVE,
    SOCKET,
    WORK,
    IGNORE,
];

/// The paths of one poller's files.
#[derive(Clone, Debug, PartialEq)]
pub struct StatePaths {
    /// The state root.
    pub root: PathBuf,
    /// The pidfile, which carries the lock.
    pub pidfile: PathBuf,
    /// The heartbeat.
    pub heartbeat: PathBuf,
    /// The messages of the heartbeat that only the poller's user may read.
    pub private_heartbeat: PathBuf,
    /// A daemon's log.
    pub log: PathBuf,
    /// The event log.
    pub events: PathBuf,
    /// The ledger.
    pub ledger: PathBuf,
    /// The control socket.
    pub socket: PathBuf,
    /// The parent of the output directories of jobs that claim no files.
    pub work_directory: PathBuf,
}

impl StatePaths {
    /// Returns the default paths below the state root `root`.
    pub fn in_root(root: impl Into<PathBuf>) -> Self {
        Self::new(&Paths {
            root: root.into(),
            ..Paths::default()
        })
    }

    pub(crate) fn new(paths: &Paths) -> Self {
        let get_default = |file: GeneratedPath| paths.root.join(file.path);
        let get_path =
            |given: &Option<PathBuf>, file| given.clone().unwrap_or_else(|| get_default(file));
        Self {
            root: paths.root.clone(),
            pidfile: get_path(&paths.pidfile, PIDFILE),
            heartbeat: get_path(&paths.status_file, HEARTBEAT),
            private_heartbeat: get_default(PRIVATE_HEARTBEAT),
            log: get_path(&paths.logfile, LOG),
            events: get_default(EVENTS),
            ledger: get_default(LEDGER),
            socket: get_default(SOCKET),
            work_directory: get_default(WORK),
        }
    }

    /// Creates the state root, and refuses one that is not local and writable.
    pub(crate) fn create(&self) -> Result<()> {
        const HINT: &str = "choose a writable directory with --state-root";
        std::fs::create_dir_all(&self.root).with_path_context(
            "create the state root",
            &self.root,
            HINT,
        )?;
        let mount = MountKind::from_path(&self.root).with_path_context(
            "use the state root",
            &self.root,
            HINT,
        )?;
        ensure!(
            mount != MountKind::Network,
            "the state root {} is on a network filesystem, where locks and SQLite are unsafe; choose a local one with --state-root",
            escape_for_display(&self.root)
        );
        rustix::fs::access(&self.root, rustix::fs::Access::WRITE_OK).with_path_context(
            "write to the state root",
            &self.root,
            HINT,
        )?;
        for file in [&self.pidfile, &self.heartbeat] {
            // An error is reported when the file is written.
            let _ = std::fs::create_dir_all(file.parent().unwrap_or(Path::new("")));
        }
        // It names each path, so a root that is shared with other files hides none of them.
        if let Ok(mut ignore) = std::fs::File::create_new(self.root.join(IGNORE.path)) {
            let entries = GENERATED
                .map(|file| format!("# {}\n/{}*\n", file.reason, file.path.trim_end_matches('/')));
            let _ = ignore.write_all(entries.concat().as_bytes());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn manual_lists_exactly_the_generated_paths() {
        let manual = include_str!("../../docs/state.md");
        let table = manual
            .lines()
            .skip_while(|line| !line.starts_with("| Path in the root"))
            .skip(2);
        let documented: Vec<_> = table
            .take_while(|row| row.starts_with('|'))
            .map(|row| {
                row.split('|')
                    .skip(1)
                    .take(2)
                    .map(|cell| cell.trim_matches([' ', '`']))
                    .collect::<Vec<_>>()
            })
            .collect();
        assert_eq!(
            documented,
            GENERATED.map(|file| vec![file.path, file.reason])
        );
    }
}
