//! Parquet.

use std::{fs::File, io, panic, path::Path};

use parquet::{
    basic::{LogicalType, TimeUnit},
    file::reader::{FileReader, SerializedFileReader},
    record::{Field, Row, reader::RowIter},
    schema::types::Type,
};
use rmp::encode;

use super::at;
use crate::row_file::RowWriter;

/// The values that are decoded at a time in each column. They may be whole images or recordings.
const BATCH_VALUES: usize = 64;

pub(super) fn read(path: &Path, rows: &mut RowWriter) -> io::Result<Vec<String>> {
    // The library panics on some damage, and on types that it cannot give as rows.
    panic::catch_unwind(panic::AssertUnwindSafe(|| read_rows(path, rows))).unwrap_or_else(|_| {
        Err(io::Error::other("it is damaged, or has a type that cannot be read, such as INTERVAL"))
    })
}

fn read_rows(path: &Path, rows: &mut RowWriter) -> io::Result<Vec<String>> {
    let unreadable = |cause| io::Error::other(format!("it is not a whole Parquet file: {cause}"));
    let reader = SerializedFileReader::new(File::open(path)?).map_err(unreadable)?;
    let types = reader.metadata().file_metadata().schema().get_fields();
    for (number, column) in types.iter().enumerate() {
        if rows.column(column.name())? != number {
            return Err(io::Error::other(format!("two columns are named {:?}", column.name())));
        }
    }
    let (mut warnings, mut has_warned) = (Vec::new(), vec![false; types.len()]);
    let records = RowIter::from_file(None, &reader).map_err(unreadable)?;
    for (record, number) in records.with_batch_size(BATCH_VALUES).zip(1..) {
        let record = record.map_err(|cause| at("row", number, format_args!("{cause:.300}")))?;
        for (column, (name, field)) in record.into_columns().into_iter().enumerate() {
            if !has_warned[column] && matches!(&field, Field::Group(media) if lacks_bytes(media)) {
                has_warned[column] = true;
                warnings
                    .push(format!("row {number} has only the path of its {name:?}, not its bytes"));
            }
            let field = in_microseconds(field, &types[column]);
            rows.cell(column, |bytes| write(&field, bytes))
                .map_err(|why| at("row", number, why))?;
        }
        rows.end_row()?;
    }
    Ok(warnings)
}

/// Whether this is an image or a recording, as Hugging Face stores those, that points at a file.
fn lacks_bytes(media: &Row) -> bool {
    let has = |wanted: &str, is_null: bool| {
        media
            .get_column_iter()
            .any(|(name, field)| name == wanted && is_null == (*field == Field::Null))
    };
    has("bytes", true) && has("path", false)
}

/// The library gives a time in nanoseconds, as pandas writes it, as a bare number.
fn in_microseconds(field: Field, column: &Type) -> Field {
    match (field, column.get_basic_info().logical_type_ref()) {
        (Field::Long(nanos), Some(LogicalType::Timestamp(time)))
            if time.unit == TimeUnit::NANOS =>
        {
            Field::TimestampMicros(nanos.div_euclid(1000))
        }
        (Field::Long(nanos), Some(LogicalType::Time(time))) if time.unit == TimeUnit::NANOS => {
            Field::TimeMicros(nanos / 1000)
        }
        (field, _) => field,
    }
}

fn write(field: &Field, bytes: &mut Vec<u8>) -> io::Result<()> {
    match *field {
        Field::Null => encode::write_nil(bytes)?,
        Field::Bool(truth) => encode::write_bool(bytes, truth)?,
        Field::Byte(number) => _ = encode::write_sint(bytes, number.into())?,
        Field::Short(number) => _ = encode::write_sint(bytes, number.into())?,
        Field::Int(number) => _ = encode::write_sint(bytes, number.into())?,
        Field::Long(number) => _ = encode::write_sint(bytes, number)?,
        Field::UByte(number) => _ = encode::write_uint(bytes, number.into())?,
        Field::UShort(number) => _ = encode::write_uint(bytes, number.into())?,
        Field::UInt(number) => _ = encode::write_uint(bytes, number.into())?,
        Field::ULong(number) => _ = encode::write_uint(bytes, number)?,
        Field::Float16(number) => encode::write_f32(bytes, number.into())?,
        Field::Float(number) => encode::write_f32(bytes, number)?,
        Field::Double(number) => encode::write_f64(bytes, number)?,
        Field::Str(ref text) => encode::write_str(bytes, text)?,
        Field::Bytes(ref contents) => encode::write_bin(bytes, contents.data())?,
        Field::Decimal(_) => encode::write_str(bytes, field.to_string().trim_end_matches('.'))?,
        Field::Date(_)
        | Field::TimeMillis(_)
        | Field::TimeMicros(_)
        | Field::TimestampMillis(_)
        | Field::TimestampMicros(_) => {
            encode::write_str(bytes, &field.to_string().replace(" +", "+").replace(' ', "T"))?;
        }
        Field::Group(ref members) => {
            encode::write_map_len(bytes, members.len() as u32)?;
            for (name, member) in members.get_column_iter() {
                encode::write_str(bytes, name)?;
                write(member, bytes)?;
            }
        }
        Field::ListInternal(ref items) => {
            encode::write_array_len(bytes, items.len() as u32)?;
            items.elements().iter().try_for_each(|item| write(item, bytes))?;
        }
        Field::MapInternal(ref map) => {
            encode::write_map_len(bytes, map.len() as u32)?;
            let mut parts = map.entries().iter().flat_map(|(key, value)| [key, value]);
            parts.try_for_each(|part| write(part, bytes))?;
        }
    }
    Ok(())
}
