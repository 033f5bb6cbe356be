//! Socket and QUIC settings.

use std::{
    io,
    net::{SocketAddr, UdpSocket},
    sync::{Arc, Once},
    time::Duration,
};

use quinn::{
    Endpoint, EndpointConfig, MtuDiscoveryConfig, ServerConfig, TokioRuntime, TransportConfig,
    VarInt, congestion::CubicConfig,
};
use rustix::net::sockopt;
use socket2::{Domain, Socket, Type};

use super::socket::{MAX_DATAGRAM_BYTES, OffloadSocket};
use crate::transport::{PING_EVERY, SILENCE};

const SOCKET_BUFFER_BYTES: usize = 4 << 20;
/// The most that UDP can carry, also when the kernel has joined packets.
const MAX_RECEIVED_BYTES: u16 = 65_527;

pub(super) fn bind(address: SocketAddr) -> io::Result<UdpSocket> {
    enlarge_buffers(crate::socket::bind(address, Type::DGRAM)?)
}

/// Binds `count` sockets to one address.
pub(super) fn bind_many(address: SocketAddr, count: usize) -> io::Result<Vec<UdpSocket>> {
    let mut sockets = vec![crate::socket::bind(address, Type::DGRAM)?];
    while sockets.len() < count {
        sockets.push(crate::socket::bind_beside(&sockets[0])?);
    }
    sockets.into_iter().map(enlarge_buffers).collect()
}

fn enlarge_buffers(socket: Socket) -> io::Result<UdpSocket> {
    static WARNING: Once = Once::new();
    crate::buffers::keep_freed_memory();
    socket.set_recv_buffer_size(SOCKET_BUFFER_BYTES)?;
    socket.set_send_buffer_size(SOCKET_BUFFER_BYTES)?;
    let granted = socket.recv_buffer_size()?.min(socket.send_buffer_size()?);
    if granted < SOCKET_BUFFER_BYTES {
        WARNING.call_once(|| {
            tracing::warn!(
                "UDP buffers are only {granted} bytes, which slows transfers; raise the sysctls \
                 net.core.rmem_max and net.core.wmem_max to {SOCKET_BUFFER_BYTES}"
            );
        });
    }
    Ok(socket.into())
}

/// An endpoint on the current runtime. It accepts connections only if it is given a `server`.
pub(super) fn endpoint(
    socket: UdpSocket,
    mut config: EndpointConfig,
    server: Option<ServerConfig>,
) -> io::Result<Endpoint> {
    config.max_udp_payload_size(MAX_RECEIVED_BYTES).expect("the size is within QUIC's range");
    let socket = OffloadSocket::new(socket)?;
    Endpoint::new_with_abstract_socket(config, server, socket, Arc::new(TokioRuntime))
}

/// The largest payload that the first hop to `peer` takes. Connecting a UDP socket only looks up
/// the route, and sends nothing.
fn route_payload_bytes(peer: SocketAddr) -> io::Result<u16> {
    let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
    let socket = Socket::new(Domain::for_address(peer), Type::DGRAM, None)?;
    socket.connect(&peer.into())?;
    let (mtu, header_bytes) = match peer {
        SocketAddr::V4(_) => (sockopt::ip_mtu(&socket)?, 28),
        SocketAddr::V6(_) => (sockopt::ipv6_mtu(&socket)?, 48),
    };
    Ok(mtu.saturating_sub(header_bytes).min(MAX_DATAGRAM_BYTES.into()) as u16)
}

/// The settings for a connection with `peer`.
pub(super) fn connection(peer: SocketAddr) -> Arc<TransportConfig> {
    let mut discovery = MtuDiscoveryConfig::default();
    if let Ok(bytes) = route_payload_bytes(peer) {
        discovery.upper_bound(bytes);
    }
    // Loss from a full buffer can pass for a path that takes only small packets. By default the
    // connection would then crawl for a minute.
    discovery.black_hole_cooldown(Duration::from_millis(500));
    let mut congestion = CubicConfig::default();
    congestion.initial_window(256 << 10);

    let mut config = TransportConfig::default();
    config
        .mtu_discovery_config(Some(discovery))
        .congestion_controller_factory(Arc::new(congestion))
        .initial_rtt(Duration::from_millis(5))
        .keep_alive_interval(Some(PING_EVERY))
        .max_idle_timeout(Some(VarInt::from_u32(SILENCE.as_millis() as u32).into()))
        .max_concurrent_uni_streams(VarInt::from_u32(0))
        .max_concurrent_bidi_streams(VarInt::from_u32(256))
        .datagram_receive_buffer_size(None)
        .stream_receive_window(VarInt::from_u32(8 << 20))
        .receive_window(VarInt::from_u32(64 << 20))
        // Replies go out one after another, each while it is still in the processor's cache.
        .send_fairness(false)
        // What the peer's socket holds while its process is not running: Linux grants double the
        // buffer that is asked for, and charges its own bookkeeping to that.
        .send_window(3 * SOCKET_BUFFER_BYTES as u64 / 2);
    Arc::new(config)
}
