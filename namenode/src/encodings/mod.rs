//! Holds every message and record to the bytes that earlier versions gave it. These tests are here
//! because the namenode is the one crate that sees all of those types.
//!
//! `fixtures/VERSION/NAME.encodings` has a line for each specimen: a name for its type, its
//! encoding in hex, and its value as JSON. A field or variant that is renamed in Rust keeps its
//! name there with `#[serde(rename)]`.

mod specimen;

use std::{collections::HashMap, fs, path::Path};

use phdfs_common::{
    codec,
    wire::{
        Node, Refusal,
        access::UserRecord,
        datanode,
        heartbeat::Authority,
        namenode::{self, SnapshotRecord},
        slots::{AcceleratorRecord, Origin, SlotRecord},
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

    /// Fails unless each line of each version still means what it did, and each specimen has a line.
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
            let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
            let bytes: Vec<_> = (0..hex.len()).step_by(2).map(byte).collect();
            let now = self.types[name](name, &bytes).unwrap_or_else(|error| error.to_string());
            assert_eq!(now, line, "a released encoding has changed; see docs/formats.md");
        }
        for line in &self.lines {
            let is_recorded = recorded.lines().any(|known| known == line);
            assert!(is_recorded, "this is new, so run scripts/fixtures: {line}");
        }
    }
}

macro_rules! with_replies {
    ($encodings:expr, $($call:ident)*) => {{
        // Does not compile until a new request is listed.
        let _ = |request: Request| match request { $(Request::$call(_))|* => {} };
        $encodings$(
            .with::<Result<<$call as Call>::Reply, Refusal>>(concat!("reply-to-", stringify!($call)))
        )*
    }};
}

#[test]
fn messages_keep_their_bytes() {
    use namenode::*;
    use phdfs_common::wire::{access::*, heartbeat::Heartbeat, job::NextJob, slots::*};

    let encodings = Encodings::default()
        .with::<Refusal>("refusal")
        .with::<Node>("row-of-a-listing")
        .with::<Terms>("signed-terms")
        .with::<Request>("to-namenode")
        .with::<datanode::Request>("to-datanode")
        .with::<datanode::WriteStep>("write-step")
        .with::<datanode::ReadReply>("read-reply")
        .with::<datanode::Written>("written")
        .with::<datanode::Inspection>("inspection")
        .with::<SlotReply>("slot-reply");
    let encodings = with_replies!(encodings,
        Submit Lookup Walk Members Locate ListDatasets Describe Status Check Heartbeat Consensus
        Inspect Backup Strays NextJob Regroup Rebalance AsUser WhoAmI ListUsers GrantRead ListSlots
        KeepSlots SlotPiles Origins
    );
    encodings.check("wire");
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
        .with::<rows::Claim>("claim")
        .with::<rows::Chore>("chore")
        .with::<rows::Lineage>("lineage")
        .with::<SnapshotRecord>("snapshot")
        .with::<UserRecord>("user")
        .with::<AcceleratorRecord>("accelerator")
        .with::<SlotRecord>("slot")
        .with::<Origin>("origin")
        .with::<Authority>("authority")
        .check("records");
}
