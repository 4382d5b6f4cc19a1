//! The control socket: one JSON request and one JSON response. Only the poller's user can connect.

use crate::model::{JobId, JobUpdate};
use crate::state::paths::StatePaths;
use crate::util::text::PathContext;
use anyhow::{Context, Result, anyhow, bail};
use rustix::fs::{Mode, OFlags};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

/// Large enough for the sequence numbers of several million items.
const MAX_REQUEST_BYTES: u64 = 64 << 20;
const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// The limit of `sun_path` is 107 bytes.
const MAX_DIRECT_PATH_BYTES: usize = 100;

/// What a subcommand or an HTTP request asks of the poller.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Request {
    /// Scans now.
    Wake {
        /// Whether the response waits for the end of the cycles.
        wait: bool,
        /// Only the jobs that read this `OWNER/REPO`.
        repo: Option<String>,
        /// Only these jobs; all if it is empty. An unknown name is an error.
        #[serde(default)]
        jobs: Vec<String>,
    },
    /// Reopens the logs and rereads the config.
    Reload,
    /// Changes the ledger. The response follows the commits and a new heartbeat.
    Update {
        /// What to apply.
        updates: Vec<(JobId, JobUpdate)>,
        /// Whether the response also waits until the jobs have no running items.
        wait: bool,
    },
}

/// The poller's reply: an error is one line for the user.
pub type Response = Result<(), String>;

/// Calls `action` with a path of the socket that fits in `sun_path`.
fn with_short_path<T>(
    paths: &StatePaths,
    action: impl FnOnce(&Path) -> io::Result<T>,
) -> io::Result<T> {
    if paths.socket.as_os_str().len() < MAX_DIRECT_PATH_BYTES {
        return action(&paths.socket);
    }
    let root = rustix::fs::open(&paths.root, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let name = paths.socket.file_name().unwrap_or_default();
    action(&Path::new(&format!("/proc/self/fd/{}", root.as_raw_fd())).join(name))
}

/// Binds the socket. The caller holds the lock, so an existing socket is a dead poller's.
pub fn bind_listener(paths: &StatePaths) -> Result<UnixListener> {
    let _ = std::fs::remove_file(&paths.socket);
    let bind = |path: &Path| {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        // `bind` gives the file this mode, so it is never open to others.
        rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
        rustix::net::bind(&socket, &SocketAddrUnix::new(path)?)?;
        rustix::net::listen(&socket, 128)?;
        Ok(socket.into())
    };
    with_short_path(paths, bind).with_path_context(
        "create",
        &paths.socket,
        "choose a local --state-root",
    )
}

/// Reads one request from `stream`, and writes the response that `handle_request` gives.
pub fn serve_connection(
    mut stream: UnixStream,
    handle_request: impl FnOnce(Request) -> Response,
) -> io::Result<()> {
    stream.set_read_timeout(Some(READ_TIMEOUT))?;
    let mut line = String::new();
    BufReader::new((&stream).take(MAX_REQUEST_BYTES)).read_line(&mut line)?;
    let response = match serde_json::from_str(&line) {
        Ok(request) => handle_request(request),
        Err(error) => Err(error.to_string()),
    };
    stream.write_all(&serde_json::to_vec(&response)?)
}

/// Sends `request` and waits for the response. After `timeout` it fails, and the poller may still
/// carry the request out.
pub fn send_request(
    paths: &StatePaths,
    request: &Request,
    timeout: Option<Duration>,
) -> Result<()> {
    let mut stream = with_short_path(paths, |path| UnixStream::connect(path)).with_path_context(
        "reach the poller at",
        &paths.socket,
        "run this as the poller's user, once it has started",
    )?;
    stream.set_read_timeout(timeout)?;
    stream.set_write_timeout(timeout)?;
    stream.write_all(format!("{}\n", serde_json::to_string(request)?).as_bytes())?;
    let response = serde_json::from_reader::<_, Response>(BufReader::new(stream));
    if let Err(error) = &response
        && error.io_error_kind() == Some(ErrorKind::WouldBlock)
    {
        bail!("the poller has not responded yet; it has the request, see `poll status`");
    }
    let response = response
        .ok()
        .context("the poller stopped before it responded")?;
    response.map_err(|message| anyhow!(message))
}
