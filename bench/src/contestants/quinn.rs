//! The transport's ceiling: quinn alone between two processes, one thread each, and as many such
//! pairs at once as a phdfs client has lanes.
//!
//! The server sends one buffer again and again, and the client neither copies nor looks at it. The
//! settings are its own, so that a bad setting in phdfs cannot lower the ceiling too.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use phdfs_common::transport::BulkDialers;
use quinn::{
    ClientConfig, Connection, Endpoint, EndpointConfig, MtuDiscoveryConfig, ServerConfig,
    TokioRuntime, TransportConfig, crypto::rustls::QuicServerConfig,
};
use rustix::process::Signal;
use rustls::{
    RootCertStore,
    crypto::{CryptoProvider, ring},
    pki_types::PrivatePkcs8KeyDer,
};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

use crate::{
    job::{self, Measured},
    machine::Clock,
    network::Link,
    process::{self, Server},
};

const LOOPBACK_PAYLOAD_BYTES: u16 = 65_000;
const ETHERNET_PAYLOAD_BYTES: u16 = 1_472;
const REPLY_BYTES: usize = 4 << 20;
const REPLIES: usize = 256;
/// Not timed: they let the packet size and the congestion window grow.
const WARM_UP_REPLIES: usize = 16;
const REPLIES_IN_FLIGHT: usize = 2;

pub struct Quinn {
    servers: Vec<(Server, Contact, TempDir)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Contact {
    address: SocketAddr,
    certificate: Vec<u8>,
    link: Link,
}

#[derive(Serialize, Deserialize)]
pub enum Job {
    /// Writes its [`Contact`] to this file.
    Serve(PathBuf, Ipv4Addr, Link),
    Fetch(Contact),
}

impl Quinn {
    /// A server with the settings that are best for `link`.
    pub fn start(work_dir: &Path, host: Ipv4Addr, link: Link) -> Result<Self> {
        let start = |_| {
            let dir = TempDir::new_in(work_dir)?;
            let file = dir.path().join("contact.json");
            let mut command = job::Job::Quinn(Job::Serve(file.clone(), host, link)).command()?;
            let mut server = Server::start(&mut command, dir.path(), Signal::KILL)?;
            let contact = server.wait_for(|| Ok(serde_json::from_slice(&fs::read(&file)?)?))?;
            Ok((server, contact, dir))
        };
        Ok(Self { servers: (0..BulkDialers::count()).map(start).collect::<Result<_>>()? })
    }

    pub fn transfer(&self) -> Result<Measured> {
        let fetch = |contact: &Contact| job::Job::Quinn(Job::Fetch(contact.clone())).measure();
        let all = process::on_threads(self.servers.iter().map(|(_, contact, _)| contact), fetch)?;
        let bytes = all.iter().map(|pair| pair.bytes).sum();
        let slowest = all.into_iter().max_by(|a, b| a.seconds.total_cmp(&b.seconds));
        Ok(Measured { bytes, ..slowest.context("there is no server")? })
    }
}

impl Job {
    pub fn perform(self) -> Result<Measured> {
        phdfs_common::buffers::keep_freed_memory();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        match self {
            Self::Serve(file, host, link) => runtime.block_on(serve(&file, host, link)),
            Self::Fetch(contact) => runtime.block_on(fetch(contact)),
        }
    }
}

fn endpoint(host: Ipv4Addr, server: Option<ServerConfig>) -> Result<Endpoint> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    socket.set_recv_buffer_size(4 << 20)?;
    socket.set_send_buffer_size(4 << 20)?;
    socket.bind(&SocketAddr::from((host, 0)).into())?;
    let mut config = EndpointConfig::default();
    config.max_udp_payload_size(LOOPBACK_PAYLOAD_BYTES)?;
    Ok(Endpoint::new(config, server, socket.into(), Arc::new(TokioRuntime))?)
}

fn transport(link: Link) -> Arc<TransportConfig> {
    let is_loopback = link == Link::Loopback;
    let mut discovery = MtuDiscoveryConfig::default();
    discovery.upper_bound(if is_loopback {
        LOOPBACK_PAYLOAD_BYTES
    } else {
        ETHERNET_PAYLOAD_BYTES
    });
    discovery.black_hole_cooldown(Duration::from_millis(500));
    let mut config = TransportConfig::default();
    config
        .mtu_discovery_config(Some(discovery))
        .enable_segmentation_offload(!is_loopback)
        .stream_receive_window((16u32 << 20).into())
        // More would overflow the socket, and the loss would pass for a smaller MTU.
        .send_window(6 << 20);
    Arc::new(config)
}

async fn serve(contact_file: &Path, host: Ipv4Addr, link: Link) -> Result<Measured> {
    let own = rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
    let key = PrivatePkcs8KeyDer::from(own.signing_key.serialize_der());
    let cipher_suites = vec![ring::cipher_suite::TLS13_AES_128_GCM_SHA256];
    #[expect(deprecated, reason = "it lacks post-quantum key exchange, but is the faster")]
    let provider = CryptoProvider { cipher_suites, ..ring::default_provider() };
    let tls = rustls::ServerConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_no_client_auth()
        .with_single_cert(vec![own.cert.der().clone()], key.into())?;
    let mut config = ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls)?));
    config.transport_config(transport(link));
    let endpoint = endpoint(host, Some(config))?;
    let contact =
        Contact { address: endpoint.local_addr()?, certificate: own.cert.der().to_vec(), link };
    fs::write(contact_file, serde_json::to_vec(&contact)?)?;

    let reply = Bytes::from(vec![1; REPLY_BYTES]);
    loop {
        let connection = endpoint.accept().await.context("the socket closed")?.await?;
        while let Ok((mut send, _)) = connection.accept_bi().await {
            send.write_chunk(reply.clone()).await?;
        }
    }
}

async fn fetch(contact: Contact) -> Result<Measured> {
    let mut roots = RootCertStore::empty();
    roots.add(contact.certificate.into())?;
    let mut config = ClientConfig::with_root_certificates(roots.into())?;
    config.transport_config(transport(contact.link));
    let endpoint = endpoint(Ipv4Addr::UNSPECIFIED, None)?;
    let connection = endpoint.connect_with(config, contact.address, "localhost")?.await?;
    let replies = |count| {
        let requests = futures::stream::iter(0..count).map(|_| reply(&connection));
        requests.buffer_unordered(REPLIES_IN_FLIGHT).try_collect::<()>()
    };
    replies(WARM_UP_REPLIES).await?;
    let clock = Clock::start()?;
    replies(REPLIES).await?;
    let measured = clock.stop(REPLIES, (REPLIES * REPLY_BYTES) as u64)?;
    connection.close(0u32.into(), b"");
    endpoint.wait_idle().await;
    Ok(measured)
}

async fn reply(connection: &Connection) -> Result<()> {
    let (mut send, mut receive) = connection.open_bi().await?;
    send.finish()?;
    let mut received = 0;
    while let Some(chunk) = receive.read_chunk(usize::MAX, true).await? {
        received += chunk.bytes.len();
    }
    ensure!(received == REPLY_BYTES, "a reply had {received} bytes");
    Ok(())
}
