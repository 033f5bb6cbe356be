//! Signing and checking grants.
//!
//! A namenode signs with the key of its certificate. So there is no secret to hand out or to lose,
//! and a grant stays good through restarts and elections.

use std::time::Duration;

use bytes::Bytes;
use rustls::{
    SignatureScheme,
    client::danger::ServerCertVerifier,
    pki_types::{CertificateDer, ServerName, UnixTime},
};

use super::{Credentials, Identity, Role, certificate::is_signed_by};
use crate::{
    clock::Timestamp,
    codec,
    stored::Fingerprint,
    wire::{
        Refusal,
        access::{Grant, Permit, Terms},
    },
};

/// Nothing that TLS signs starts like this.
const CONTEXT: &[u8] = b"phdfs grant\0";
const NOT_A_NAMENODES: &str = "no namenode of this cluster signed it";

fn message(terms: &Terms) -> Vec<u8> {
    [CONTEXT, &codec::encode(terms)].concat()
}

fn bad(cause: impl ToString) -> Refusal {
    Refusal::BadGrant(cause.to_string())
}

impl Grant {
    /// The key that signed it. Whoever remembers a grant must drop it when this is revoked.
    pub fn signer_key(&self) -> Result<Fingerprint, Refusal> {
        let signer = Identity::of(&CertificateDer::from(&self.signer[..]));
        signer.map(|signer| signer.key).ok_or_else(|| bad(NOT_A_NAMENODES))
    }
}

impl Credentials {
    /// Signs a grant. Datanodes take only a namenode's.
    pub fn grant(
        &self,
        holder: Fingerprint,
        permit: Permit,
        lasts: Duration,
    ) -> Result<Grant, Refusal> {
        let terms = Terms { holder, permit, expires: Timestamp::now().after(lasts) };
        let (signer, signature) = self.sign(&message(&terms))?;
        Ok(Grant { terms, signer, signature })
    }

    /// Gives the holder's certificate, and its signature of `message`.
    pub(super) fn sign(&self, message: &[u8]) -> Result<(Bytes, Bytes), Refusal> {
        let own = self.own.current();
        let signer = own.key.choose_scheme(&[SignatureScheme::ECDSA_NISTP256_SHA256]);
        let signer = signer.ok_or_else(|| bad("the namenode's key is not one that phdfs made"))?;
        Ok((Bytes::copy_from_slice(&own.cert[0]), signer.sign(message).map_err(bad)?.into()))
    }

    /// Whether `signer` was the certificate of a namenode of this cluster at `time`, and its key made
    /// `signature`.
    pub(super) fn is_signed_by_namenode(
        &self,
        signer: &[u8],
        message: &[u8],
        signature: &[u8],
        time: Timestamp,
    ) -> bool {
        let signer = CertificateDer::from(signer);
        let time = UnixTime::since_unix_epoch(Duration::from_nanos(time.0.max(0) as u64));
        let is_trusted = ServerName::try_from(Role::Namenode.server_name()).is_ok_and(|role| {
            self.servers.verify_server_cert(&signer, &[], &role, &[], time).is_ok()
        });
        is_trusted && is_signed_by(&signer, message, signature)
    }

    /// Gives the terms, if a namenode of this cluster signed them for `holder` and they still hold.
    pub fn check_grant(&self, grant: Grant, holder: Fingerprint) -> Result<Terms, Refusal> {
        let signer_key = grant.signer_key()?;
        let Grant { terms, signer, signature } = grant;
        if !self.is_signed_by_namenode(&signer, &message(&terms), &signature, Timestamp::now()) {
            Err(bad(NOT_A_NAMENODES))
        } else if self.revocations().contains(signer_key) {
            Err(bad("the certificate of the namenode that signed it is revoked"))
        } else if terms.holder != holder {
            Err(bad("it was given to someone else"))
        } else if terms.expires <= Timestamp::now() {
            Err(bad("it has expired; if it is new, compare the clocks of the nodes"))
        } else {
            Ok(terms)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::DatasetId;

    /// During an upgrade, a datanode checks what a namenode of another version signed.
    #[test]
    fn the_signed_bytes_are_as_released() {
        let (holder, permit) = (Fingerprint::of(b""), Permit::Read(DatasetId(7)));
        let terms = Terms { holder, permit, expires: Timestamp(1) };
        assert_eq!(message(&terms), [b"phdfs grant\0", &codec::encode(&terms)[..]].concat());
    }
}
