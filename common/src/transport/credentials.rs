//! A node's or client's certificate, and what it says of its holder.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    RootCertStore,
    client::WebPkiServerVerifier,
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
    sign::CertifiedKey,
    version::TLS13,
};
use serde::{Deserialize, Serialize};
use x509_parser::{parse_x509_certificate, x509::AttributeTypeAndValue};

use super::{
    NEWER_PROTOCOLS_OFFERED, PROTOCOL, Revocations, TransportError, certificate::OwnCertificate,
    protocol_name,
};
use crate::{clock::Timestamp, config, ids::ClusterId, stored::Fingerprint};

/// Why certificates could not be made or used.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum CredentialsError {
    #[error("cannot use {}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    #[error("cannot make a certificate: {0}")]
    Issue(#[from] rcgen::Error),
}

pub(super) fn file_error<E: Display>(path: &Path) -> impl Fn(E) -> CredentialsError {
    move |cause| CredentialsError::File { path: path.to_owned(), cause: cause.to_string() }
}

/// What a certificate's holder may act as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// A namenode.
    Namenode,
    /// A datanode.
    Datanode,
    /// A client that may do everything.
    Admin,
    /// A client that may do what the namenodes have on record for its name and key.
    User,
}

impl Role {
    /// As certificates spell it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Namenode => "namenode",
            Self::Datanode => "datanode",
            Self::Admin => "admin",
            Self::User => "user",
        }
    }

    /// A server is verified by its role and not by its host, so that it can change address.
    pub(super) fn server_name(self) -> String {
        format!("{}.phdfs.invalid", self.as_str())
    }
}

/// Who holds a certificate.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Identity {
    pub cluster: ClusterId,
    pub role: Role,
    pub name: String,
    pub key: Fingerprint,
}

fn first<'a>(mut values: impl Iterator<Item = &'a AttributeTypeAndValue<'a>>) -> Option<&'a str> {
    values.next()?.as_str().ok()
}

/// Reads the first certificate or key of a PEM file.
pub(super) fn read_pem<T: PemObject>(path: &Path) -> Result<T, CredentialsError> {
    let text = config::read_small_file(path).map_err(file_error(path))?;
    T::from_pem_slice(text.as_bytes()).map_err(file_error(path))
}

const NOT_OURS: &str = "it is not a certificate that phdfs made";

impl Identity {
    pub(super) fn of(certificate: &CertificateDer<'_>) -> Option<Self> {
        let (_, certificate) = parse_x509_certificate(certificate).ok()?;
        let subject = certificate.subject();
        let role = first(subject.iter_organizational_unit())?;
        let roles = [Role::Namenode, Role::Datanode, Role::Admin, Role::User];
        Some(Self {
            cluster: first(subject.iter_organization())?.parse().ok()?,
            role: roles.into_iter().find(|known| known.as_str() == role)?,
            name: first(subject.iter_common_name())?.to_owned(),
            key: Fingerprint::of(certificate.public_key().raw),
        })
    }

    /// The holder of the certificate in the PEM file at `path`. Its signature is not checked.
    pub fn read(path: &Path) -> Result<Self, CredentialsError> {
        let text = config::read_small_file(path).map_err(file_error(path))?;
        let holder = match &Vec::from_iter(CertificateDer::pem_slice_iter(text.as_bytes()))[..] {
            [Ok(certificate)] => Self::of(certificate).ok_or(NOT_OURS),
            [_, _, ..] => Err("it holds several certificates; give one at a time"),
            _ => Err(NOT_OURS),
        };
        holder.map_err(file_error(path))
    }

    /// Who is at the other end of a connection.
    pub(super) fn of_peer(chain: Option<&[CertificateDer<'_>]>) -> Result<Self, TransportError> {
        chain
            .and_then(|chain| Self::of(chain.first()?))
            .ok_or_else(|| TransportError::Untrusted("its certificate has no known role".into()))
    }

    /// The cluster of the authority whose certificate is in the PEM file at `path`.
    pub fn cluster_of_authority(path: &Path) -> Result<ClusterId, CredentialsError> {
        let der = read_pem::<CertificateDer>(path)?;
        let (_, certificate) = parse_x509_certificate(&der).map_err(file_error(path))?;
        let cluster = first(certificate.subject().iter_organization());
        cluster.and_then(|id| id.parse().ok()).ok_or(NOT_OURS).map_err(file_error(path))
    }
}

/// The `[tls]` table of a config: three PEM files.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TlsFiles {
    /// The certificate of the cluster's authority.
    pub authority: PathBuf,
    /// The holder's certificate.
    pub certificate: PathBuf,
    /// The holder's private key.
    pub key: PathBuf,
}

impl TlsFiles {
    /// The usual names in `dir`.
    pub fn in_dir(dir: &Path) -> Self {
        Self {
            authority: dir.join("ca.pem"),
            certificate: dir.join("certificate.pem"),
            key: dir.join("key.pem"),
        }
    }

    /// The three paths, for [resolving](crate::config::Location::resolve).
    pub fn paths_mut(&mut self) -> [&mut PathBuf; 3] {
        [&mut self.authority, &mut self.certificate, &mut self.key]
    }
}

/// Everything needed to prove who one is and to verify others.
#[derive(Clone)]
pub struct Credentials {
    revocations: Revocations,
    protocol: u32,
    pub(super) client: Arc<rustls::ClientConfig>,
    pub(super) server: Arc<rustls::ServerConfig>,
    pub(super) key: Arc<PrivateKeyDer<'static>>,
    pub(super) own: Arc<OwnCertificate>,
    pub(super) servers: Arc<WebPkiServerVerifier>,
}

impl Credentials {
    /// Reads the files.
    pub fn load(files: &TlsFiles) -> Result<Self, CredentialsError> {
        Self::load_speaking(files, PROTOCOL)
    }

    /// Reads the files, for a peer that speaks this protocol version.
    pub fn load_speaking(files: &TlsFiles, protocol: u32) -> Result<Self, CredentialsError> {
        let read = read_pem::<CertificateDer>;
        let (authority, certificate) = (read(&files.authority)?, read(&files.certificate)?);
        let key = read_pem::<PrivateKeyDer>(&files.key)?;
        let identity =
            Identity::of(&certificate).ok_or(NOT_OURS).map_err(file_error(&files.certificate))?;
        let mut roots = RootCertStore::empty();
        roots.add(authority).map_err(file_error(&files.authority))?;
        let (roots, provider) = (Arc::new(roots), provider());
        let certified = CertifiedKey::from_der(vec![certificate], key.clone_key(), &provider);
        let certified = certified.map_err(file_error(&files.key))?;
        let own = Arc::new(OwnCertificate::new(files.certificate.clone(), identity, certified));
        let servers = WebPkiServerVerifier::builder_with_provider(roots.clone(), provider.clone());
        let servers = servers.build().map_err(file_error(&files.authority))?;
        let (client, server) =
            tls_configs(provider, roots, &own, protocol).map_err(file_error(&files.key))?;
        let (client, server, key) = (client.into(), server.into(), key.into());
        let revocations = Revocations::default();
        Ok(Self { revocations, protocol, client, server, key, own, servers })
    }

    /// Reads the files, which must be those of a node with this role.
    pub fn load_as(role: Role, files: &TlsFiles) -> Result<Self, CredentialsError> {
        let credentials = Self::load(files)?;
        let actual = credentials.identity().role;
        if actual != role {
            let cause = format!("its role is {}, not {}", actual.as_str(), role.as_str());
            return Err(file_error(&files.certificate)(cause));
        }
        Ok(credentials)
    }

    /// The holder.
    pub fn identity(&self) -> &Identity {
        &self.own.identity
    }

    /// When the certificate that is in use ends.
    pub fn expiry(&self) -> Timestamp {
        self.own.expiry()
    }

    /// The keys that are refused by all listeners and dialers that have these credentials.
    pub fn revocations(&self) -> &Revocations {
        &self.revocations
    }

    pub(super) fn check_not_revoked(&self, node: &Identity) -> Result<(), TransportError> {
        match self.revocations.contains(node.key) {
            true => Err(TransportError::Untrusted(format!("that of {} is revoked", node.name))),
            false => Ok(()),
        }
    }

    /// A node has `chosen` its own version from all that were offered.
    pub(super) fn check_protocol(&self, chosen: Option<&[u8]>) -> Result<(), TransportError> {
        let theirs = String::from_utf8_lossy(chosen.unwrap_or_default()).into_owned();
        let ours = protocol_name(self.protocol);
        if theirs == ours { Ok(()) } else { Err(TransportError::OtherProtocol { theirs, ours }) }
    }
}

fn provider() -> Arc<CryptoProvider> {
    // AES-128-GCM is the fastest suite, and the one that every QUIC handshake starts with.
    let cipher_suites = vec![ring::cipher_suite::TLS13_AES_128_GCM_SHA256];
    // The default is P-384, which makes a handshake several times dearer, and is no use beside keys
    // and a cipher of 128 bits.
    let kx_groups = vec![ring::kx_group::X25519];
    #[expect(deprecated, reason = "it lacks post-quantum key exchange, but is the faster")]
    Arc::new(CryptoProvider { cipher_suites, kx_groups, ..ring::default_provider() })
}

fn tls_configs(
    provider: Arc<CryptoProvider>,
    roots: Arc<RootCertStore>,
    own: &Arc<OwnCertificate>,
    protocol: u32,
) -> Result<(rustls::ClientConfig, rustls::ServerConfig), Box<dyn std::error::Error>> {
    let name = |version| protocol_name(version).into_bytes();
    let mut client = rustls::ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&TLS13])?
        .with_root_certificates(roots.clone())
        .with_client_cert_resolver(own.clone());
    client.alpn_protocols = (1..=protocol + NEWER_PROTOCOLS_OFFERED).map(name).collect();
    // A resumed session would skip the check of the certificate's dates.
    client.resumption = rustls::client::Resumption::disabled();

    let verifier = WebPkiClientVerifier::builder_with_provider(roots, provider.clone()).build()?;
    let mut server = rustls::ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(own.clone());
    server.alpn_protocols = vec![name(protocol)];
    server.send_tls13_tickets = 0;
    Ok((client, server))
}

#[cfg(test)]
mod tests {
    use x509_parser::extensions::GeneralName;

    use super::*;

    /// Issued by version 0.1.0. The fixtures have none, since they hold no keys.
    const RELEASED: &str = "\
-----BEGIN CERTIFICATE-----
MIIBuTCCAV6gAwIBAgIUfnAfK6eYZNQGednxcmxgT2tJPfYwCgYIKoZIzj0EAwIw
LzESMBAGA1UEAwwJYXV0aG9yaXR5MRkwFwYDVQQKDBA2NGQ1ZGMwYTI4ZTI0NDg2
MB4XDTI2MTIyNDIyMDk1OVoXDTM2MTIyMjIyMDk1OVowQzETMBEGA1UEAwwKZGF0
YW5vZGUtMTEZMBcGA1UECgwQNjRkNWRjMGEyOGUyNDQ4NjERMA8GA1UECwwIZGF0
YW5vZGUwWTATBgcqhkjOPQIBBggqhkjOPQMBBwNCAAT+Vzr0dAJ9xSK0CQubLYq4
BHIyuYP8WPqQZzSVKcdKPRgcBieKuhJBt2ZgDi8fT8rnHRgGBgm9PTlacdnD9KM9
o0QwQjAhBgNVHREEGjAYghZkYXRhbm9kZS5waGRmcy5pbnZhbGlkMB0GA1UdJQQW
MBQGCCsGAQUFBwMCBggrBgEFBQcDATAKBggqhkjOPQQDAgNJADBGAiEA8Bwbi74u
0FvnaJlyAsgoKfHqgbIE/glQ5fC8L8JWKbICIQDIKygAwNSbK5B77WRm92ncFAOr
bGmoUjtgs1gVH5tPpQ==
-----END CERTIFICATE-----";

    #[test]
    fn a_released_certificate_keeps_its_meaning() {
        let der = CertificateDer::from_pem_slice(RELEASED.as_bytes()).unwrap();
        let Identity { cluster, role, name, key } = Identity::of(&der).unwrap();
        assert_eq!(cluster, ClusterId(0x64d5_dc0a_28e2_4486));
        assert_eq!((role, name.as_str()), (Role::Datanode, "datanode-1"));
        // Namenodes know each user by this.
        let stored = crate::codec::encode(&key);
        let hex: String = stored[1..].iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!(hex, "1f8dd5c643da1b9db1399df8cf24e837ae306aa5d998a4e26924d19b82752baf");

        let (_, parsed) = parse_x509_certificate(&der).unwrap();
        let names = &parsed.subject_alternative_name().unwrap().unwrap().value.general_names;
        assert_eq!(names, &[GeneralName::DNSName(&role.server_name())]);
    }
}
