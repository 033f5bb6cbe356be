//! The cluster's certificate authority.

use std::{
    os::unix::fs::{MetadataExt, chown},
    path::Path,
    time::{Duration, SystemTime},
};

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PublicKeyData, SubjectPublicKeyInfo,
};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use x509_parser::parse_x509_certificate;

use super::{
    CredentialsError, Identity, Role, TlsFiles,
    certificate::is_signed_by,
    credentials::{file_error, read_pem},
};
use crate::{durable, ids::ClusterId};

const DAY: Duration = Duration::from_secs(24 * 3600);
const AUTHORITY_DAYS: u32 = 30 * 365;
const CERTIFICATE_DAYS: u32 = 10 * 365;

/// Issues the certificates of one cluster.
pub struct CertificateAuthority {
    cluster: ClusterId,
    certificate_pem: String,
    issuer: Issuer<'static, KeyPair>,
}

impl CertificateAuthority {
    /// Opens the authority in `dir`, or makes a new cluster's there.
    pub fn open_or_create(dir: &Path) -> Result<Self, CredentialsError> {
        let (certificate_path, key_path) = (dir.join("ca.pem"), dir.join("ca-key.pem"));
        if !certificate_path.exists() {
            let key = new_key()?;
            let mut params = params(ClusterId::random(), "authority", AUTHORITY_DAYS);
            params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
            params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
            write(&key_path, &key.serialize_pem())?;
            write(&certificate_path, &params.self_signed(&key)?.pem())?;
        }
        Self::open(dir)
    }

    /// Opens the authority in `dir`.
    pub fn open(dir: &Path) -> Result<Self, CredentialsError> {
        let (certificate_path, key_path) = (dir.join("ca.pem"), dir.join("ca-key.pem"));
        let read = |path: &Path| crate::config::read_small_file(path).map_err(file_error(path));
        let certificate_pem = read(&certificate_path)?;
        let key = KeyPair::from_pem(&read(&key_path)?)?;
        Ok(Self {
            cluster: Identity::cluster_of_authority(&certificate_path)?,
            issuer: Issuer::from_ca_cert_pem(&certificate_pem, key)?,
            certificate_pem,
        })
    }

    /// The cluster.
    pub fn cluster(&self) -> ClusterId {
        self.cluster
    }

    /// Writes a new key, its certificate and the authority's certificate to `files`.
    pub fn issue(&self, role: Role, name: &str, files: &TlsFiles) -> Result<(), CredentialsError> {
        let key = new_key()?;
        write(&files.authority, &self.certificate_pem)?;
        write(&files.key, &key.serialize_pem())?;
        write(&files.certificate, &self.certify(role, name, &key, CERTIFICATE_DAYS)?)
    }

    /// Replaces a certificate that this authority made, expired or not, with one for the same
    /// holder and key that lasts `days` from now. Gives the holder.
    pub fn renew(&self, path: &Path, days: u32) -> Result<Identity, CredentialsError> {
        let old = read_pem::<CertificateDer>(path)?;
        let own = CertificateDer::from_pem_slice(self.certificate_pem.as_bytes());
        let (_, parsed) = parse_x509_certificate(&old).map_err(file_error(path))?;
        let (signed, signature) = (parsed.tbs_certificate.as_ref(), &parsed.signature_value.data);
        let is_ours = own.is_ok_and(|own| is_signed_by(&own, signed, signature));
        let holder = Identity::of(&old).filter(|_| is_ours);
        let holder = holder.ok_or("this authority did not issue it").map_err(file_error(path))?;
        let key = SubjectPublicKeyInfo::from_der(parsed.public_key().raw)?;
        let was = path.metadata().map_err(file_error(path))?;
        write(path, &self.certify(holder.role, &holder.name, &key, days)?)?;
        // Its holder seldom runs as whoever renews it.
        std::fs::set_permissions(path, was.permissions())
            .and_then(|()| chown(path, Some(was.uid()), Some(was.gid())))
            .map_err(file_error(path))?;
        Ok(holder)
    }

    fn certify(
        &self,
        role: Role,
        name: &str,
        key: &impl PublicKeyData,
        days: u32,
    ) -> Result<String, CredentialsError> {
        let mut params = params(self.cluster, name, days);
        params.distinguished_name.push(DnType::OrganizationalUnitName, role.as_str());
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        if matches!(role, Role::Namenode | Role::Datanode) {
            params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
            params.subject_alt_names =
                vec![rcgen::SanType::DnsName(role.server_name().try_into()?)];
        }
        Ok(params.signed_by(key, &self.issuer)?.pem())
    }
}

/// Grants are signed and checked with this kind of key alone.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

fn params(cluster: ClusterId, name: &str, days: u32) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.distinguished_name.push(DnType::OrganizationName, cluster.to_string());
    // Backdated, for machines whose clocks are behind.
    params.not_before = (SystemTime::now() - DAY).into();
    params.not_after = (SystemTime::now() + DAY * days).into();
    params
}

fn write(path: &Path, pem: &str) -> Result<(), CredentialsError> {
    path.parent()
        .map_or(Ok(()), durable::create_dir_all)
        .and_then(|()| durable::write(path, pem.as_bytes()))
        .map_err(file_error(path))
}
