//! A queue of records of any size, from one writer to one reader, who uses them in place.
//!
//! Records lie end to end in segments, which the reader hands back when it is through with them.
//! The only word that both sides touch for each record is the count.

use std::alloc::{self, Layout};
use std::ops::RangeInclusive;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::sync::{AtomicU64, Mutex};
use crossbeam_utils::CachePadded;

/// Most lanes are never busy, so the first segment is small, and the next ones double in size.
const FIRST_SEGMENT_BYTES: usize = 512;
const SEGMENT_BYTES: usize = 32 << 10;
/// A ring whose segments are no larger than this is not worth replacing when it falls out of use.
const SMALL_SEGMENT_BYTES: usize = 2 << 10;
/// More than this many idle segments go back to the allocator.
const SPARE_SEGMENTS_MAX: usize = 64;
const WORD: usize = size_of::<usize>();
/// In place of a record's length: the next word points to the next segment.
const JUMP: usize = 0;
const JUMP_BYTES: usize = 2 * WORD;
/// How far ahead the writer asks for lines that the reader's core last held.
const PREFETCH_BYTES: usize = 768;

/// An allocation whose first word is its own size.
struct Segment(NonNull<usize>);

// SAFETY: it is plain memory with one owner.
unsafe impl Send for Segment {}

impl Segment {
    fn layout(bytes: usize) -> Layout {
        Layout::from_size_align(bytes, 64).expect("a record is smaller than the address space")
    }

    fn new(bytes: usize) -> Self {
        // SAFETY: the size is not zero, and the first word is within it.
        unsafe {
            let Some(start) = NonNull::new(alloc::alloc(Self::layout(bytes)).cast::<usize>())
            else {
                alloc::handle_alloc_error(Self::layout(bytes))
            };
            start.write(bytes);
            Self(start)
        }
    }

    fn bytes(&self) -> usize {
        // SAFETY: `new` wrote it.
        unsafe { self.0.read() }
    }

    fn first_record(&self) -> *mut u8 {
        self.0.as_ptr().wrapping_add(1).cast()
    }

    fn end(&self) -> *mut u8 {
        self.0.as_ptr().cast::<u8>().wrapping_add(self.bytes())
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it with this layout.
        unsafe { alloc::dealloc(self.0.as_ptr().cast(), Self::layout(self.bytes())) };
    }
}

struct Shared {
    published: CachePadded<AtomicU64>,
    segments: Mutex<Segments>,
}

struct Segments {
    /// Oldest first, each with how many records came before it. The writer is in the last.
    used: std::collections::VecDeque<(Segment, u64)>,
    /// Whether the reader has left the first. It stays, so that the latest records can always be looked back at.
    is_first_spent: bool,
    spare: Vec<Segment>,
}

pub(crate) struct Writer {
    shared: Arc<Shared>,
    next: *mut u8,
    end: *mut u8,
    published: u64,
    /// The size of the next segment, unless a record needs more.
    next_segment_bytes: usize,
}

/// It goes through the records twice: once to take them, and later to release them. Records that
/// were never released are leaked, not dropped.
pub(crate) struct Reader {
    shared: Arc<Shared>,
    untaken: *mut u8,
    unreleased: *mut u8,
    taken: u64,
    /// The count when it was last read.
    visible: u64,
}

// SAFETY: the pointers lead into segments that `shared` owns, and each side touches its own part.
unsafe impl Send for Writer {}
// SAFETY: as above.
unsafe impl Send for Reader {}

/// A ring that counts its records as if `earlier` ones had already passed through it.
pub(crate) fn ring(earlier: u64) -> (Writer, Reader) {
    let segment = Segment::new(FIRST_SEGMENT_BYTES);
    let (next, end) = (segment.first_record(), segment.end());
    let segments = Mutex::new(Segments {
        used: [(segment, earlier)].into(),
        is_first_spent: false,
        spare: Vec::new(),
    });
    let published = CachePadded::new(AtomicU64::new(earlier));
    let shared = Arc::new(Shared { published, segments });
    let writer = Writer {
        shared: Arc::clone(&shared),
        next,
        end,
        published: earlier,
        next_segment_bytes: 2 * FIRST_SEGMENT_BYTES,
    };
    (writer, Reader { shared, untaken: next, unreleased: next, taken: earlier, visible: earlier })
}

impl Writer {
    /// How many records have been published.
    #[inline]
    pub fn published(&self) -> u64 {
        self.published
    }

    /// Room for a record of up to `bytes`, aligned for a word.
    #[inline]
    pub fn reserve(&mut self, bytes: usize) -> *mut u8 {
        let needed = WORD + bytes + WORD + JUMP_BYTES;
        if self.end.addr() - self.next.addr() < needed {
            self.jump(needed);
        }
        self.next.wrapping_add(WORD)
    }

    /// Hands the record to the reader.
    ///
    /// # Safety
    /// `end` is within the room that was reserved last.
    #[inline(always)]
    pub unsafe fn publish(&mut self, end: *mut u8) {
        let length = (end.addr() - self.next.addr() + WORD - 1) & !(WORD - 1);
        // SAFETY: `reserve` left this word, and the reader does not look at it yet.
        unsafe { self.next.cast::<usize>().write(length) };
        self.next = self.next.wrapping_add(length);
        self.published += 1;
        self.shared.published.store(self.published, Ordering::Release);
        let ahead = self.next.wrapping_add(PREFETCH_BYTES);
        prefetch_for_write(ahead);
        prefetch_for_write(ahead.wrapping_sub(64));
        if length > 128 {
            (2..5).for_each(|line| prefetch_for_write(ahead.wrapping_sub(64 * line)));
        }
    }

    /// Whether it holds more memory than a stream with little work needs.
    pub fn has_grown(&self) -> bool {
        self.next_segment_bytes > 2 * SMALL_SEGMENT_BYTES
    }

    /// Shows `visit` each record with one of these numbers that is still there, and its number.
    /// Records count from one. The reader may be using them, or may have released them.
    pub fn look_back(&self, numbers: RangeInclusive<u64>, mut visit: impl FnMut(u64, *mut u8)) {
        let segments = self.shared.segments.lock();
        let used = &segments.used;
        let first = used.partition_point(|(_, before)| before < numbers.start()).saturating_sub(1);
        for (index, (segment, before)) in used.iter().enumerate().skip(first) {
            if before >= numbers.end() {
                break;
            }
            let last = used.get(index + 1).map_or(self.published, |(_, before)| *before);
            let mut record = segment.first_record();
            for number in before + 1..=last.min(*numbers.end()) {
                if number >= *numbers.start() {
                    visit(number, record.wrapping_add(WORD));
                }
                // SAFETY: a segment's records lie end to end, and it cannot be recycled meanwhile.
                record = unsafe { record.add(record.cast::<usize>().read()) };
            }
        }
    }

    #[cold]
    fn jump(&mut self, needed: usize) {
        let bytes = self.next_segment_bytes.max(WORD + needed);
        self.next_segment_bytes = SEGMENT_BYTES.min(2 * bytes);
        let spare =
            if bytes == SEGMENT_BYTES { self.shared.segments.lock().spare.pop() } else { None };
        let segment = spare.unwrap_or_else(|| Segment::new(bytes));
        // SAFETY: `reserve` always leaves room for a jump, which the reader does not look at yet.
        unsafe {
            self.next.cast::<usize>().write(JUMP);
            self.next.cast::<*mut u8>().add(1).write(segment.first_record());
        }
        (self.next, self.end) = (segment.first_record(), segment.end());
        self.shared.segments.lock().used.push_back((segment, self.published));
        (0..PREFETCH_BYTES)
            .step_by(64)
            .for_each(|ahead| prefetch_for_write(self.next.wrapping_add(ahead)));
    }
}

impl Reader {
    /// Looks for new records. Doing so costs the writer a cache miss, so it happens only here.
    #[inline]
    pub fn refresh(&mut self) {
        if self.visible == self.taken {
            self.visible = self.shared.published.load(Ordering::Acquire);
        }
    }

    #[inline]
    pub fn taken(&self) -> u64 {
        self.taken
    }

    /// The first record that has not been taken. It stays valid until it is released.
    #[inline]
    pub fn peek(&mut self) -> Option<*mut u8> {
        // SAFETY: a published record, or a jump to one, is at the cursor.
        (self.taken < self.visible).then(|| unsafe {
            follow_jumps(&mut self.untaken);
            self.untaken.add(WORD)
        })
    }

    /// # Safety
    /// `peek` has just returned a record.
    #[inline]
    pub unsafe fn take(&mut self) {
        // SAFETY: the record's length is at the cursor.
        self.untaken = unsafe { self.untaken.add(self.untaken.cast::<usize>().read()) };
        self.taken += 1;
    }

    /// The first record that has not been released.
    ///
    /// # Safety
    /// More records have been taken than released.
    #[inline]
    pub unsafe fn oldest(&mut self) -> *mut u8 {
        // SAFETY: a taken record, or a jump to one, is at the cursor.
        unsafe {
            for _ in 0..follow_jumps(&mut self.unreleased) {
                self.recycle_oldest_segment();
            }
            self.unreleased.add(WORD)
        }
    }

    /// # Safety
    /// `oldest` has just returned a record, and nothing uses it any more.
    #[inline]
    pub unsafe fn release(&mut self) {
        // SAFETY: the record's length is at the cursor.
        self.unreleased = unsafe { self.unreleased.add(self.unreleased.cast::<usize>().read()) };
    }

    /// The records that have been taken but not released, of which there are `count`.
    ///
    /// # Safety
    /// `count` is no more than that.
    pub unsafe fn unreleased(&self, count: u64) -> impl Iterator<Item = *mut u8> {
        let mut cursor = self.unreleased;
        // SAFETY: as in `oldest` and `release`.
        (0..count).map(move |_| unsafe {
            follow_jumps(&mut cursor);
            let record = cursor.add(WORD);
            cursor = cursor.add(cursor.cast::<usize>().read());
            record
        })
    }

    #[cold]
    fn recycle_oldest_segment(&mut self) {
        let mut segments = self.shared.segments.lock();
        if !std::mem::replace(&mut segments.is_first_spent, true) {
            return;
        }
        let (segment, _) = segments.used.pop_front().expect("the reader has left this segment");
        if segment.bytes() == SEGMENT_BYTES && segments.spare.len() < SPARE_SEGMENTS_MAX {
            segments.spare.push(segment);
        }
    }
}

/// Returns how many there were. Room that was reserved and never published can leave several.
///
/// # Safety
/// A published record, or jumps to one, are at the cursor.
#[inline]
unsafe fn follow_jumps(cursor: &mut *mut u8) -> usize {
    let mut jumps = 0;
    // SAFETY: both start with a word, and a jump's target follows it.
    unsafe {
        while cursor.cast::<usize>().read() == JUMP {
            *cursor = ptr::read(cursor.cast::<*mut u8>().add(1));
            jumps += 1;
        }
    }
    jumps
}

/// Starts to take a cache line from whichever core holds it.
#[inline]
pub(crate) fn prefetch_for_write(address: *const u8) {
    // The intrinsic falls back to a read prefetch unless the whole program is built for a newer CPU.
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and CPUs that lack this one ignore it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
    _ = address;
}
