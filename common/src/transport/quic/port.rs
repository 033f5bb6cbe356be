//! A namenode's UDP port, with a socket for each lane. The kernel picks a connection's lane.

use std::{io, net::SocketAddr, pin::pin, sync::Arc};

use quinn::{Endpoint, EndpointConfig, Incoming, ServerConfig, crypto::rustls::QuicServerConfig};
use quinn_proto::HashedConnectionIdGenerator;
use ring::hmac;
use tokio::{runtime::Handle, time::timeout};

use super::{identity_of, tuning};
use crate::transport::{
    Credentials, Role, Stream, TransportError, in_time,
    lane::Lane,
    listener::{Handler, REFUSE_FOR, Server},
};

const MAX_CONNECTIONS: usize = 16_384;

pub(in crate::transport) struct Port {
    endpoints: Vec<Endpoint>,
    pub address: SocketAddr,
}

impl Port {
    pub fn bind(
        address: SocketAddr,
        credentials: &Credentials,
        lanes: &[Lane],
    ) -> io::Result<Self> {
        // Keys that outlast the process let a restarted node reset its old connections at once,
        // where their peers would otherwise wait for a timeout.
        let secret = hmac::Key::new(hmac::HMAC_SHA256, credentials.key.secret_der());
        let reset_key = hmac::sign(&secret, b"stateless reset");
        let reset_key = hmac::Key::new(hmac::HMAC_SHA256, reset_key.as_ref());
        let id_key = hmac::sign(&secret, b"connection ids");
        let id_key = id_key.as_ref()[..8].iter().fold(0, |key, &byte| key << 8 | u64::from(byte));
        let mut settings = EndpointConfig::new(Arc::new(reset_key));
        settings.cid_generator(move || Box::new(HashedConnectionIdGenerator::from_key(id_key)));

        let tls =
            QuicServerConfig::try_from(credentials.server.clone()).map_err(io::Error::other)?;
        let (mut config, mut endpoints) = (ServerConfig::with_crypto(Arc::new(tls)), Vec::new());
        config.transport_config(tuning::connection());
        for (socket, lane) in tuning::bind_many(address, lanes.len())?.into_iter().zip(lanes) {
            let _on_lane = lane.runtime.enter();
            let (config, runtime) = (Some(config.clone()), Arc::new(quinn::TokioRuntime));
            endpoints.push(Endpoint::new(settings.clone(), config, socket, runtime)?);
        }
        Ok(Self { address: endpoints[0].local_addr()?, endpoints })
    }

    /// Accepts connections until the node stops, and then closes them all.
    pub fn serve(self, lanes: &[Lane], server: &Arc<Server<impl Handler>>) {
        let most = MAX_CONNECTIONS / lanes.len();
        for (endpoint, lane) in self.endpoints.into_iter().zip(lanes) {
            let own = server.clone();
            let accept = async move {
                while let Some(Some(incoming)) =
                    own.stop.run_until_cancelled(endpoint.accept()).await
                {
                    if endpoint.open_connections() >= most {
                        incoming.refuse();
                        continue;
                    }
                    let peer = incoming.remote_address();
                    own.spawn_connection(
                        peer,
                        connection(incoming, own.clone()),
                        &Handle::current(),
                    );
                }
                endpoint.close(0u32.into(), b"the node is shutting down");
                endpoint.wait_idle().await;
            };
            server.tasks.spawn_on(accept, &lane.runtime);
        }
    }
}

async fn connection(
    incoming: Incoming,
    server: Arc<Server<impl Handler>>,
) -> Result<(), TransportError> {
    let peer = incoming.remote_address();
    let connection = in_time(incoming.accept()?).await?;
    let caller = Arc::new(identity_of(&connection)?);
    if server.is_revoked(peer, &caller) {
        let refuse_all = async {
            while let Ok(halves) = connection.accept_bi().await {
                server.refuse_revoked(&caller, halves.into()).await;
            }
        };
        let _ = timeout(REFUSE_FOR, refuse_all).await;
        return Ok(());
    }
    // Consensus never waits for clients.
    let quota = (caller.role != Role::Namenode).then(|| server.quota.share());
    let mut revoked = pin!(server.credentials.revocations().wait_for(caller.key));
    loop {
        let halves = tokio::select! {
            biased;
            () = &mut revoked => break,
            halves = connection.accept_bi() => halves?,
        };
        let id = halves.0.id().index();
        let stream = Stream::from(halves).with_quota(quota.clone());
        server.tasks.spawn(server.request(peer, &caller, id, stream));
    }
    // This also cuts off the requests in flight. The peer connects again, and is then told why.
    connection.close(0u32.into(), b"the certificate has been revoked");
    Ok(())
}
