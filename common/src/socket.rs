//! Making sockets: binding them the same way for UDP and TCP, and their options.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
    os::fd::{AsFd, AsRawFd},
    time::Duration,
};

use rustix::net::sockopt::{set_tcp_congestion, tcp_congestion};
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpSocket, TcpStream};

/// `[::]` stands for all of the machine's addresses: those of IPv4 too, and those alone where the
/// kernel has no IPv6.
pub(crate) fn bind(address: SocketAddr, kind: Type) -> io::Result<Socket> {
    bind_with(address, kind, false)
}

/// A TCP listener that does not block, with room for `backlog` connections that it has not accepted.
pub fn listen(address: SocketAddr, backlog: usize) -> io::Result<TcpListener> {
    let socket = bind(address, Type::STREAM)?;
    avoid_pacing(&socket);
    socket.listen(backlog as i32)?;
    socket.set_nonblocking(true)?;
    Ok(socket.into())
}

/// A connection for file bytes.
pub(crate) async fn connect(peer: SocketAddr) -> io::Result<TcpStream> {
    let socket = if peer.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    avoid_pacing(&socket);
    socket.connect(peer).await
}

/// BBR sets a timer for each burst of packets, which costs a fifth or more of the processor time of a
/// transfer and gains nothing inside a data centre. Any other choice of the system's is kept.
///
/// `socket` must be a listener, or not connected yet. A connection that began with BBR keeps the
/// timers under any other congestion control.
fn avoid_pacing(socket: &impl AsFd) {
    if tcp_congestion(socket).is_ok_and(|name| name == "bbr") {
        // Only root may choose freely, and anyone may choose Reno.
        let _ = set_tcp_congestion(socket, "cubic").or_else(|_| set_tcp_congestion(socket, "reno"));
    }
}

/// Binds one more UDP socket to the address of `first`. The kernel then gives each peer's packets
/// to one of them. `first` was bound alone, so a port that is taken is still an error.
pub(crate) fn bind_beside(first: &Socket) -> io::Result<Socket> {
    first.set_reuse_port(true)?;
    let address = first.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidInput)?;
    bind_with(address, Type::DGRAM, true)
}

fn bind_with(address: SocketAddr, kind: Type, shares_port: bool) -> io::Result<Socket> {
    let is_everywhere = address.ip() == Ipv6Addr::UNSPECIFIED;
    let socket = match Socket::new(Domain::for_address(address), kind, None) {
        Err(_) if is_everywhere => {
            return bind((Ipv4Addr::UNSPECIFIED, address.port()).into(), kind);
        }
        socket => socket?,
    };
    if is_everywhere {
        socket.set_only_v6(false)?;
    }
    if kind == Type::STREAM {
        // Or a restart would have to wait for the old connections to be forgotten.
        socket.set_reuse_address(true)?;
    }
    socket.set_reuse_port(shares_port)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

/// Has the kernel keep a new connection to itself until the caller speaks, or `limit` has passed.
/// Until then it takes none of the process's descriptors.
pub(crate) fn defer_accept(socket: &TcpListener, limit: Duration) -> io::Result<()> {
    let seconds = limit.as_secs() as libc::c_int;
    let (value, len) = ((&raw const seconds).cast(), size_of_val(&seconds) as libc::socklen_t);
    // SAFETY: the descriptor is open, and `value` points to an integer of `len` bytes.
    let status = unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, value, len)
    };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_listener_has_bbr() {
        let listener = listen((Ipv4Addr::LOCALHOST, 0).into(), 1).unwrap();
        assert_ne!(tcp_congestion(&listener).unwrap(), "bbr");
    }

    #[test]
    fn a_port_that_one_node_shares_among_its_sockets_is_refused_to_another_node() {
        let first = bind((Ipv4Addr::LOCALHOST, 0).into(), Type::DGRAM).unwrap();
        let address = first.local_addr().unwrap().as_socket().unwrap();
        let second = bind_beside(&first).unwrap();
        assert_eq!(second.local_addr().unwrap().as_socket(), Some(address));
        assert_eq!(bind(address, Type::DGRAM).unwrap_err().kind(), io::ErrorKind::AddrInUse);
    }
}
