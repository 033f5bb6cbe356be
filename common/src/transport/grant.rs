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

use super::{Credentials, Role, certificate::is_signed_by};
use crate::{
    clock::Timestamp,
    codec,
    wire::{
        Refusal,
        access::{Fingerprint, Grant, Permit, Terms},
    },
};

/// Nothing that TLS signs starts like this.
const CONTEXT: &[u8] = b"phdfs grant\0";

fn message(terms: &Terms) -> Vec<u8> {
    [CONTEXT, &codec::encode(terms)].concat()
}

fn bad(cause: impl ToString) -> Refusal {
    Refusal::BadGrant(cause.to_string())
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
        let own = self.own.current();
        let signer = own.key.choose_scheme(&[SignatureScheme::ECDSA_NISTP256_SHA256]);
        let signer = signer.ok_or_else(|| bad("the namenode's key is not one that phdfs made"))?;
        let signature = signer.sign(&message(&terms)).map_err(bad)?.into();
        Ok(Grant { terms, signer: Bytes::copy_from_slice(&own.cert[0]), signature })
    }

    /// Gives the terms, if a namenode of this cluster signed them for `holder` and they still hold.
    pub fn check_grant(&self, grant: Grant, holder: Fingerprint) -> Result<Terms, Refusal> {
        let Grant { terms, signer, signature } = grant;
        let signer = CertificateDer::from(&signer[..]);
        let role = ServerName::try_from(Role::Namenode.server_name()).map_err(bad)?;
        let trusted = self.servers.verify_server_cert(&signer, &[], &role, &[], UnixTime::now());
        if trusted.is_err() || !is_signed_by(&signer, &message(&terms), &signature) {
            Err(bad("no namenode of this cluster signed it"))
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
