//! Turning members' names into text, without guessing their encoding.

use std::{fmt, str::FromStr};

use oem_cp::code_table::DECODING_TABLE_CP_MAP;
use phdfs_common::limits::MAX_PATH_BYTES;

use crate::{Error, error::Excerpt};

/// The encoding of those names in an archive that do not state their own.
///
/// It is parsed from a label that browsers know, such as `gbk`, `shift_jis`, `euc-kr`,
/// `windows-1252` or `utf-8`, or from a code page's number, such as `cp437` or `cp936`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NameEncoding(Table);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Table {
    Web(&'static encoding_rs::Encoding),
    /// A code page of DOS, which Windows still uses in zips.
    Dos(u16),
}

impl FromStr for NameEncoding {
    type Err = Error;

    fn from_str(label: &str) -> Result<Self, Error> {
        let label = label.trim().to_ascii_lowercase();
        let web_label = match label.strip_prefix("cp").and_then(|number| number.parse().ok()) {
            Some(page) if DECODING_TABLE_CP_MAP.contains_key(&page) => {
                return Ok(Self(Table::Dos(page)));
            }
            Some(932) => "shift_jis",
            Some(936) => "gbk",
            Some(949) => "euc-kr",
            Some(950) => "big5",
            _ => &label,
        };
        let known = encoding_rs::Encoding::for_label(web_label.as_bytes());
        let known = known.filter(|encoding| encoding.is_ascii_compatible());
        known.map(|encoding| Self(Table::Web(encoding))).ok_or_else(|| {
            let why = "name one such as gbk, shift_jis, euc-kr, cp437, cp866, cp1252 or utf-8";
            Error::invalid(format!("encoding {label:?}"), why)
        })
    }
}

impl fmt::Display for NameEncoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Table::Web(encoding) => f.write_str(encoding.name()),
            Table::Dos(page) => write!(f, "cp{page}"),
        }
    }
}

/// What to do about names whose encoding is not known.
pub(super) const ASK_FOR_ENCODING: &str = "give the encoding of the archive's names with \
    --name-encoding, such as gbk, shift_jis, euc-kr, cp437, cp866, cp1252 or utf-8";

impl NameEncoding {
    pub(super) fn utf8() -> Self {
        Self(Table::Web(encoding_rs::UTF_8))
    }

    /// The error follows "its name" or "its target" in a message.
    pub(super) fn decode(self, raw: &[u8]) -> Result<String, String> {
        if raw.len() > MAX_PATH_BYTES {
            return Err(format!("is longer than {MAX_PATH_BYTES} bytes"));
        }
        let text = match self.0 {
            Table::Web(encoding) => {
                encoding.decode_without_bom_handling_and_without_replacement(raw).map(Into::into)
            }
            Table::Dos(page) => {
                DECODING_TABLE_CP_MAP.get(&page).and_then(|table| table.decode_string_checked(raw))
            }
        };
        text.ok_or_else(|| format!("is not {self}"))
    }
}

/// Decodes the names of one tar.
///
/// They are bytes from a Unix system, and are taken for UTF-8 while they all are. One that is not
/// casts doubt on the others, since a code page's bytes can be valid UTF-8 by chance: GBK's 猫 is è.
/// That includes names in PAX records, where GNU tar leaves bytes as it found them.
#[derive(Default)]
pub(super) struct TarNames<'a> {
    encoding: Option<NameEncoding>,
    pub has_code_page: bool,
    /// Says whether a name further on is not UTF-8. Asked at the first name that is not ASCII.
    look_ahead: Option<Box<dyn FnOnce() -> bool + 'a>>,
    first_taken_for_utf8: Option<String>,
}

impl<'a> TarNames<'a> {
    pub fn new(encoding: Option<NameEncoding>, look_ahead: impl FnOnce() -> bool + 'a) -> Self {
        Self { encoding, look_ahead: Some(Box::new(look_ahead)), ..Self::default() }
    }

    /// The error is as that of [`NameEncoding::decode`].
    pub fn decode(&mut self, raw: &[u8], is_from_pax: bool) -> Result<String, String> {
        let utf8 = NameEncoding::utf8();
        if raw.is_ascii() || raw.len() > MAX_PATH_BYTES || self.encoding == Some(utf8) {
            return utf8.decode(raw);
        }
        if is_from_pax || self.encoding.is_none() {
            let name = utf8.decode(raw);
            self.has_code_page = self.has_code_page
                || name.is_err()
                || self.look_ahead.take().is_some_and(|look| look());
            if let (Ok(name), false) = (name, self.has_code_page) {
                self.first_taken_for_utf8.get_or_insert_with(|| name.clone());
                return Ok(name);
            }
        }
        match (&self.first_taken_for_utf8, self.encoding) {
            (Some(earlier), _) => Err(format!(
                "shows that the archive's names are not UTF-8, so those stored before it, such as \
                 {}, may be garbled; remove them, and {ASK_FOR_ENCODING}",
                Excerpt(earlier)
            )),
            (None, Some(encoding)) => encoding.decode(raw),
            (None, None) if str::from_utf8(raw).is_ok() => {
                Err(format!("is in doubt, as others are not UTF-8; {ASK_FOR_ENCODING}"))
            }
            (None, None) => Err(format!("is not UTF-8; {ASK_FOR_ENCODING}")),
        }
    }
}
