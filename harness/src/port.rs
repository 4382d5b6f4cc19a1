//! Allocates `$PORT`.

use std::hash::{BuildHasher, RandomState};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use nix::sys::socket::{AddressFamily, SockFlag, SockType, SockaddrIn, bind, socket};

/// Below Linux's default ephemeral range, so that no outgoing connection takes the port.
const FIRST_PORT: u16 = 20_000;
const PORT_COUNT: u16 = 12_000;

/// A loopback port that is free for TCP and UDP. No other scenario on this machine, in any run, is
/// given the same port while this value exists.
#[derive(Debug)]
pub struct PortReservation {
    pub port: u16,
    /// An abstract socket named after the port. The kernel releases it when the process exits.
    _lock: UnixDatagram,
}

impl PortReservation {
    /// Returns `None` if every port of the range is in use.
    pub fn acquire() -> Option<Self> {
        let offset = (RandomState::new().hash_one(0) % u64::from(PORT_COUNT)) as u16;
        (0..PORT_COUNT)
            .find_map(|index| Self::reserve_port(FIRST_PORT + (offset + index) % PORT_COUNT))
    }

    fn reserve_port(port: u16) -> Option<Self> {
        let name = SocketAddr::from_abstract_name(format!("daemon-check-port-{port}")).ok()?;
        let _lock = UnixDatagram::bind_addr(&name).ok()?;
        for socket_type in [SockType::Stream, SockType::Datagram] {
            // Without SO_REUSEADDR, which std sets, a port in TIME_WAIT counts as in use.
            let probe = socket(
                AddressFamily::Inet,
                socket_type,
                SockFlag::SOCK_CLOEXEC,
                None,
            )
            .ok()?;
            bind(probe.as_raw_fd(), &SockaddrIn::new(127, 0, 0, 1, port)).ok()?;
        }
        Some(Self { port, _lock })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reserved_port_is_not_reserved_again() {
        let reservation = PortReservation::acquire().unwrap();
        assert!(PortReservation::reserve_port(reservation.port).is_none());
    }

    #[test]
    fn a_bound_port_is_not_reserved() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        assert!(PortReservation::reserve_port(listener.local_addr().unwrap().port()).is_none());
    }
}
