use std::collections::{BTreeSet, HashSet};
use std::ops::Range;
use std::sync::Arc;

use fastrand::Rng;
use parking_lot::Mutex;

use super::*;
use crate::home::Home;
use crate::timeline::{Point, TimelineRef, test_timeline};

const MIB: u64 = 1 << 20;
const PAGE: u64 = 2 * MIB;

/// Pages with nothing behind them. Each has the uses that the test has said it has.
#[derive(Default)]
struct Ledger {
    mapped: HashSet<u64>,
    peak_pages: usize,
    /// More than this many pages are refused.
    pages_max: Option<usize>,
    uses: Vec<(Range<u64>, Point)>,
}

struct Fake {
    ledger: Arc<Mutex<Ledger>>,
    growth: Growth,
    ranges: u64,
}

impl Memory for Fake {
    fn page_bytes(&self) -> u64 {
        PAGE
    }

    fn growth(&self) -> Growth {
        self.growth
    }

    fn held_bytes(&self) -> u64 {
        self.ledger.lock().mapped.len() as u64 * PAGE
    }

    fn reserve(&mut self, _: u64) -> fencework_devices::Result<u64> {
        self.ranges += 1;
        Ok(self.ranges << 40)
    }

    fn unreserve(&mut self, address: u64) {
        let ledger = self.ledger.lock();
        let is_in_use = |(range, point): &(Range<u64>, Point)| {
            range.start >> 40 == address >> 40 && !point.is_complete()
        };
        assert!(!ledger.uses.iter().any(is_in_use), "a chunk in use has left");
    }

    fn map(&mut self, address: u64, bytes: u64) -> fencework_devices::Result<()> {
        let ledger = &mut *self.ledger.lock();
        if ledger.pages_max.is_some_and(|most| ledger.mapped.len() + (bytes / PAGE) as usize > most)
        {
            return Err(fencework_devices::Error::OutOfMemory("taken".into()));
        }
        assert!(
            (address..address + bytes)
                .step_by(PAGE as usize)
                .all(|page| ledger.mapped.insert(page))
        );
        ledger.peak_pages = ledger.peak_pages.max(ledger.mapped.len());
        Ok(())
    }

    unsafe fn unmap(&mut self, address: u64, bytes: u64) -> fencework_devices::Result<()> {
        let ledger = &mut *self.ledger.lock();
        ledger.mapped.retain(|page| !(address..address + bytes).contains(page));
        Ok(())
    }
}

fn pool(capacity: u64, growth: Growth) -> (Pool, Arc<Mutex<Ledger>>) {
    let (ledger, home) =
        (Arc::<Mutex<Ledger>>::default(), Arc::new(Home::new(std::time::Duration::MAX)));
    let memory = Box::new(Fake { ledger: Arc::clone(&ledger), growth, ranges: 0 });
    (Pool::new(memory, capacity, TimelineSource::new(&home)), ledger)
}

fn uses(timeline: TimelineRef, value: u64) -> Points {
    let mut points = Points::default();
    points.add(Point { timeline, value });
    points
}

fn has_its_pages(block: &Block) -> bool {
    block.moves.iter().all(|planned| planned.point.is_complete())
}

fn need(stream: u64) -> Need {
    Need { user: Some(StreamName(stream)), gated: Gated::Own, slack_kib: 0 }
}

fn free(pool: &mut Pool, block: &Block, stream: u64, uses: Points) {
    pool.free(block.piece, Past { uses, user: Some(StreamName(stream)), gated: None });
}

#[test]
fn a_stream_reuses_its_own_pending_block_and_another_stream_grows() -> Result<()> {
    let (timeline, (mut pool, _)) = (test_timeline(), pool(1024 * MIB, Growth::Pages));
    let first = pool.allocate(64 * MIB, need(1))?;
    free(&mut pool, &first, 1, uses(timeline, 1));
    assert_eq!(pool.allocate(64 * MIB, need(1))?.address, first.address);
    free(&mut pool, &first, 1, uses(timeline, 2));
    let other = pool.allocate(64 * MIB, need(2))?;
    assert!(other.address != first.address && other.inherited.is_empty());
    Ok(())
}

#[test]
fn growth_for_overlap_ends_at_the_allowance_and_the_oldest_block_is_taken() -> Result<()> {
    let (timeline, (mut pool, _)) = (test_timeline(), pool(1024 * MIB, Growth::Pages));
    for step in 1..100 {
        let block = pool.allocate(64 * MIB, need(2))?;
        assert_eq!(block.inherited.first().map_or(0, |point| point.value), step.max(3) - 3);
        free(&mut pool, &block, 1, uses(timeline, step));
    }
    assert_eq!(pool.reserved_bytes(), 192 * MIB);
    Ok(())
}

#[test]
fn merging_does_not_spread_a_fence() -> Result<()> {
    let (timeline, (mut pool, _)) = (test_timeline(), pool(3 * PAGE, Growth::Whole));
    let blocks = [(); 3].map(|()| pool.allocate(PAGE, need(1)).unwrap());
    free(&mut pool, &blocks[0], 1, uses(timeline, 1));
    blocks[1..].iter().for_each(|block| free(&mut pool, block, 2, Points::default()));
    assert!(pool.allocate(2 * PAGE, need(2))?.inherited.is_empty());
    assert_eq!(pool.allocate(MIB, need(2))?.inherited, uses(timeline, 1));
    assert_eq!(pool.allocate(MIB, need(2))?.inherited, uses(timeline, 1));
    Ok(())
}

#[test]
fn a_refusal_of_pages_falls_back_to_pending_ones() -> Result<()> {
    let (timeline, (mut pool, ledger)) = (test_timeline(), pool(1024 * MIB, Growth::Pages));
    let first = pool.allocate(16 * MIB, need(1))?;
    free(&mut pool, &first, 1, uses(timeline, 1));
    ledger.lock().pages_max = Some(8);
    let moved = pool.allocate(16 * MIB, need(2))?.moves;
    assert_eq!((pool.make_moves(Waker::noop())?, moved[0].point.is_complete()), (0, false));
    timeline.completed.advance(1);
    assert_eq!((pool.make_moves(Waker::noop())?, moved[0].point.is_complete()), (1, true));
    assert_eq!(pool.allocate(MIB, need(2)).err().unwrap().to_string(), "taken");
    Ok(())
}

#[test]
fn a_block_knows_each_move_that_brings_it_a_page() -> Result<()> {
    let (timeline, (mut pool, _)) = (test_timeline(), pool(4 * PAGE, Growth::Pages));
    let blocks = [(); 4].map(|()| pool.allocate(PAGE, need(1)).unwrap());
    let mut value = 0;
    let mut moved = [[0, 2], [1, 3]].map(|pair| {
        value += 1;
        pair.iter().for_each(|&index| free(&mut pool, &blocks[index], 1, uses(timeline, value)));
        pool.allocate(2 * PAGE, Need::ASKED).unwrap()
    });
    moved.sort_by_key(|block| block.address);
    moved.iter().for_each(|block| free(&mut pool, block, 1, block.inherited.clone()));
    let both = pool.allocate(4 * PAGE, Need::ASKED)?;
    let under = |block: &&Block| (both.address..both.address + both.bytes).contains(&block.address);
    assert!(
        moved
            .iter()
            .filter(under)
            .flat_map(|block| &block.moves)
            .all(|planned| both.moves.iter().any(|known| known.point == planned.point))
    );
    assert!(both.moves.len() > 1, "{:?}", both.moves);
    Ok(())
}

#[test]
fn a_failed_move_is_remembered_only_by_its_blocks() -> Result<()> {
    let (mut pool, ledger) = pool(3 * PAGE, Growth::Pages);
    let blocks = [(); 3].map(|()| pool.allocate(PAGE, need(1)).unwrap());
    free(&mut pool, &blocks[0], 1, Points::default());
    free(&mut pool, &blocks[2], 1, Points::default());
    let moves = pool.allocate(2 * PAGE, Need::ASKED)?.moves;
    ledger.lock().pages_max = Some(0);
    pool.make_moves(Waker::noop())?;
    let PlannedMove { point, failure } = &moves[0];
    assert_eq!(failure.get().unwrap().to_string(), "taken");
    assert_eq!((Arc::strong_count(failure), point.timeline.failures.len()), (1, 0));
    Ok(())
}

#[test]
fn small_survivors_share_pages() -> Result<()> {
    let (mut pool, _) = pool(1024 * MIB, Growth::Pages);
    let pairs = Vec::from_iter(
        (0..100).map(|_| [8 * MIB, 4096].map(|bytes| pool.allocate(bytes, need(1)).unwrap())),
    );
    pairs.iter().for_each(|[large, _]| free(&mut pool, large, 1, Points::default()));
    pool.release_down_to(0)?;
    assert_eq!(pool.reserved_bytes(), PAGE);
    Ok(())
}

#[test]
fn a_page_of_recent_frees_and_short_holes_stays_until_their_uses_end() -> Result<()> {
    let timeline = test_timeline();
    let (mut pool, _) = pool(4 * PAGE, Growth::Pages);
    let blocks = [(); 32].map(|()| pool.allocate(PAGE / 16, need(1)).unwrap());
    // This free is the oldest, so it is in a hole, while the latest ones of its page are not.
    free(&mut pool, &blocks[0], 1, uses(timeline, 1));
    for block in &blocks[1..16] {
        free(&mut pool, block, 1, Points::default());
    }
    assert_eq!(pool.release_down_to(0)?, uses(timeline, 1));
    assert_eq!(pool.reserved_bytes(), 2 * PAGE);
    timeline.completed.advance(1);
    pool.release_down_to(0)?;
    assert_eq!(pool.reserved_bytes(), PAGE);
    Ok(())
}

/// A look at every block for each page that leaves would take billions of steps here.
#[test]
fn pages_leave_quickly_beside_many_blocks() -> Result<()> {
    const BLOCKS: u64 = 1 << 17;
    let (mut pool, _) = pool(1024 * MIB, Growth::Pages);
    let blocks = Vec::from_iter((0..BLOCKS).map(|_| pool.allocate(256, need(1)).unwrap()));
    for block in blocks.iter().step_by(2) {
        free(&mut pool, block, 1, Points::default());
    }
    for _ in 0..20_000 {
        let block = pool.allocate(PAGE, need(1))?;
        free(&mut pool, &block, 1, Points::default());
        pool.release_down_to(0)?;
    }
    assert_eq!(pool.reserved_bytes(), 256 * BLOCKS);
    Ok(())
}

/// Frees a block of a stream whose work waits for a semaphore. The free has the stream's number.
fn free_gated(pool: &mut Pool, block: &Block, stream: u64) {
    let user = Some(StreamName(stream));
    pool.free(block.piece, Past { uses: Points::default(), user, gated: Some(stream) });
}

/// A search that passed each gated piece would take billions of steps here.
#[test]
fn many_gated_frees_neither_slow_a_search_nor_hide_a_place() -> Result<()> {
    const JOBS: u64 = 60_000;
    let (mut pool, _) = pool(1024 * MIB, Growth::Pages);
    let mut addresses = Vec::new();
    for job in 1..=JOBS {
        let block = pool.allocate(256, need(job))?;
        addresses.push(block.address);
        free_gated(&mut pool, &block, job);
        if job > JOBS / 2 {
            // A survivor makes a hole of each further gated piece.
            pool.allocate(256, need(job + JOBS))?;
        }
    }
    assert!(addresses.is_sorted_by(|lower, higher| lower < higher));
    assert_eq!(pool.allocate(256, need(5000))?.address, addresses[4999]);
    pool.ungate(7000);
    pool.ungate(7001);
    assert_eq!(pool.allocate(512, Need::ADMITTED)?.address, addresses[6999]);
    Ok(())
}

/// One seed's requests, under the completions that `schedule` picks. It returns every placement.
fn play(seed: u64, schedule: u64) -> Vec<Option<u64>> {
    let (mut random, mut timing) = (Rng::with_seed(seed), Rng::with_seed(schedule));
    let capacity = random.u64(1..160) * MIB;
    let growth = match random.u8(..8) {
        0 => Growth::Whole,
        1 | 2 => Growth::Chunks,
        _ => Growth::Pages,
    };
    let can_move = growth == Growth::Pages;
    let (mut pool, ledger) = pool(capacity, growth);
    // In some runs, enough frees are gated at once for the arenas to index them.
    let has_many_gated = seed.is_multiple_of(60);
    let bytes_max = capacity >> if has_many_gated { 7 } else { random.u8(1..5) };
    let (timelines, mut submitted) = ([(); 3].map(|()| test_timeline()), [0; 3]);
    let (mut blocks, mut gated, mut placements) = (Vec::<Block>::new(), Vec::new(), Vec::new());
    let addresses = |block: &Block| block.address..block.address + block.bytes;
    let overlap = |a: &Range<u64>, b: &Range<u64>| a.start < b.end && b.start < a.end;
    let pages = |range: Range<u64>| range.start / PAGE..range.end.div_ceil(PAGE);
    let mean_steps_to_signal = if has_many_gated { 1500 } else { 16 };
    let steps = match seed.is_multiple_of(30) {
        true if has_many_gated => 2500,
        true => 8000,
        false => 400,
    };
    for number in 0..steps {
        let stream = random.usize(..3);
        if timing.u8(..4) == 0 {
            let (other, mapped) = (timing.usize(..3), ledger.lock().mapped.clone());
            timelines[other]
                .completed
                .advance(timing.u64(timelines[other].completed.get()..=submitted[other]));
            pool.make_moves(Waker::noop()).unwrap();
            pool.release_down_to(timing.u64(..8 * capacity)).unwrap();
            let ledger = ledger.lock();
            let in_use = ledger
                .uses
                .iter()
                .filter(|(_, point)| !point.is_complete())
                .map(|(range, _)| range.clone());
            let mut needed = in_use.flat_map(pages).map(|page| page * PAGE);
            assert!(
                needed.all(|page| ledger.mapped.contains(&page) || !mapped.contains(&page)),
                "seed {seed}: a page in use has left"
            );
        }
        if random.u16(..mean_steps_to_signal) == 0 {
            gated.drain(..).for_each(|number| pool.ungate(number));
        } else if random.u8(..5) < 2 && !blocks.is_empty() {
            let block = blocks.swap_remove(random.usize(..blocks.len()));
            submitted[stream] += 1;
            // With nothing to hold a stream back here, the free says itself what its uses followed.
            let mut all = uses(timelines[stream], submitted[stream]);
            if has_its_pages(&block) {
                ledger.lock().uses.push((addresses(&block), all[0]));
            }
            all.add_all(&block.inherited);
            let is_gated = random.u8(..4) == 0;
            gated.extend(is_gated.then_some(number));
            pool.free(
                block.piece,
                Past {
                    uses: all,
                    user: Some(StreamName(stream as u64 + 1)),
                    gated: is_gated.then_some(number),
                },
            );
        } else {
            let most = bytes_max >> (6 * random.u8(..2));
            let bytes = random.u64(1..=most).next_multiple_of(ALIGNMENT);
            let (headroom, charge) = (pool.headroom(), pool.geometry().charge(bytes));
            let is_admitted = headroom.covers(charge);
            let need = if is_admitted { need(stream as u64 + 1) } else { Need::ASKED };
            let block = pool.allocate(bytes, need).or_else(|refusal| {
                let uses = pool.uses_in_the_way(bytes);
                if is_admitted || uses.is_empty() {
                    return Err(refusal);
                }
                for point in uses.iter().filter(|point| !point.is_complete()) {
                    point.timeline.completed.advance(point.value);
                }
                pool.allocate(bytes, need)
            });
            let block = block.ok();
            placements.push(block.as_ref().map(|block| block.address));
            let Some(block) = block else {
                let touched =
                    BTreeSet::from_iter(blocks.iter().map(addresses).flat_map(pages)).len() as u64;
                assert!(
                    !is_admitted
                        && (!can_move || touched + bytes.div_ceil(PAGE) > capacity.div_ceil(PAGE)),
                    "seed {seed}"
                );
                continue;
            };
            let lost = headroom.minus(pool.headroom());
            assert!(
                !is_admitted
                    || (lost.pages <= charge.pages
                        && (lost.bytes <= charge.bytes || pool.headroom().bytes.cast_signed() < 0)),
                "seed {seed}"
            );
            assert!(
                !blocks.iter().any(|other| overlap(&addresses(other), &addresses(&block))),
                "seed {seed}"
            );
            for (_, pending) in
                ledger.lock().uses.iter().filter(|(range, point)| {
                    overlap(range, &addresses(&block)) && !point.is_complete()
                })
            {
                let covers = |point: &Point| {
                    point.timeline == pending.timeline && point.value >= pending.value
                };
                assert!(block.inherited.iter().any(covers), "seed {seed}");
            }
            blocks.push(block);
        }
        let ledger = ledger.lock();
        let ready = blocks.iter().filter(|block| has_its_pages(block));
        assert!(
            ready.map(addresses).flat_map(pages).all(|page| ledger.mapped.contains(&(page * PAGE))),
            "seed {seed}"
        );
        let is_within_capacity = match growth {
            Growth::Chunks => pool.reserved_bytes() <= capacity,
            _ => ledger.peak_pages as u64 <= capacity.div_ceil(PAGE),
        };
        assert!(is_within_capacity, "seed {seed}");
    }
    placements
}

#[test]
fn random_blocks_are_safe_fit_by_their_pages_and_lie_alike_under_every_schedule() {
    for seed in 0..300 {
        assert_eq!(play(seed, 1), play(seed, 2), "seed {seed}");
    }
}
