//! Rebuilding, with no cluster, the blocks that some block files lack and their parity has.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs::{self, File},
    path::{Path, PathBuf},
};

use phdfs_common::{
    format::{Block, ReadAt, stripe::Decoded},
    ids::{BlockId, ClusterId},
    stored::{Shard, Stripe},
};
use tempfile::TempDir;

use crate::{Error, Result, error::Detail};

/// Block files with their parity put to use.
pub(super) struct DataBlocks {
    /// The blocks of files, rebuilt ones included.
    pub paths: Vec<PathBuf>,
    /// The blocks that are absent and could not be rebuilt.
    pub failures: Vec<Error>,
    _rebuilt: Option<TempDir>,
}

impl DataBlocks {
    /// Rebuilds each member of a stripe that has no sound replica among `given`, in a temporary
    /// directory inside `dest`.
    pub fn of(given: &[PathBuf], dest: &Path) -> Result<Self> {
        let (mut replicas, mut stripes) =
            (HashMap::<BlockId, Vec<&PathBuf>>::new(), BTreeMap::new());
        let (mut paths, mut failures) = (Vec::new(), Vec::new());
        let ids: Vec<_> = given.iter().map(|path| identify(path, &mut stripes)).collect();
        let parity = stripes.values().flat_map(|(_, stripe, _)| stripe.parity());
        let parity: HashSet<_> = parity.map(|shard| shard.block).collect();
        for (path, id) in given.iter().zip(ids) {
            id.into_iter().for_each(|id| replicas.entry(id).or_default().push(path));
            paths.extend((!id.is_some_and(|id| parity.contains(&id))).then(|| path.clone()));
        }
        let mut rebuilt = None;
        for (cluster, stripe, parity_path) in stripes.values() {
            let open = |(member, block)| {
                let files = replicas.get(&block)?.iter().filter_map(|path| File::open(path).ok());
                files
                    .into_iter()
                    .find(|file| stripe.shards[member as usize].is_in(file))
                    .map(|file| (member as usize, file))
            };
            let sound: Vec<_> = (0u8..).zip(stripe.blocks()).filter_map(open).collect();
            for (member, shard) in stripe.data().iter().enumerate() {
                if sound.iter().any(|source| source.0 == member) {
                    continue;
                }
                let dir = match &rebuilt {
                    Some(dir) => dir,
                    None => {
                        let made = fs::create_dir_all(dest)
                            .and_then(|()| TempDir::with_prefix_in(".rebuilt", dest));
                        rebuilt.insert(made.map_err(|cause| Error::local(dest, cause))?)
                    }
                };
                let path = dir.path().join(format!("{}.blk", shard.block));
                let sources =
                    sound.iter().map(|(member, file)| (*member, file as &dyn ReadAt)).collect();
                match stripe.rebuild(*cluster, member, sources, || File::create(&path)) {
                    // First, so that it is preferred to a damaged replica.
                    Ok(_) => paths.insert(0, path),
                    Err(cause) => {
                        let decoded = decode_each_way(*cluster, stripe, member, &replicas, &path)?;
                        // What is wrong with a replica that is there is said when it is read.
                        if decoded.is_empty() && !replicas.contains_key(&shard.block) {
                            let path = parity_path.with_file_name(format!("{}.blk", shard.block));
                            failures.push(Detail::BlockFile { path, cause }.into());
                        }
                        paths.extend(decoded);
                    }
                }
            }
        }
        Ok(Self { paths, failures, _rebuilt: rebuilt })
    }
}

/// Writes what a few choices of the other members decode to, damaged or not, beside `path`. Each is a
/// replica in which a part is sound if the spans that it comes from are.
fn decode_each_way(
    cluster: ClusterId,
    stripe: &Stripe,
    member: usize,
    replicas: &HashMap<BlockId, Vec<&PathBuf>>,
    path: &Path,
) -> Result<Vec<PathBuf>> {
    let others = stripe.blocks().enumerate().filter(|&(other, _)| other != member);
    let open = |(other, block)| Some((other, File::open(replicas.get(&block)?.first()?).ok()?));
    let files: Vec<_> = others.filter_map(open).collect();
    let sources: Vec<_> = files.iter().map(|(other, file)| (*other, file as &dyn ReadAt)).collect();
    let write = |(number, decoded): (usize, Decoded)| {
        let path = path.with_extension(format!("{number}.blk"));
        let (bytes, _) = Block(&decoded).read_leniently(0..stripe.shards[member].end.into());
        fs::write(&path, bytes).map_err(|cause| Error::local(&path, cause)).map(|()| path)
    };
    stripe.decode(cluster, member, &sources).take(sources.len()).enumerate().map(write).collect()
}

/// The id of a block file, by its header or else its name. A parity block's stripe is noted.
fn identify<'a>(
    path: &'a Path,
    stripes: &mut BTreeMap<BlockId, (ClusterId, Stripe, &'a Path)>,
) -> Option<BlockId> {
    let file = File::open(path).ok()?;
    let Ok(header) = Block(&file).header() else { return path.file_stem()?.to_str()?.parse().ok() };
    if let Ok(Some(stripe)) = Stripe::of_block(&file) {
        stripes.insert(stripe.id(), (header.cluster, stripe, path));
    }
    Some(header.block)
}

/// A parity block, as its file describes it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ParityFile {
    /// Its id.
    pub id: String,
    /// Its dataset's path when it was written.
    pub dataset: String,
    /// The ids of the data blocks that it protects.
    pub data_blocks: Vec<String>,
    /// The ids of all the parity blocks of its stripe.
    pub parity_blocks: Vec<String>,
    /// Whether its bytes match their checksum.
    pub is_sound: bool,
}

impl ParityFile {
    /// Reads and checks the file, if it can be told that it is a parity block.
    pub fn open(path: &Path) -> Option<Self> {
        let file = File::open(path).ok()?;
        let (id, stripe) = (Block(&file).header().ok()?.block, Stripe::of_block(&file).ok()??);
        let ids = |shards: &[Shard]| shards.iter().map(|shard| shard.block.to_string()).collect();
        Some(Self {
            id: id.to_string(),
            dataset: format!("/{}", stripe.dataset_name),
            data_blocks: ids(stripe.data()),
            parity_blocks: ids(stripe.parity()),
            is_sound: stripe.shards[stripe.member(id)?].is_in(&file),
        })
    }
}
