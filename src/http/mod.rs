//! The `--listen` server. Each request runs on its own thread and only sends messages to the
//! poller, so it cannot delay a job. Threads, memory and time per request are bounded.

mod access;
mod payload;
mod response;
mod routes;
mod webhook;
mod wire;

use crate::config::http::{Address, Http};
use crate::control::StatePaths;
use crate::supervisor::PollerHandle;
use crate::util::text::PathContext;
use anyhow::Result;
use routes::Router;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use webhook::WebhookSecret;

const MAX_CONNECTIONS: usize = 16;
/// At [`MAX_CONNECTIONS`], a new connection evicts one of at least this age, so that slow clients
/// cannot starve others.
const EVICTION_AGE: Duration = Duration::from_millis(500);
/// Delay after `accept` fails, typically with `EMFILE`.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(500);
/// Interval at which the accept loop checks for a free slot while there is none.
const SLOT_POLL_INTERVAL: Duration = Duration::from_millis(2);

struct OpenConnection {
    stream: Weak<TcpStream>,
    accepted_at: Instant,
}

/// Checks that [`start`] would succeed. `port_in_use` is the port of a running poller that is
/// about to be replaced; that port is not bound.
pub fn check(settings: &Http, port_in_use: Option<u16>) -> Result<()> {
    if let Some(address) = settings.listen
        && Some(address.0.port()) != port_in_use
    {
        bind_listener(address)?;
    }
    WebhookSecret::load(settings).map(drop)
}

/// Starts the server and returns its port. Returns `None` if `settings.listen` is not set.
pub fn start(settings: &Http, paths: StatePaths, poller: PollerHandle) -> Result<Option<u16>> {
    let Some(address) = settings.listen else {
        return Ok(None);
    };
    let secret = WebhookSecret::load(settings)?;
    let listener = bind_listener(address)?;
    let bound_address = listener.local_addr()?;
    poller.log_message(format_args!("listening on http://{bound_address}"));
    let router = Arc::new(Router {
        poller,
        paths,
        secret,
        public_hosts: settings.public_host.clone(),
    });
    std::thread::Builder::new()
        .name("http".into())
        .spawn(move || run_accept_loop(&listener, &router))?;
    Ok(Some(bound_address.port()))
}

fn bind_listener(address: Address) -> Result<TcpListener> {
    TcpListener::bind(address.0).with_path_context(
        "listen on",
        address.to_string(),
        "choose another --listen",
    )
}

fn run_accept_loop(listener: &TcpListener, router: &Arc<Router>) {
    let mut connections = Vec::new();
    loop {
        let Ok((stream, peer)) = listener.accept() else {
            std::thread::sleep(ACCEPT_RETRY_DELAY);
            continue;
        };
        wait_for_free_slot(&mut connections);
        let (stream, router) = (Arc::new(stream), router.clone());
        connections.push(OpenConnection {
            stream: Arc::downgrade(&stream),
            accepted_at: Instant::now(),
        });
        let serve = move || {
            wire::serve_connection(&stream, |request| router.handle_request(request, peer.ip()))
        };
        // If no thread can be created, the connection is closed.
        let _ = std::thread::Builder::new().name("http".into()).spawn(serve);
    }
}

/// `connections` is sorted oldest first.
fn wait_for_free_slot(connections: &mut Vec<OpenConnection>) {
    loop {
        connections.retain(|connection| connection.stream.strong_count() > 0);
        if connections.len() < MAX_CONNECTIONS {
            return;
        }
        let oldest = &connections[0];
        if oldest.accepted_at.elapsed() > EVICTION_AGE
            && let Some(stream) = oldest.stream.upgrade()
        {
            let _ = stream.shutdown(Shutdown::Both);
        }
        std::thread::sleep(SLOT_POLL_INTERVAL);
    }
}
