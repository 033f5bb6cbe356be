//! Binding a socket, the same way for UDP and TCP.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
};

use socket2::{Domain, Socket, Type};

/// `[::]` stands for all of the machine's addresses: those of IPv4 too, and those alone where the
/// kernel has no IPv6.
pub(crate) fn bind(address: SocketAddr, kind: Type) -> io::Result<Socket> {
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
    socket.bind(&address.into())?;
    Ok(socket)
}
