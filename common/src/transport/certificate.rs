//! One's own certificate, which can be renewed while the process runs.
//!
//! A renewal keeps the key, so it replaces one file and there is no moment at which the two differ.

use std::{
    ops::Range,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use ring::signature::{ECDSA_P256_SHA256_ASN1, UnparsedPublicKey};
use rustls::{
    SignatureScheme,
    client::ResolvesClientCert,
    pki_types::{CertificateDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use x509_parser::{parse_x509_certificate, time::ASN1Time};

use super::{
    CredentialsError, Identity,
    credentials::{file_error, read_pem},
};
use crate::clock::Timestamp;

const REREAD_EVERY: Duration = Duration::from_secs(1);

/// Whether the key of `signer` made `signature`.
pub(super) fn is_signed_by(signer: &CertificateDer, message: &[u8], signature: &[u8]) -> bool {
    parse_x509_certificate(signer).is_ok_and(|(_, signer)| {
        let key = &signer.public_key().subject_public_key.data;
        UnparsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, key).verify(message, signature).is_ok()
    })
}

fn dates(certificate: &CertificateDer) -> Option<Range<Timestamp>> {
    let validity = parse_x509_certificate(certificate).ok()?.1.validity.clone();
    let time = |time: ASN1Time| Timestamp(time.timestamp().saturating_mul(1_000_000_000));
    Some(time(validity.not_before)..time(validity.not_after))
}

/// When the certificate in the PEM file at `path` is valid.
pub fn read_validity(path: &Path) -> Result<Range<Timestamp>, CredentialsError> {
    dates(&read_pem(path)?).ok_or("it is not a certificate").map_err(file_error(path))
}

#[derive(Debug)]
pub(super) struct OwnCertificate {
    path: PathBuf,
    pub identity: Identity,
    /// With when the file was last read.
    latest: Mutex<(Arc<CertifiedKey>, Instant)>,
    /// So that the warning is given once.
    is_unusable: AtomicBool,
}

impl OwnCertificate {
    pub fn new(path: PathBuf, identity: Identity, certified: CertifiedKey) -> Self {
        Self {
            path,
            identity,
            latest: Mutex::new((certified.into(), Instant::now())),
            is_unusable: false.into(),
        }
    }

    /// TLS cannot wait, so this reads the small file in place, at most once a second. A file that
    /// is gone, or is someone else's, changes nothing.
    pub fn current(&self) -> Arc<CertifiedKey> {
        let (certified, read_at) = &mut *self.latest.lock();
        if read_at.elapsed() >= REREAD_EVERY {
            *read_at = Instant::now();
            let own = CertificateDer::from_pem_file(&self.path).ok();
            let own = own.filter(|found| Identity::of(found).as_ref() == Some(&self.identity));
            if !self.is_unusable.swap(own.is_none(), Relaxed) && own.is_none() {
                let path = &self.path;
                tracing::warn!(
                    "{path:?} is unreadable or not its own; keeping the old certificate"
                );
            }
            if let Some(renewed) = own.filter(|found| *found != certified.cert[0]) {
                tracing::info!("using the renewed certificate {:?}", self.path);
                *certified = CertifiedKey::new(vec![renewed], certified.key.clone()).into();
            }
        }
        certified.clone()
    }

    pub fn expiry(&self) -> Timestamp {
        dates(&self.current().cert[0]).map_or_else(Timestamp::default, |dates| dates.end)
    }
}

impl ResolvesServerCert for OwnCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.current())
    }
}

impl ResolvesClientCert for OwnCertificate {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        Some(self.current())
    }

    fn has_certs(&self) -> bool {
        true
    }
}
