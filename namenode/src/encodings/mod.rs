//! Holds every row and log entry to the bytes that released versions gave it.
//!
//! `fixtures/VERSION/NAME.encodings` has a line for each specimen: a name for its type, its
//! encoding in hex, and its value as JSON. A field or variant that is renamed in Rust keeps its
//! name there with `#[serde(rename)]`.

pub(crate) mod specimen;

use std::{collections::HashMap, fs, path::Path};

use phdfs_common::{
    codec,
    stored::{
        AcceleratorRecord, AccessKeyRecord, Authority, ChangedPaths, LogRecord, Origin, Revocation,
        RevocationList, SlotRecord, SnapshotRecord, UserRecord,
    },
};
use serde::{Serialize, de::DeserializeOwned};
use specimen::Maker;

use crate::state::rows;

/// Decodes a value, and gives its line.
type Reread = fn(&str, &[u8]) -> Result<String, codec::DecodeError>;

#[derive(Default)]
pub(crate) struct Encodings {
    maker: Maker,
    lines: Vec<String>,
    types: HashMap<&'static str, Reread>,
}

fn line<T: Serialize>(name: &str, value: &T) -> String {
    let hex: String = codec::encode(value).iter().map(|byte| format!("{byte:02x}")).collect();
    format!("{name} {hex} {}", serde_json::to_string(value).unwrap())
}

impl Encodings {
    pub fn with<T: Serialize + DeserializeOwned>(mut self, name: &'static str) -> Self {
        self.lines.extend(self.maker.specimens::<T>().iter().map(|value| line(name, value)));
        self.types.insert(name, |name, bytes| Ok(line(name, &codec::decode::<T>(bytes)?)));
        self
    }

    /// Fails unless each stored type's lines still mean what they did. In a release, each specimen
    /// must have a line too.
    pub fn check(self, name: &str) {
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures");
        let file = |version: &Path| version.join(name).with_extension("encodings");
        if let Some(version) = std::env::var_os("PHDFS_WRITE_FIXTURES") {
            fs::write(file(version.as_ref()), self.lines.join("\n") + "\n").unwrap();
        }
        let versions = fs::read_dir(fixtures).unwrap().map(|entry| entry.unwrap().path());
        let read = |version: std::path::PathBuf| fs::read_to_string(file(&version)).unwrap();
        let recorded: String = versions.filter(|path| path.is_dir()).map(read).collect();
        for line in recorded.lines() {
            let mut words = line.split(' ');
            let (name, hex) = (words.next().unwrap(), words.next().unwrap());
            // 0.1.0 also recorded messages, which are free to change.
            let Some(reread) = self.types.get(name) else { continue };
            let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
            let bytes: Vec<_> = (0..hex.len()).step_by(2).map(byte).collect();
            let now = reread(name, &bytes).unwrap_or_else(|error| error.to_string());
            assert_eq!(now, line, "a released encoding has changed; see docs/reference/formats.md");
        }
        if !env!("CARGO_PKG_VERSION_PRE").is_empty() {
            return;
        }
        for line in &self.lines {
            let is_recorded = recorded.lines().any(|known| known == line);
            assert!(is_recorded, "this is new, so run scripts/fixtures: {line}");
        }
    }
}

#[test]
fn records_keep_their_bytes() {
    Encodings::default()
        .with::<rows::DatasetRow>("dataset")
        .with::<rows::Row>("row")
        .with::<rows::Hold>("hold")
        .with::<rows::PileRow>("pile")
        .with::<rows::Member>("member")
        .with::<rows::BlockRow>("block")
        .with::<rows::StripeRow>("stripe")
        .with::<rows::Claim>("claim")
        .with::<rows::Chore>("chore")
        .with::<rows::Lineage>("lineage")
        .with::<rows::History>("history")
        .with::<rows::VersionKind>("version-kind")
        .with::<rows::OperationRow>("operation")
        .with::<rows::Draft>("draft")
        .with::<LogRecord>("log")
        .with::<ChangedPaths>("changed-paths")
        .with::<SnapshotRecord>("snapshot")
        .with::<UserRecord>("user")
        .with::<AccessKeyRecord>("access-key")
        .with::<AcceleratorRecord>("accelerator")
        .with::<SlotRecord>("slot")
        .with::<Origin>("origin")
        .with::<Authority>("authority")
        .with::<Revocation>("revocation")
        .with::<RevocationList>("revocation-list")
        .check("records");
}
