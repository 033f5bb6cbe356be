//! Socket and QUIC settings.

use std::{
    io,
    net::{SocketAddr, UdpSocket},
    sync::{Arc, Once},
    time::Duration,
};

use quinn::{TransportConfig, VarInt, congestion::CubicConfig};
use socket2::{Socket, Type};

use crate::transport::{PING_EVERY, SILENCE};

const SOCKET_BUFFER_BYTES: usize = 4 << 20;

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
                "UDP buffers are only {granted} bytes, which slows the opening of datasets; raise the sysctls \
                 net.core.rmem_max and net.core.wmem_max to {SOCKET_BUFFER_BYTES}"
            );
        });
    }
    Ok(socket.into())
}

/// The settings of every connection.
pub(super) fn connection() -> Arc<TransportConfig> {
    let mut congestion = CubicConfig::default();
    congestion.initial_window(256 << 10);

    let mut config = TransportConfig::default();
    config
        .congestion_controller_factory(Arc::new(congestion))
        .initial_rtt(Duration::from_millis(5))
        .keep_alive_interval(Some(PING_EVERY))
        .max_idle_timeout(Some(VarInt::from_u32(SILENCE.as_millis() as u32).into()))
        .max_concurrent_uni_streams(VarInt::from_u32(0))
        .max_concurrent_bidi_streams(VarInt::from_u32(256))
        .datagram_receive_buffer_size(None)
        .stream_receive_window(VarInt::from_u32(8 << 20))
        .receive_window(VarInt::from_u32(64 << 20))
        // What the peer's socket holds while its process is not running: Linux grants double the
        // buffer that is asked for, and charges its own bookkeeping to that.
        .send_window(3 * SOCKET_BUFFER_BYTES as u64 / 2);
    Arc::new(config)
}
