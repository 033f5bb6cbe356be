//! A UDP socket that keeps segmentation offload working at any packet size.
//!
//! quinn sends up to ten packets in one call, and the kernel refuses a call of more than 64 KiB. So
//! either offload would have to be off, which makes small packets three times as dear, or packets
//! would have to stay under 6,500 bytes, which wastes jumbo frames and loopback. This socket tells
//! quinn how many packets of the last size fit, and splits a call that is too large all the same.

use std::{
    io::{self, IoSliceMut},
    net::{SocketAddr, UdpSocket},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use quinn::{
    AsyncUdpSocket, Runtime, TokioRuntime, UdpPoller,
    udp::{RecvMeta, Transmit},
};

/// What one call can send, whether as one packet or as many that the kernel or the card cuts apart.
pub(super) const MAX_DATAGRAM_BYTES: u16 = 65_000;
/// Connections start with packets of this size.
const MIN_PACKET_BYTES: usize = 1200;

#[derive(Debug)]
pub(super) struct OffloadSocket {
    inner: Arc<dyn AsyncUdpSocket>,
    /// The size of the last full packet sent.
    packet_bytes: AtomicUsize,
}

impl OffloadSocket {
    /// It belongs to the current runtime.
    pub fn new(socket: UdpSocket) -> io::Result<Arc<Self>> {
        let inner = TokioRuntime.wrap_udp_socket(socket)?;
        Ok(Arc::new(Self { inner, packet_bytes: AtomicUsize::new(MIN_PACKET_BYTES) }))
    }
}

impl AsyncUdpSocket for OffloadSocket {
    fn poll_recv(
        &self,
        cx: &mut Context,
        buffers: &mut [IoSliceMut],
        metas: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        self.inner.poll_recv(cx, buffers, metas)
    }

    fn try_send(&self, transmit: &Transmit) -> io::Result<()> {
        let packet_bytes = transmit.segment_size.unwrap_or(transmit.contents.len());
        if packet_bytes >= MIN_PACKET_BYTES {
            self.packet_bytes.store(packet_bytes, Relaxed);
        }
        let packets = (usize::from(MAX_DATAGRAM_BYTES) / packet_bytes.max(1)).max(1);
        // If a later part has to wait, quinn sends all again, and the peer drops what it has.
        transmit.contents.chunks(packets * packet_bytes.max(1)).try_for_each(|contents| {
            let segment_size = (contents.len() > packet_bytes).then_some(packet_bytes);
            self.inner.try_send(&Transmit { contents, segment_size, ..*transmit })
        })
    }

    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        self.inner.clone().create_io_poller()
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.inner.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        let fitting = usize::from(MAX_DATAGRAM_BYTES) / self.packet_bytes.load(Relaxed);
        self.inner.max_transmit_segments().min(fitting).max(1)
    }

    /// quinn sizes its buffers by this times the largest payload. But one of those already holds
    /// whatever the kernel joins, and 64 would reserve 133 MB for each connection.
    fn max_receive_segments(&self) -> usize {
        1
    }

    fn may_fragment(&self) -> bool {
        self.inner.may_fragment()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn ten_packets_arrive_whole_whatever_their_size() {
        let peer = super::super::tuning::bind(([127, 0, 0, 1], 0).into()).unwrap();
        peer.set_read_timeout(Some(std::time::Duration::from_secs(10))).unwrap();
        let socket = OffloadSocket::new(UdpSocket::bind("127.0.0.1:0").unwrap()).unwrap();
        let mut poller = socket.clone().create_io_poller();
        for size in [1200, 8972, 12_000] {
            let contents: Vec<u8> = (0..10 * size - 7).map(|at| (at / size) as u8).collect();
            std::future::poll_fn(|cx| poller.as_mut().poll_writable(cx)).await.unwrap();
            let (destination, segment_size) = (peer.local_addr().unwrap(), Some(size));
            let contents = &contents[..];
            let transmit =
                Transmit { destination, ecn: None, contents, segment_size, src_ip: None };
            socket.try_send(&transmit).unwrap();
            for packet in contents.chunks(size) {
                let mut buffer = vec![0; 1 << 16];
                let len = peer.recv(&mut buffer).unwrap();
                assert!(buffer[..len] == *packet, "a packet of {size} bytes came as {len}");
            }
        }
    }
}
