//! Socket and QUIC settings.

use std::{
    io,
    net::{SocketAddr, UdpSocket},
    sync::{Arc, Once},
    time::Duration,
};

use quinn::{EndpointConfig, MtuDiscoveryConfig, TransportConfig, VarInt, congestion::CubicConfig};
use socket2::{Domain, Socket, Type};

const SOCKET_BUFFER_BYTES: usize = 4 << 20;
const LOOPBACK_PAYLOAD_BYTES: u16 = 65_000;
/// With segmentation offload quinn sends ten packets as one datagram, which must stay under 64 KiB.
const OFFLOAD_PAYLOAD_BYTES: u16 = 6_500;

/// A peer that has answered no ping for this long is taken for dead, and its work goes elsewhere.
const SILENCE_MS: u32 = 2_000;
const PING_EVERY: Duration = Duration::from_millis(400);

pub(super) fn bind(address: SocketAddr) -> io::Result<UdpSocket> {
    static WARNING: Once = Once::new();
    crate::buffers::keep_freed_memory();
    let socket = crate::socket::bind(address, Type::DGRAM)?;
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

pub(super) fn endpoint(mut config: EndpointConfig) -> EndpointConfig {
    config.max_udp_payload_size(LOOPBACK_PAYLOAD_BYTES).expect("the size is within QUIC's range");
    config
}

/// Whether packets to `peer` pass through the loopback device, as those to any of this machine's
/// own addresses do. Connecting a UDP socket only looks up the route, and sends nothing.
fn is_on_this_machine(peer: SocketAddr) -> bool {
    let source = || {
        let socket = Socket::new(Domain::for_address(peer), Type::DGRAM, None).ok()?;
        socket.connect(&peer.into()).ok()?;
        Some(socket.local_addr().ok()?.as_socket()?.ip())
    };
    peer.ip().to_canonical().is_loopback() || source() == Some(peer.ip())
}

/// The settings for a connection with `peer`.
pub(super) fn connection(peer: SocketAddr) -> Arc<TransportConfig> {
    let is_loopback = is_on_this_machine(peer);
    let mut discovery = MtuDiscoveryConfig::default();
    discovery.upper_bound(if is_loopback { LOOPBACK_PAYLOAD_BYTES } else { OFFLOAD_PAYLOAD_BYTES });
    // Loss from a full buffer can pass for a path that takes only small packets. By default the
    // connection would then crawl for a minute.
    discovery.black_hole_cooldown(Duration::from_millis(500));
    let mut congestion = CubicConfig::default();
    congestion.initial_window(256 << 10);

    let mut config = TransportConfig::default();
    config
        .mtu_discovery_config(Some(discovery))
        .enable_segmentation_offload(!is_loopback)
        .congestion_controller_factory(Arc::new(congestion))
        .initial_rtt(Duration::from_millis(5))
        .keep_alive_interval(Some(PING_EVERY))
        .max_idle_timeout(Some(VarInt::from_u32(SILENCE_MS).into()))
        .max_concurrent_uni_streams(VarInt::from_u32(0))
        .max_concurrent_bidi_streams(VarInt::from_u32(256))
        .datagram_receive_buffer_size(None)
        .stream_receive_window(VarInt::from_u32(8 << 20))
        .receive_window(VarInt::from_u32(64 << 20))
        // Replies go out one after another, each while it is still in the processor's cache.
        .send_fairness(false)
        // About what the peer's socket holds while its process is not running: Linux grants
        // double the buffer that is asked for.
        .send_window(2 * SOCKET_BUFFER_BYTES as u64);
    Arc::new(config)
}
