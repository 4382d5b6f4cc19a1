//! The peers of the poller's sockets: a service manager, and HTTP clients on loopback.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use cucumber::gherkin::Step;
use cucumber::{given, then, when};

use daemon_check::World;
use daemon_check::check::{ensure, wait_until};

#[given(
    regex = r#"^a service manager that listens on (a path|an abstract) socket and writes to "([^"]+)"$"#
)]
fn start_service_manager(world: &mut World, kind: String, file: String) {
    // The scenario's directory makes an abstract name unique too.
    let name = world.resolve_path("notify").display().to_string();
    let (address, variable) = match kind.as_str() {
        "a path" => (SocketAddr::from_pathname(&name), name),
        _ => (SocketAddr::from_abstract_name(&name), format!("@{name}")),
    };
    let socket = UnixDatagram::bind_addr(&address.expect("a short name")).expect("a free name");
    let mut file = std::fs::File::create(world.resolve_path(file)).expect("the root is writable");
    world.env.insert("NOTIFY_SOCKET".into(), variable);
    std::thread::spawn(move || {
        let mut message = [0; 4096];
        while let Ok(length) = socket.recv(&mut message) {
            file.write_all(&[&message[..length], b"\n"].concat())
                .expect("the root is writable");
        }
    });
}

/// Sets `PORT` and `URL`. It does not wait: a daemon that is ready must be listening.
#[given(regex = r"^a daemon that listens on a free port(?:, with `(.*)`)?$")]
fn start_listening_daemon(world: &mut World, flags: String) {
    world.run_successfully(&format!("poll start --daemon --listen 0 {flags}"));
    let log = world.read_file(".poll/logs/poller.out");
    let port = log
        .lines()
        .find_map(|line| line.split_once("listening on http://127.0.0.1:"));
    let (_, port) =
        port.unwrap_or_else(|| daemon_check::check::fail("a loopback port in the log", &log));
    world.env.insert("PORT".into(), port.into());
    world
        .env
        .insert("URL".into(), format!("http://127.0.0.1:{port}"));
}

/// Each row has curl's flags followed by a path, and then the status code.
#[then("these requests get these status codes:")]
fn assert_status_codes(world: &mut World, step: &Step) {
    for row in &step.table.as_ref().expect("this step needs a table").rows {
        let (flags, path) = row[0].rsplit_once(' ').unwrap_or(("", &row[0]));
        let result = world.run_command(&format!(
            "curl -sS -w '%{{http_code}}' {flags} \"$URL{path}\""
        ));
        ensure(
            result.get_stdout().ends_with(&row[1]),
            format!("status {}", row[1]),
            result,
        );
    }
}

#[derive(Default)]
struct Clients(Vec<TcpStream>);

#[when(regex = r"^(\d+) clients begin a request and never finish it$")]
fn start_slow_clients(world: &mut World, count: usize) {
    for _ in 0..count {
        let mut client = TcpStream::connect(format!("127.0.0.1:{}", world.env["PORT"]))
            .expect("the poller listens");
        client
            .write_all(b"GET /status HTTP/1.1\r\nSlow: ")
            .expect("a new connection has room");
        world.get_state::<Clients>().0.push(client);
    }
}

#[then(regex = r#"^the last of them receives status "(\d+)", although it keeps sending$"#)]
fn assert_client_times_out(world: &mut World, code: String) {
    let mut client = world.get_state::<Clients>().0.pop().expect("a slow client");
    client.set_nonblocking(true).expect("an open socket");
    let mut response = [0; 12];
    wait_until("a response", || {
        client
            .write_all(b"x")
            .and_then(|()| client.read(&mut response))
            .map_err(|error| error.to_string())
    });
    let response = String::from_utf8_lossy(&response);
    ensure(
        response.ends_with(&code),
        format!("status {code}"),
        &response,
    );
}
