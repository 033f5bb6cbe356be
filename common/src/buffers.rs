//! Reuse of large I/O buffers.
//!
//! The allocator hands large blocks back to the kernel, and faulting them in again costs more than
//! the copy that fills them.

use std::{
    collections::VecDeque,
    ops::{Deref, DerefMut},
    sync::{Arc, Weak},
};

use bytes::Bytes;
use memmap2::{Advice, MmapMut};
use parking_lot::Mutex;

/// Smaller buffers are left to the allocator. Larger ones are rounded up to a multiple of this.
const GRAIN_BYTES: usize = 64 << 10;
/// A buffer of a multiple of this starts on a page, and lies in huge pages where the system has
/// them. A disk can take it as it is, and in one piece.
pub const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Spares the memory that no pool can reach the same fate: TLS records, and Python's `bytes`.
///
/// glibc returns the top of its heap to the kernel whenever 128 KiB of it is free, until a large
/// block has been freed: from then on it keeps twice that block's size (see `M_MMAP_THRESHOLD` in
/// mallopt(3)). Unlike a call to `mallopt`, this overrides nothing that the program has set.
pub fn keep_freed_memory() {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(31 << 20)));
}

/// Makes all threads allocate from one heap. It must come before the first thread is started.
///
/// glibc keeps up to eight heaps a core, and what is freed in one serves no other. A cache that
/// many threads fill and evict then takes several times its size, as each heap grows in turn.
pub fn use_one_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    if std::env::var_os("MALLOC_ARENA_MAX").is_none() {
        // SAFETY: the call takes no pointers.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    }
}

/// Has the processor start to bring `items` into its cache. Past their first 8 KiB, it sees by itself
/// that they are being read in order.
#[inline]
pub fn prefetch<T>(items: &[T]) {
    #[cfg(target_arch = "x86_64")]
    for line in items.chunks((64 / size_of::<T>()).max(1)).take(128) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: every x86-64 processor has the instruction, and it changes no memory.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(line.as_ptr().cast()) };
    }
    let _ = items;
}

/// Idle buffers, up to a number of bytes.
#[derive(Clone)]
pub struct BufferPool(Arc<Mutex<Idle>>);

struct Idle {
    buffers: VecDeque<Storage>,
    bytes: usize,
    max_bytes: usize,
}

impl BufferPool {
    /// A pool that keeps at most `max_idle_bytes`.
    pub fn new(max_idle_bytes: usize) -> Self {
        let idle = Idle { buffers: VecDeque::new(), bytes: 0, max_bytes: max_idle_bytes };
        Self(Arc::new(Mutex::new(idle)))
    }

    /// A buffer of `len` bytes that still holds whatever its last user left in it.
    pub fn take(&self, len: usize) -> Buffer {
        if len < GRAIN_BYTES {
            return Buffer { storage: Storage::Heap(vec![0; len]), len, home: Weak::new() };
        }
        let wanted = len.next_multiple_of(GRAIN_BYTES);
        let mut idle = self.0.lock();
        // The newest fit is the likeliest to be in the processor's cache.
        let fits = |buffer: &Storage| match wanted.is_multiple_of(HUGE_PAGE_BYTES) {
            true => buffer.len() == wanted,
            false => (wanted..=wanted + wanted / 8).contains(&buffer.len()),
        };
        let reused = idle.buffers.iter().rposition(fits).and_then(|at| idle.buffers.remove(at));
        idle.bytes -= reused.as_ref().map_or(0, |buffer| buffer.len());
        drop(idle);
        let storage = reused.unwrap_or_else(|| Storage::new(wanted));
        Buffer { storage, len, home: Arc::downgrade(&self.0) }
    }
}

enum Storage {
    Heap(Vec<u8>),
    Pages(MmapMut),
}

impl Storage {
    fn new(len: usize) -> Self {
        match len.is_multiple_of(HUGE_PAGE_BYTES).then(|| MmapMut::map_anon(len)) {
            Some(Ok(pages)) => {
                let _ = pages.advise(Advice::HugePage);
                Self::Pages(pages)
            }
            _ => Self::Heap(vec![0; len]),
        }
    }
}

impl Default for Storage {
    fn default() -> Self {
        Self::Heap(Vec::new())
    }
}

impl Deref for Storage {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Heap(bytes) => bytes,
            Self::Pages(pages) => pages,
        }
    }
}

/// Bytes that return to their pool when dropped.
#[derive(Default)]
pub struct Buffer {
    storage: Storage,
    len: usize,
    home: Weak<Mutex<Idle>>,
}

impl Buffer {
    /// Shares the buffer without copying it.
    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.storage[..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.storage {
            Storage::Heap(bytes) => &mut bytes[..self.len],
            Storage::Pages(pages) => &mut pages[..self.len],
        }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let Some(home) = self.home.upgrade() else { return };
        // Never waits: a forked child may inherit the lock from a thread that it does not have.
        let Some(mut idle) = home.try_lock() else { return };
        idle.bytes += self.storage.len();
        idle.buffers.push_back(std::mem::take(&mut self.storage));
        while idle.bytes > idle.max_bytes {
            idle.bytes -= idle.buffers.pop_front().map_or(0, |oldest| oldest.len());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reuses_buffers_and_keeps_no_more_than_its_bound() {
        let pool = BufferPool::new(3 << 20);
        let mut taken: Vec<_> = (0..5).map(|_| pool.take(1 << 20)).collect();
        taken[4][0] = 7;
        drop(taken);
        assert_eq!(pool.0.lock().bytes, 3 << 20);
        assert_eq!(pool.take(1 << 20)[0], 7);
    }

    #[test]
    fn a_buffer_of_huge_pages_starts_on_a_page_whatever_is_idle() {
        let pool = BufferPool::new(16 << 20);
        drop(pool.take(HUGE_PAGE_BYTES + GRAIN_BYTES));
        assert!(pool.take(HUGE_PAGE_BYTES).as_ptr().addr().is_multiple_of(4096));
    }
}
