//! What a column's cells are, and how each is stored.

use std::io;

use rmp::encode;

use crate::error::Excerpt;

/// What programs write for a number that is missing.
const MISSING: [&str; 6] = ["", "nan", "na", "n/a", "#n/a", "null"];
/// A column with this many more cells of text than others is not looked at further.
const PLAINLY_TEXT: u64 = 16;

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Kind {
    #[default]
    Missing,
    Integer,
    /// With its decimal mark, if it has one.
    Float(Option<char>),
    Bool,
    Text,
}

/// The number in a cell. Where semicolons separate cells, a comma may be the decimal mark.
fn float(cell: &str, separator: u8) -> Option<f64> {
    let digits = cell.strip_prefix('-').unwrap_or(cell).as_bytes();
    let is_plain = !matches!(digits, [b'0', b'0'..=b'9', ..] | [b'+', ..]);
    // A longer run of digits is some kind of id, which a float would round.
    let is_long_id = digits.len() > 15 && digits.iter().all(u8::is_ascii_digit);
    let is_number = is_plain && !is_long_id && digits.iter().any(u8::is_ascii_digit);
    let number = match separator == b';' && is_number {
        true => cell.replace(',', ".").parse::<f64>(),
        false => cell.parse(),
    };
    let is_infinity = digits.eq_ignore_ascii_case(b"inf");
    number.ok().filter(|number| is_infinity || (is_number && number.is_finite()))
}

impl Kind {
    pub fn of(cell: &str, separator: u8) -> Self {
        let is = |word: &str| cell.eq_ignore_ascii_case(word);
        if MISSING.into_iter().any(is) {
            Self::Missing
        } else if cell.parse::<i64>().is_ok_and(|number| number.to_string() == cell) {
            Self::Integer
        } else if is("true") || is("false") {
            Self::Bool
        } else {
            let mark = || cell.chars().find(|c| matches!(c, '.' | ','));
            float(cell, separator).map_or(Self::Text, |_| Self::Float(mark()))
        }
    }

    /// What a column with cells of both kinds is. Beside `12,5`, the `.` of `1.234` may group digits.
    pub fn with(self, other: Self) -> Self {
        match (self, other) {
            (Self::Missing, kind) | (kind, Self::Missing) => kind,
            (Self::Integer | Self::Float(None), float @ Self::Float(_))
            | (float @ Self::Float(_), Self::Integer | Self::Float(None)) => float,
            _ if self == other => self,
            _ => Self::Text,
        }
    }

    /// What a reader gets, if the column has any value.
    pub fn name(self) -> Option<&'static str> {
        match self {
            Self::Missing => None,
            Self::Integer | Self::Float(_) => Some("numbers"),
            Self::Bool => Some("booleans"),
            Self::Text => Some("text"),
        }
    }

    pub fn write(self, cell: &str, separator: u8, bytes: &mut Vec<u8>) -> io::Result<()> {
        let trimmed = cell.trim();
        let changed = || io::Error::other("the file changed while it was being read");
        match self {
            Self::Text | Self::Missing => encode::write_str(bytes, cell)?,
            _ if Self::of(trimmed, separator) == Self::Missing => encode::write_nil(bytes)?,
            Self::Bool => encode::write_bool(bytes, trimmed.eq_ignore_ascii_case("true"))?,
            Self::Integer => {
                _ = encode::write_sint(bytes, trimmed.parse().map_err(|_| changed())?)?
            }
            Self::Float(_) => {
                let number = float(trimmed, separator).or_else(|| trimmed.parse().ok());
                encode::write_f64(bytes, number.ok_or_else(changed)?)?;
            }
        }
        Ok(())
    }
}

/// What has been seen of a column.
#[derive(Clone, Default)]
pub(super) struct Column {
    pub kind: Kind,
    texts: u64,
    others: u64,
    /// The cell that made it text.
    odd_one: String,
}

impl Column {
    pub fn note(&mut self, cell: &str, separator: u8, line: u64) {
        if self.texts > self.others + PLAINLY_TEXT {
            return;
        }
        let kind = Kind::of(cell.trim(), separator);
        self.texts += u64::from(kind == Kind::Text);
        self.others += u64::from(!matches!(kind, Kind::Text | Kind::Missing));
        if self.kind != Kind::Text && self.kind.with(kind) == Kind::Text {
            self.odd_one = format!("{} in line {line}", Excerpt(cell));
        }
        self.kind = self.kind.with(kind);
    }

    /// The cell that made it text, though most of them are not.
    pub fn odd_one(&self) -> Option<&str> {
        (self.kind == Kind::Text && self.others > self.texts).then_some(&self.odd_one)
    }
}
