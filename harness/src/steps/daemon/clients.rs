//! TCP clients of `$PORT`.

use std::net::{Ipv4Addr, SocketAddr, TcpStream};

use cucumber::{given, then, when};
use nix::sys::socket::{setsockopt, sockopt::Linger};

use crate::check::{abort_as_not_applicable, get_wait_timeout, wait_until};
use crate::kernel;
use crate::world::World;

#[derive(Default)]
struct Client(Option<TcpStream>);

fn connect_to_daemon(world: &World) -> std::io::Result<TcpStream> {
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, world.reservation.port));
    TcpStream::connect_timeout(&address, get_wait_timeout())
}

#[given("a client is connected to the daemon's port")]
fn connect_client(world: &mut World) {
    let stream = connect_to_daemon(world).unwrap_or_else(|_| {
        abort_as_not_applicable("the daemon does not listen on 127.0.0.1:$PORT")
    });
    world.get_state::<Client>().0 = Some(stream);
    kernel::wait_until_idle(kernel::list_scenario_processes);
}

#[when("the client resets its connection")]
fn reset_connection(world: &mut World) {
    let stream = world
        .get_state::<Client>()
        .0
        .take()
        .expect("a client is connected");
    setsockopt(
        &stream,
        Linger,
        &libc::linger {
            l_onoff: 1,
            l_linger: 0,
        },
    )
    .expect("the socket is open");
}

#[then("the daemon's port accepts a connection")]
fn assert_port_accepts(world: &mut World) {
    wait_until("127.0.0.1:$PORT to accept a connection", || {
        connect_to_daemon(world).map_err(|error| error.to_string())
    });
}
