//! The two registered buffers of a port, and their layout.

use std::ffi::c_int;
use std::sync::atomic::{Ordering, fence};

use nix::errno::Errno;

use super::abi::{Mr, Sge};
use super::{MAX_LINKS, Stage};
use crate::verbs::abi::ACCESS_RELAXED_ORDERING;
use crate::verbs::library::{Buffer, Pd, Verbs};

/// A slot holds the largest packet together with a datagram's header.
pub const SLOT_BYTES: usize = 4096 + 64;

/// The size of the spare area at the end of each buffer, whose bytes nobody reads.
pub const SPARE_BYTES: usize = 4 * 4096;

/// A link's slots in the private buffer, to which peers have no access.
#[derive(Clone, Copy)]
pub enum Private {
    /// The data to send or write in a stage, or the destination of the read.
    For(Stage),
    /// The link's first (0) or second (1) receive buffer.
    Receive(usize),
}

/// A link's slots in the shared buffer, which its peer writes and reads.
#[derive(Clone, Copy)]
pub enum Shared {
    Written,
    ToRead,
}

impl Private {
    /// The offset of the spare area, which receives all counted datagrams.
    pub const SPARE: usize = MAX_LINKS * 6 * SLOT_BYTES;
    pub const BYTES: usize = Self::SPARE + SPARE_BYTES;

    pub const fn offset(self, link: usize) -> usize {
        let slot = match self {
            Self::For(Stage::Connect | Stage::Small) => 0,
            Self::For(stage) => stage as usize - 1,
            Self::Receive(which) => 4 + which % 2,
        };
        (link * 6 + slot) * SLOT_BYTES
    }
}

impl Shared {
    /// The offset of the spare area, for the writes that only need to be acknowledged.
    pub const SPARE: usize = MAX_LINKS * 2 * SLOT_BYTES;
    pub const BYTES: usize = Self::SPARE + SPARE_BYTES;

    pub const fn offset(self, link: usize) -> usize {
        (link * 2 + self as usize) * SLOT_BYTES
    }
}

/// Registered memory. The device can write to it at any time, so no Rust reference points into it.
pub struct Region {
    buffer: Buffer,
    local_key: u32,
    pub remote_key: u32,
}

impl Region {
    pub fn new(verbs: &Verbs, pd: &Pd, length: usize, access: c_int) -> Result<Self, Errno> {
        let buffer = Buffer::map(length)?;
        let mr = verbs.register(pd, &buffer, length, access)?;
        // SAFETY: the library gave an `ibv_mr`, which is never freed.
        let mr = unsafe { mr.cast::<Mr>().as_ref() };
        Ok(Self { buffer, local_key: mr.lkey, remote_key: mr.rkey })
    }

    /// A region to which the card may write out of order, where the library supports that.
    pub fn relaxed(verbs: &Verbs, pd: &Pd, length: usize, access: c_int) -> Result<Self, Errno> {
        Self::new(verbs, pd, length, access | ACCESS_RELAXED_ORDERING)
            .or_else(|_| Self::new(verbs, pd, length, access))
    }

    pub fn address(&self) -> u64 {
        self.buffer.start as u64
    }

    fn at(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset + length <= self.buffer.length);
        self.buffer.start.cast::<u8>().wrapping_add(offset)
    }

    pub fn span(&self, offset: usize, length: usize) -> Sge {
        Sge { addr: self.at(offset, length) as u64, length: length as u32, lkey: self.local_key }
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: `at` checks that the range lies in the mapping, where no Rust value lives.
        unsafe { self.at(offset, bytes.len()).copy_from(bytes.as_ptr(), bytes.len()) };
        fence(Ordering::SeqCst);
    }

    pub fn read(&self, offset: usize, length: usize) -> Vec<u8> {
        let start = self.at(offset, length);
        fence(Ordering::SeqCst);
        // SAFETY: `at` checks that the range lies in the mapping, and any byte is a valid `u8`.
        (0..length).map(|index| unsafe { start.add(index).read_volatile() }).collect()
    }
}

/// Test data that differs by sender, stage and offset, so that stale or shifted bytes are noticed.
pub fn pattern(seed: u32, stage: Stage, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(u64::from(seed) << 8 | stage as u64).fill(&mut bytes);
    bytes
}

#[test]
fn no_two_places_overlap_and_all_lie_in_their_buffer() {
    let stages = [Stage::Small, Stage::Full, Stage::Write, Stage::Read].map(Private::For);
    let private = |link| {
        let places = stages.into_iter().chain([0, 1].map(Private::Receive));
        places.map(move |place| place.offset(link))
    };
    let shared = |link| [Shared::Written, Shared::ToRead].map(|place| place.offset(link));
    let every_slot = |end| (0..end).step_by(SLOT_BYTES);
    assert!((0..MAX_LINKS).flat_map(private).eq(every_slot(Private::SPARE)));
    assert!((0..MAX_LINKS).flat_map(shared).eq(every_slot(Shared::SPARE)));
}
