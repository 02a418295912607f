use super::*;
use crate::timeline::{Point, test_timeline};

const MIB: u64 = 1 << 20;

fn uses(timeline: TimelineRef, value: u64) -> Points {
    let mut points = Points::default();
    points.add(Point { timeline, value });
    points
}

fn allocate(pool: &mut Pool, bytes: u64, user: TimelineRef) -> Block {
    pool.allocate(bytes, Need::Admitted(Some(user)), &mut |_, _| Ok(())).unwrap()
}

#[test]
fn a_stream_reuses_its_own_pending_block_and_another_stream_grows() {
    let (a, b, mut pool) = (test_timeline(), test_timeline(), Pool::new(1024 * MIB, 2 * MIB));
    let first = allocate(&mut pool, 64 * MIB, a);
    pool.free(first.offset, 64 * MIB, uses(a, 1));
    assert_eq!(allocate(&mut pool, 64 * MIB, a).offset, first.offset);
    pool.free(first.offset, 64 * MIB, uses(a, 2));
    let other = allocate(&mut pool, 64 * MIB, b);
    assert!(other.offset != first.offset && other.inherited.is_empty());
}

#[test]
fn growth_for_overlap_ends_at_the_allowance() {
    let (a, b, mut pool) = (test_timeline(), test_timeline(), Pool::new(1024 * MIB, 2 * MIB));
    for step in 1..100 {
        let block = allocate(&mut pool, 64 * MIB, b);
        pool.free(block.offset, 64 * MIB, uses(a, step));
    }
    assert_eq!(pool.mapped_bytes(), 192 * MIB);
}

#[test]
fn merging_does_not_spread_a_fence() {
    let (a, b, mut pool) = (test_timeline(), test_timeline(), Pool::new(3 * MIB, MIB));
    let blocks = [(); 3].map(|()| allocate(&mut pool, MIB, a).offset);
    pool.free(blocks[0], MIB, uses(a, 1));
    pool.free(blocks[1], MIB, Points::default());
    pool.free(blocks[2], MIB, Points::default());
    assert!(allocate(&mut pool, 2 * MIB, b).inherited.is_empty());
    assert_eq!(allocate(&mut pool, MIB / 2, b).inherited, uses(a, 1));
    assert_eq!(allocate(&mut pool, MIB / 2, b).inherited, uses(a, 1));
}

#[test]
fn a_refusal_of_pages_falls_back_to_pending_blocks() {
    let (a, b, mut pool) = (test_timeline(), test_timeline(), Pool::new(1024 * MIB, 2 * MIB));
    let first = allocate(&mut pool, 16 * MIB, a);
    pool.free(first.offset, 16 * MIB, uses(a, 1));
    let refuse: Map<'_> = &mut |_, _| Err(Error::new(ErrorKind::OutOfMemory, "taken"));
    assert_eq!(
        pool.allocate(16 * MIB, Need::Admitted(Some(b)), refuse).unwrap().inherited,
        uses(a, 1)
    );
    assert_eq!(
        pool.allocate(MIB, Need::Admitted(Some(b)), refuse).err().unwrap().to_string(),
        "taken"
    );
}

/// Against a model that knows each unit's owner and last use.
#[test]
fn random_blocks_never_overlap_and_inherit_every_pending_use() {
    const UNITS: usize = 256;
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (timelines, mut submitted) = ([(); 3].map(|()| test_timeline()), [0; 3]);
        let mut pool = Pool::new(UNITS as u64 * MIB, 2 * MIB);
        let (mut is_live, mut last_use) = ([false; UNITS], [None::<Point>; UNITS]);
        let mut blocks = Vec::<std::ops::Range<usize>>::new();
        for _ in 0..400 {
            let stream = random.usize(..3);
            let timeline = timelines[stream];
            if random.u8(..8) == 0 {
                timeline
                    .completed
                    .advance(random.u64(timeline.completed.get()..=submitted[stream]));
            } else if random.bool() && !blocks.is_empty() {
                let units = blocks.swap_remove(random.usize(..blocks.len()));
                submitted[stream] += 1;
                pool.free(
                    units.start as u64 * MIB,
                    units.len() as u64 * MIB,
                    uses(timeline, submitted[stream]),
                );
                is_live[units.clone()].fill(false);
                last_use[units].fill(Some(Point { timeline, value: submitted[stream] }));
            } else {
                let (length, headroom) = (random.usize(1..32), pool.headroom());
                let Ok(block) = pool.allocate(
                    length as u64 * MIB,
                    Need::Admitted(Some(timeline)),
                    &mut |_, _| Ok(()),
                ) else {
                    assert!(is_live.windows(length).all(|run| run.contains(&true)), "seed {seed}");
                    continue;
                };
                assert!(pool.headroom() + length as u64 * MIB >= headroom, "seed {seed}");
                let units = (block.offset / MIB) as usize..(block.offset / MIB) as usize + length;
                assert!(
                    units.end as u64 * MIB <= pool.mapped_bytes()
                        && !is_live[units.clone()].contains(&true)
                );
                for pending in
                    last_use[units.clone()].iter().flatten().filter(|point| !point.is_complete())
                {
                    let covers = |point: &Point| {
                        point.timeline == pending.timeline && point.value >= pending.value
                    };
                    assert!(block.inherited.iter().any(covers), "seed {seed}");
                }
                is_live[units.clone()].fill(true);
                blocks.push(units);
            }
        }
    }
}
