//! The checksums that S3 clients send with an object, and may ask for again.
//!
//! One is kept as its header. A multipart upload's is either that of the whole object, combined from
//! the parts' CRCs, or *composite*: the checksum of the parts' checksums, a dash, and their number.

use base64::{Engine, prelude::BASE64_STANDARD};
use crc_fast::CrcAlgorithm;
use s3s::{
    S3Result,
    checksum::ChecksumHasher,
    crypto::Checksum as _,
    dto::{self, ChecksumType},
    s3_error,
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Algorithm {
    Crc32,
    Crc32c,
    Crc64Nvme,
    Sha1,
    Sha256,
}

impl Algorithm {
    pub const ALL: [Self; 5] =
        [Self::Crc32, Self::Crc32c, Self::Crc64Nvme, Self::Sha1, Self::Sha256];

    pub fn header(self) -> &'static str {
        match self {
            Self::Crc32 => "x-amz-checksum-crc32",
            Self::Crc32c => "x-amz-checksum-crc32c",
            Self::Crc64Nvme => "x-amz-checksum-crc64nvme",
            Self::Sha1 => "x-amz-checksum-sha1",
            Self::Sha256 => "x-amz-checksum-sha256",
        }
    }

    pub fn name(self) -> String {
        self.header().trim_start_matches("x-amz-checksum-").to_ascii_uppercase()
    }

    pub fn named(name: &str) -> S3Result<Self> {
        let found = Self::ALL.into_iter().find(|own| own.name().eq_ignore_ascii_case(name));
        found.ok_or_else(|| s3_error!(NotImplemented, "phdfs has no checksum {name:.40?}"))
    }

    pub fn of_header(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|own| own.header().eq_ignore_ascii_case(name))
    }

    /// With its length in bytes.
    pub fn crc(self) -> Option<(CrcAlgorithm, usize)> {
        match self {
            Self::Crc32 => Some((CrcAlgorithm::Crc32IsoHdlc, 4)),
            Self::Crc32c => Some((CrcAlgorithm::Crc32Iscsi, 4)),
            Self::Crc64Nvme => Some((CrcAlgorithm::Crc64Nvme, 8)),
            Self::Sha1 | Self::Sha256 => None,
        }
    }

    pub fn hasher(self) -> ChecksumHasher {
        let mut hasher = ChecksumHasher::default();
        match self {
            Self::Crc32 => hasher.crc32 = Some(s3s::crypto::Crc32::new()),
            Self::Crc32c => hasher.crc32c = Some(s3s::crypto::Crc32c::new()),
            Self::Crc64Nvme => hasher.crc64nvme = Some(s3s::crypto::Crc64Nvme::new()),
            Self::Sha1 => hasher.sha1 = Some(s3s::crypto::Sha1::new()),
            Self::Sha256 => hasher.sha256 = Some(s3s::crypto::Sha256::new()),
        }
        hasher
    }
}

#[derive(Clone, PartialEq)]
pub(super) struct Checksum {
    pub algorithm: Algorithm,
    /// In Base64.
    pub value: String,
}

/// Takes the checksum out of any of the `s3s` types that have a field for each algorithm.
macro_rules! checksum_in {
    ($fields:expr) => {{
        let from = $fields;
        let values = [
            from.checksum_crc32,
            from.checksum_crc32c,
            from.checksum_crc64nvme,
            from.checksum_sha1,
            from.checksum_sha256,
        ];
        let mut given = $crate::s3::checksum::Algorithm::ALL.into_iter().zip(values);
        given.find_map(|(algorithm, value)| {
            Some($crate::s3::checksum::Checksum { algorithm, value: value? })
        })
    }};
}

/// Puts an optional checksum into such a type.
macro_rules! with_checksum {
    ($fields:expr, $checksum:expr) => {{
        let mut to = $fields;
        if let Some($crate::s3::checksum::Checksum { algorithm, value }) = $checksum {
            use $crate::s3::checksum::Algorithm;
            *match algorithm {
                Algorithm::Crc32 => &mut to.checksum_crc32,
                Algorithm::Crc32c => &mut to.checksum_crc32c,
                Algorithm::Crc64Nvme => &mut to.checksum_crc64nvme,
                Algorithm::Sha1 => &mut to.checksum_sha1,
                Algorithm::Sha256 => &mut to.checksum_sha256,
            } = Some(value);
        }
        to
    }};
}

pub(super) use {checksum_in, with_checksum};

impl Checksum {
    /// The one among an object's headers.
    pub fn kept_in(headers: &[(String, String)]) -> Option<Self> {
        headers.iter().find_map(|(name, value)| {
            Some(Self { algorithm: Algorithm::of_header(name)?, value: value.clone() })
        })
    }

    pub fn finish(hasher: ChecksumHasher) -> Option<Self> {
        checksum_in!(hasher.finalize())
    }

    /// That which phdfs has for every file.
    pub fn of_crc32c(crc: u32) -> Self {
        Self { algorithm: Algorithm::Crc32c, value: BASE64_STANDARD.encode(crc.to_be_bytes()) }
    }

    pub fn header(self) -> (String, String) {
        (self.algorithm.header().into(), self.value)
    }

    pub fn kind(&self) -> dto::ChecksumType {
        let is_composite = self.value.contains('-');
        ChecksumType::from_static(if is_composite {
            ChecksumType::COMPOSITE
        } else {
            ChecksumType::FULL_OBJECT
        })
    }

    /// Fails unless this is what the caller `declared`. It may leave out the number of parts.
    pub fn verify(&self, declared: &str) -> S3Result<()> {
        if self.value == declared || self.value.split('-').next() == Some(declared) {
            return Ok(());
        }
        let name = self.algorithm.name();
        Err(s3_error!(BadDigest, "The {name} you specified did not match the calculated checksum."))
    }

    /// That of an object whose parts have these checksums and sizes, if they allow one.
    pub fn of_parts(
        algorithm: Algorithm,
        is_composite: bool,
        parts: impl Iterator<Item = (Option<Self>, u64)>,
    ) -> Option<Self> {
        let decode = |(checksum, size): (Option<Self>, u64)| {
            let value = checksum.filter(|own| own.algorithm == algorithm)?.value;
            Some((BASE64_STANDARD.decode(value).ok()?, size))
        };
        let parts: Vec<_> = parts.map(decode).collect::<Option<_>>()?;
        if is_composite {
            let mut hasher = algorithm.hasher();
            parts.iter().for_each(|(bytes, _)| hasher.update(bytes));
            let value = format!("{}-{}", Self::finish(hasher)?.value, parts.len());
            return Some(Self { algorithm, value });
        }
        let (crc, len) = algorithm.crc()?;
        let whole = parts.iter().fold(0, |whole, (bytes, size)| {
            let own = bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte));
            crc_fast::checksum_combine(crc, whole, own, *size)
        });
        Some(Self { algorithm, value: BASE64_STANDARD.encode(&whole.to_be_bytes()[8 - len..]) })
    }
}
