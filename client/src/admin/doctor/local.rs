//! The checks that need no node.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use phdfs_common::{
    clock::Timestamp,
    transport::{Credentials, CredentialsError, Identity, TlsFiles, read_validity},
};

use super::findings::Findings;
use crate::Config;

pub(super) const MACHINE: &str = "this machine";
const WHOLE_TLS: &str = "copy the whole `tls` directory that `phdfs init` or `phdfs admin user add` \
                         wrote beside the config, and let this account read it";

/// Gives what is needed to call nodes, unless that is bound to fail.
pub(super) fn check(path: &Path, found: &mut Findings) -> Option<(Config, Credentials)> {
    found.about(MACHINE);
    found.ok("version", format!("version {}", env!("CARGO_PKG_VERSION")));
    let remedy = "mend the file, or pass --config or set PHDFS_CONFIG to the client.toml that \
                  `phdfs dev`, `phdfs init` or `phdfs admin user add` wrote";
    let config = Config::load(path).map_err(|error| found.fail("config", error, remedy)).ok()?;
    found.ok("config", format!("config {}", path.display()));
    check_writable(&config.manifest_dir, "manifest_dir", found);
    if let Some(cache) = config.cache() {
        check_writable(&cache.dir, "node_cache.dir", found);
    }
    let credentials = check_certificates(&config.tls, found);
    let credentials = credentials.map_err(|error| found.fail("certificate", error, WHOLE_TLS));
    Some((config, credentials.ok()??))
}

fn check_writable(dir: &Path, key: &str, found: &mut Findings) {
    if let Err(cause) = fs::create_dir_all(dir).and_then(|()| tempfile::tempfile_in(dir)) {
        let remedy =
            format!("set `{key}` to a directory on a local disk that this account may write");
        found.warn("config", format!("cannot write in {}: {cause}", dir.display()), remedy);
    }
}

fn check_certificates(
    files: &TlsFiles,
    found: &mut Findings,
) -> Result<Option<Credentials>, CredentialsError> {
    let credentials = Credentials::load(files)?;
    let Identity { cluster, role, name, .. } = credentials.identity();
    let trusted = Identity::cluster_of_authority(&files.authority)?;
    if trusted != *cluster {
        let detail =
            format!("the certificate is of cluster {cluster}, and the authority of {trusted}");
        found.fail("certificate", detail, WHOLE_TLS);
        return Ok(None);
    }
    found.ok("certificate", format!("acts as {name} ({})", role.as_str()));
    if fs::metadata(&files.key).is_ok_and(|key| key.permissions().mode() & 0o004 != 0) {
        let detail = format!("{} may be read by everyone", files.key.display());
        found.warn("certificate", detail, "take that right away with `chmod o-r`");
    }
    let (own, authority) = (read_validity(&files.certificate)?, read_validity(&files.authority)?);
    let validity = own.start.max(authority.start)..own.end.min(authority.end);
    let now = Timestamp::now();
    found.certificate(validity.clone(), now);
    Ok(validity.contains(&now).then_some(credentials))
}
