//! Damaged bytes give an error: never a panic, wrong bytes or a huge allocation.

#![allow(clippy::unwrap_used)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

use phdfs_common::{
    checksum::crc32c,
    clock::Timestamp,
    codec::{self, DecodeError},
    content_hash::ContentHash,
    format::{Block, BlockHeader, BlockTail, EntryKind, EntryName, FormatError, PileBuilder},
    ids::*,
    stored::*,
    wire::{change::*, datanode, heartbeat::HeartbeatReply, namenode::*, *},
};
use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};

thread_local!(static LARGEST: Cell<usize> = const { Cell::new(0) });

/// Notes each thread's largest allocation.
struct Watching;

// SAFETY: every call is passed on unchanged to the system's allocator.
unsafe impl GlobalAlloc for Watching {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST.set(LARGEST.get().max(layout.size()));
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Watching = Watching;

fn largest_allocation(work: impl FnOnce()) -> usize {
    LARGEST.set(0);
    work();
    LARGEST.get()
}

const ATTRIBUTES: Attributes = Attributes { mtime: Timestamp(5), mode: 0o644 };

fn block(piles: &[Vec<Vec<u8>>]) -> Vec<u8> {
    let dataset_name = "ds".to_owned().try_into().unwrap();
    let header = BlockHeader {
        format: BlockHeader::FORMAT,
        cluster: ClusterId(1),
        dataset: DatasetId(2),
        dataset_name,
        block: BlockId(3),
    };
    let (mut bytes, mut tail) = (header.encode().to_vec(), BlockTail::default());
    for (files, id) in piles.iter().zip(0..) {
        let mut pile = PileBuilder::new(PileId(id));
        for (file, n) in files.iter().zip(0..) {
            let name = EntryName {
                path: format!("é/{n}").try_into().unwrap(),
                file: FileId(n),
                written: Timestamp(9),
                attributes: ATTRIBUTES,
                group: 0,
                piece_offset: 0,
                file_size: Some(file.len() as u64),
                hash: Some(ContentHash::of(file)),
                object: None,
                kind: match n % 2 {
                    0 => EntryKind::Plain,
                    _ => EntryKind::Compressed { size: 9, crc: 8, dictionary: Some(0) },
                },
            };
            pile.push(&name, file);
        }
        let (shape, pile) = pile.finish();
        bytes.extend(pile);
        tail.push(&shape);
    }
    bytes.extend(tail.finish());
    bytes
}

/// Runs every decoder of a block.
fn is_sound(bytes: &[u8]) -> bool {
    let block = Block(bytes);
    block.directory().is_ok_and(|directory| {
        directory.piles.iter().all(|pile| {
            let decodes = block.names(pile).is_ok() & block.entries(pile).is_ok();
            let is_flawless = pile.shape.corruptions(&block.pile(pile).unwrap()).is_empty();
            assert!(decodes || !is_flawless);
            is_flawless
        })
    })
}

fn piles() -> impl Strategy<Value = Vec<Vec<Vec<u8>>>> {
    let file = prop_oneof![9 => vec(any::<u8>(), 0..60), 1 => (65_535..65_539usize).prop_map(|n| vec![7; n])];
    vec(vec(file, 1..4), 1..3)
}

const PIECE: Piece = Piece { pile: PileId(4), entry: 1, len: 300, crc: 6 };

fn commit() -> Request {
    commit_of(Content::Piled {
        pieces: vec![PIECE],
        group: 0..2,
        hash: Some(ContentHash::of(b"")),
        object: None,
        compression: Vec::new(),
    })
}

fn commit_of(content: Content) -> Request {
    let record =
        FileRecord { size: 300, crc: 6, attributes: ATTRIBUTES, written: Timestamp(7), content };
    let file = NewFile {
        path: "a/b".to_owned().try_into().unwrap(),
        record,
        condition: Condition::Absent,
    };
    let piles = vec![NewPile {
        id: PileId(4),
        data_len: 300,
        entries: 2,
        next: PileId(5),
        is_awaited: false,
    }];
    let block = StoredBlock {
        id: BlockId(3),
        lease: LeaseId(8),
        ends_lease: true,
        piles,
        replicas: vec![NodeId(9)],
    };
    let commit =
        Commit { dataset: DatasetId(2), block: Some(block), dirs: Vec::new(), files: vec![file] };
    Submit { cause: None, id: RequestId(1), change: Change::Commit(commit) }.into()
}

fn messages() -> impl Strategy<Value = Vec<u8>> {
    let (block, pile) = (BlockId(1), PileId(2));
    let entries = vec![datanode::EntryRead { block, pile, entry: 1, len: 9, range: Some(0..1) }];
    let page = Page { rows: vec![("dir/".to_owned(), Node::Dir(ATTRIBUTES))], is_last: true };
    let path = "/ds@v1/a".parse().unwrap();
    let delete =
        Submit { cause: None, id: RequestId(1), change: Change::Delete { path, recursive: true } };
    proptest::sample::select(vec![
        codec::encode(&commit()),
        codec::encode(&Request::from(delete)),
        codec::encode(&Request::from(Consensus("opaque".into()))),
        codec::encode(&datanode::Request::Read(datanode::Read {
            rebuilds: Vec::new(),
            slot: None,
            entries,
            upcoming: vec![(block, pile)],
        })),
        codec::encode(&Ok::<_, Refusal>(page)),
        codec::encode(&Err::<(), _>(Refusal::NotFound("/ds".into()))),
    ])
}

/// Lengths as bincode writes them: a marker and then 2, 4 or 8 bytes.
fn wild_bytes() -> impl Strategy<Value = Vec<u8>> {
    prop_oneof![
        vec(any::<u8>(), 0..8),
        (0..32u32).prop_map(|bits| [&[252][..], &(1u32 << bits).to_le_bytes()].concat()),
        (0..64u32).prop_map(|bits| [&[253][..], &(1u64 << bits).to_le_bytes()].concat()),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_block_gives_back_its_files(piles in piles()) {
        let bytes = block(&piles);
        prop_assert!(is_sound(&bytes));
        let directory = Block(&bytes[..]).directory().unwrap();
        prop_assert_eq!(directory.piles.len(), piles.len());
        for (pile, files) in directory.piles.iter().zip(&piles) {
            let read = Block(&bytes[..]).entries(pile).unwrap().into_iter().map(Result::unwrap);
            prop_assert!(read.eq(files.iter().cloned()));
        }
    }

    #[test]
    fn any_changed_bit_or_cut_is_found(piles in piles(), back in 0..1500usize, bit in 0..8u8, cut: bool) {
        let mut bytes = block(&piles);
        // Counted from the end, where the indexes are.
        let at = bytes.len() - 1 - back % bytes.len();
        if cut { bytes.truncate(at) } else { bytes[at] ^= 1 << bit }
        let largest = largest_allocation(|| assert!(!is_sound(&bytes)));
        prop_assert!(largest <= 1 << 20);
    }

    #[test]
    fn wild_sizes_behind_valid_checksums_are_refused(piles in piles(), field in 0..6usize, value: u32, shift in 0..32u32) {
        let mut bytes = block(&piles);
        let (end, value): (usize, u32) = (bytes.len(), value >> shift);
        let (shape, original) = (end - 16 - 40 * piles.len(), bytes.clone());
        bytes[shape + 12 + 4 * field..][..4].copy_from_slice(&value.to_le_bytes());
        for sealed in [shape..shape + 36, shape..end - 4] {
            let crc = crc32c(&bytes[sealed.clone()]);
            bytes[sealed.end..][..4].copy_from_slice(&crc.to_le_bytes());
        }
        let largest = largest_allocation(|| assert_eq!(is_sound(&bytes), bytes == original));
        prop_assert!(largest <= 1 << 20);
    }

    #[test]
    fn damaged_messages_never_panic_or_allocate_much(mut bytes in messages(), at: Index, gone in 0..3usize, wild in wild_bytes()) {
        let at = at.index(bytes.len());
        bytes.splice(at..bytes.len().min(at + gone), wild);
        let largest = largest_allocation(|| {
            let _ = codec::decode::<Request>(&bytes);
            let _ = codec::decode::<datanode::Request>(&bytes);
            let _ = codec::decode::<Result<Page<(String, Node)>, Refusal>>(&bytes);
            let _ = codec::decode::<Result<Outcome, Refusal>>(&bytes);
            let _ = codec::decode::<Result<HeartbeatReply, Refusal>>(&bytes);
            let _ = codec::decode::<Result<datanode::ReadReply, Refusal>>(&bytes);
        });
        prop_assert!(largest <= 1 << 20, "{} bytes were allocated", largest);
    }
}

#[test]
fn a_message_keeps_its_bytes_and_no_part_of_it_decodes() {
    let golden =
        b"\x01\x00\x01\x0c\x02\x01\x03\x08\x01\x01\x04\xfb\x2c\x01\x02\x05\x00\x01\x09\x00\x01\
        \x03a/b\xfb\x2c\x01\x06\x0a\xfb\xa4\x01\x0e\x00\x01\x04\x01\xfb\x2c\x01\x06\x00\x02\x00\x00";
    let commit = commit_of(Content::PiledV1 { pieces: vec![PIECE], group: 0..2 });
    assert_eq!(codec::encode(&commit), golden);
    assert_eq!(codec::decode::<Request>(golden).unwrap(), commit);
    assert!((0..golden.len()).all(|len| codec::decode::<Request>(&golden[..len]).is_err()));
}

#[test]
fn an_unknown_version_is_named() {
    assert!(matches!(codec::decode::<Request>(&[2, 0]), Err(DecodeError::UnknownVersion(2))));
    let mut bytes = block(&[vec![vec![1]]]);
    bytes[8] = 9;
    assert!(matches!(Block(&bytes[..]).directory(), Err(FormatError::UnknownVersion(9))));
}
