//! Zip and zip64.

use std::{
    fs::File,
    io::{self, BufReader, Read},
};

use phdfs_common::{clock::Timestamp, limits::MAX_PATH_BYTES, wire::Attributes};
use zip::{ExtraField, System, ZipArchive, read::ZipFile, result::ZipError};

use super::{Kind, Member, Visit};

pub(super) fn starts(head: &[u8]) -> bool {
    matches!(head, [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..])
}

pub(super) fn read(file: File, visit: Visit) -> io::Result<()> {
    let unindexed = |why: &dyn ToString| {
        let why = why.to_string();
        io::Error::other(format!("the archive is truncated or damaged ({why})"))
    };
    let mut archive = ZipArchive::new(BufReader::new(file)).map_err(|cause| unindexed(&cause))?;
    if archive.offset() != 0 {
        // A zip that was cut short can end with the index of another zip, stored inside it.
        return Err(unindexed(&"its index does not cover its first member"));
    }
    for index in 0..archive.len() {
        let entry = archive.by_index_data(index)?;
        // Most writers use UTF-8 whether or not they set the flag that says so.
        let mut name = match str::from_utf8(entry.name_raw()) {
            Ok(name) => name.to_owned(),
            Err(_) => entry.name()?.into_owned(),
        };
        if entry.system() == System::Dos {
            name = name.replace('\\', "/");
        }
        let mode = entry.unix_mode().filter(|_| entry.system() != System::Dos);
        let mode = mode.map(|mode| mode & 0o777).filter(|&mode| mode != 0);
        let mode = mode.unwrap_or(if name.ends_with('/') { 0o755 } else { 0o644 });
        let member = |kind, mtime| Member {
            name: name.clone().into_bytes(),
            kind,
            attributes: Attributes { mtime, mode },
        };
        // Each member has a checksum of its own, so one that is bad says nothing about the others.
        let outcome = match archive.by_index(index) {
            Ok(mut file) => kind(&name, &mut file)
                .and_then(|kind| visit(member(kind, mtime(&file)), &mut file))
                .map_err(|cause| match cause.kind() {
                    io::ErrorKind::Unsupported => format!("it cannot be unpacked ({cause})"),
                    _ => format!("it is damaged ({cause})"),
                }),
            Err(ZipError::UnsupportedArchive(ZipError::PASSWORD_REQUIRED)) => {
                Err("it is encrypted".into())
            }
            Err(cause) => Err(format!("it cannot be unpacked ({cause})")),
        };
        if let Err(why) = outcome {
            visit(member(Kind::Unusable(why), Timestamp(0)), &mut io::empty())?;
        }
    }
    Ok(())
}

fn kind(name: &str, file: &mut ZipFile<impl Read>) -> io::Result<Kind> {
    if name.ends_with('/') {
        return Ok(Kind::Dir);
    }
    if !file.is_symlink() {
        return Ok(Kind::File { size: file.size() });
    }
    let mut target = Vec::new();
    file.take(MAX_PATH_BYTES as u64).read_to_end(&mut target)?;
    Ok(Kind::Symlink(target))
}

/// The Unix time if there is one. The time that every member has is in no known zone: take UTC.
fn mtime(file: &ZipFile<impl Read>) -> Timestamp {
    let unix = file.extra_data_fields().find_map(|field| match field {
        ExtraField::ExtendedTimestamp(times) => times.mod_time(),
        _ => None,
    });
    let unix = unix.map(|seconds| Timestamp(i64::from(seconds) * 1_000_000_000));
    let zoneless = || humantime::parse_rfc3339_weak(&file.last_modified()?.to_string()).ok();
    unix.or_else(|| zoneless().map(Timestamp::from)).unwrap_or_default()
}
