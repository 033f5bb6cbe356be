//! Which account is at the other end of a loopback connection.
//!
//! TCP has no `SO_PEERCRED`, but the caller's socket is on this machine too, and the kernel gives the
//! owner of any socket by its two addresses. See sock_diag(7).

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use bytes::BufMut;
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, recv, send, socket_with,
};

const NLMSG_ERROR: u16 = 2;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const NLM_F_REQUEST: u16 = 1;
const IPPROTO_TCP: u8 = 6;
const TCP_LISTEN: u8 = 10;
/// The sizes of `nlmsghdr` and `inet_diag_req_v2`.
const HEADER_BYTES: usize = 16;
const REQUEST_BYTES: usize = 56;
/// The offsets of fields in the reply's `inet_diag_msg`.
const STATE_AT: usize = HEADER_BYTES + 1;
const UID_AT: usize = HEADER_BYTES + 64;
const INODE_AT: usize = HEADER_BYTES + 68;

/// Asks for the one socket that is bound to `peer` and connected to `own`.
fn request(peer: SocketAddr, own: SocketAddr) -> Vec<u8> {
    // An IPv6 socket that talks to an IPv4 address, as Java's do, is filed under IPv4.
    let addresses = [peer, own].map(|address| address.ip().to_canonical());
    let family = if addresses[0].is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let mut bytes = Vec::new();
    bytes.put_u32_ne((HEADER_BYTES + REQUEST_BYTES) as u32);
    bytes.put_u16_ne(SOCK_DIAG_BY_FAMILY);
    bytes.put_u16_ne(NLM_F_REQUEST);
    bytes.put_bytes(0, 8); // The sequence number, and the sender.
    bytes.put_slice(&[family.as_raw() as u8, IPPROTO_TCP, 0, 0]);
    bytes.put_u32_ne(u32::MAX); // In any state.
    bytes.put_u16(peer.port());
    bytes.put_u16(own.port());
    for address in addresses {
        match address {
            IpAddr::V4(ip) => bytes.put_slice(&[&ip.octets()[..], &[0; 12]].concat()),
            IpAddr::V6(ip) => bytes.put_slice(&ip.octets()),
        }
    }
    bytes.put_u32_ne(0); // On any interface.
    bytes.put_u64_ne(u64::MAX); // With any cookie.
    bytes
}

/// The uid that made the socket at `peer`, which is connected to the gateway at `own`. The kernel
/// answers within the call that asks, so this does not block.
pub(crate) fn peer_uid(peer: SocketAddr, own: SocketAddr) -> io::Result<u32> {
    let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
    let kernel = socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol)?;
    send(&kernel, &request(peer, own), SendFlags::empty())?;
    let mut reply = [0; INODE_AT + 4];
    recv(&kernel, &mut reply, RecvFlags::DONTWAIT)?;

    let field = |at: usize| u32::from_ne_bytes([0, 1, 2, 3].map(|byte| reply[at + byte]));
    if reply[4..6] == NLMSG_ERROR.to_ne_bytes() {
        return Err(io::Error::from_raw_os_error(-(field(HEADER_BYTES) as i32)));
    }
    // A socket that has been closed has no inode, and is said to be root's. Once it is gone, the
    // answer is about whatever listens on its port.
    if field(INODE_AT) == 0 || reply[STATE_AT] == TCP_LISTEN {
        return Err(io::Error::other("the caller has closed its connection"));
    }
    Ok(field(UID_AT))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_socket_has_an_owner_only_until_it_is_closed() {
        for (bound, called) in
            [("127.0.0.1:0", "127.0.0.1"), ("127.0.0.1:0", "::ffff:127.0.0.1"), ("[::1]:0", "::1")]
        {
            let listener = TcpListener::bind(bound).unwrap();
            let own = listener.local_addr().unwrap();
            let caller = TcpStream::connect((called, own.port())).unwrap();
            let (_accepted, peer) = listener.accept().unwrap();
            assert_eq!(peer_uid(peer, own).unwrap(), rustix::process::geteuid().as_raw());
            drop(caller);
            peer_uid(peer, own).unwrap_err();
            // There is no such connection, but something listens on that port.
            peer_uid(own, SocketAddr::new(own.ip(), 1)).unwrap_err();
        }
    }
}
