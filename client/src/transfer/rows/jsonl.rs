//! JSON Lines: an object on each line.

use std::io::{self, BufRead, Read};

use jiter::{
    JsonErrorType::{LoneLeadingSurrogateInHexEscape, UnexpectedEndOfHexEscape},
    JsonValue,
};
use rmp::encode;

use super::at;
use crate::row_file::{MAX_ROW_BYTES, RowWriter};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub(super) fn read(mut text: impl BufRead, rows: &mut RowWriter) -> io::Result<()> {
    let mut line = Vec::new();
    for number in 1.. {
        line.clear();
        let read = text.by_ref().take(MAX_ROW_BYTES as u64 + 1).read_until(b'\n', &mut line);
        match read.map_err(|cause| at("line", number, cause))? {
            0 => break,
            len if len > MAX_ROW_BYTES => return Err(at("line", number, "it has over 256 MiB")),
            _ => add_line(&line, rows).map_err(|cause| at("line", number, cause))?,
        }
    }
    Ok(())
}

fn add_line(line: &[u8], rows: &mut RowWriter) -> io::Result<()> {
    // Files that were joined have a mark at the start of each.
    let line = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line).trim_ascii_end();
    let refusal = match line.trim_ascii_start() {
        [] => return Ok(()),
        [b'{'] => "an object goes on over several lines; `jq -c .` puts each on one",
        [b'[', ..] => "it starts a JSON array; `jq -c '.[]'` puts each of its objects on a line",
        _ => match JsonValue::parse(line, true) {
            Ok(JsonValue::Object(members)) => {
                for (name, value) in members.iter() {
                    let column = rows.column(name)?;
                    rows.cell(column, |bytes| write(value, bytes))?;
                }
                return rows.end_row();
            }
            Ok(_) => "it is not a JSON object",
            Err(_) if str::from_utf8(line).is_err() => "it is not UTF-8 text",
            Err(_) if line.contains(&b'\r') => {
                "its lines end in CR alone; `tr '\\r' '\\n'` mends that"
            }
            Err(cause)
                if matches!(
                    cause.error_type,
                    LoneLeadingSurrogateInHexEscape | UnexpectedEndOfHexEscape
                ) =>
            {
                "a `\\u` escape is half of a surrogate pair, which UTF-8 cannot hold"
            }
            Err(cause) => {
                let (why, byte) = (cause.error_type, cause.index + 1);
                return Err(io::Error::other(format!("it is not JSON: {why}, at byte {byte}")));
            }
        },
    };
    Err(io::Error::other(refusal))
}

/// The parser limits the depth.
fn write(value: &JsonValue, bytes: &mut Vec<u8>) -> io::Result<()> {
    match value {
        JsonValue::Null => encode::write_nil(bytes)?,
        JsonValue::Bool(truth) => encode::write_bool(bytes, *truth)?,
        JsonValue::Int(number) => _ = encode::write_sint(bytes, *number)?,
        JsonValue::BigInt(number) => {
            let too_long = || io::Error::other("an integer does not fit 64 bits; write it as text");
            match i64::try_from(number) {
                Ok(number) => encode::write_sint(bytes, number)?,
                Err(_) => encode::write_uint(bytes, number.try_into().map_err(|_| too_long())?)?,
            };
        }
        JsonValue::Float(number) => encode::write_f64(bytes, *number)?,
        JsonValue::Str(text) => encode::write_str(bytes, text)?,
        JsonValue::Array(items) => {
            encode::write_array_len(bytes, items.len() as u32)?;
            items.iter().try_for_each(|item| write(item, bytes))?;
        }
        JsonValue::Object(members) => {
            encode::write_map_len(bytes, members.len() as u32)?;
            for (name, member) in members.iter() {
                encode::write_str(bytes, name)?;
                write(member, bytes)?;
            }
        }
    }
    Ok(())
}
