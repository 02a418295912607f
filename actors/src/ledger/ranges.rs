//! For each written range of a buffer: its last writer, and its latest reader on each stream.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;

use crate::mailbox::Mode;
use crate::timeline::{Point, Points, Wait};

#[derive(Clone)]
pub(crate) struct Span {
    range: Range<u64>,
    /// `None` once it is known to have succeeded.
    writer: Option<Point>,
    readers: Points,
}

impl Span {
    #[inline]
    fn written(range: Range<u64>, writer: Point) -> Self {
        Self { range, writer: Some(writer), readers: Points::default() }
    }

    /// Shows `accept` what an access must wait for, and says whether it accepted all. With `all` in
    /// place of the loop, `accept` is not inlined, which costs a stencil a sixth of its speed.
    #[inline(always)]
    pub fn hazards(&self, mode: Mode, mut accept: impl FnMut(Wait) -> bool) -> bool {
        if let Some(point) = self.writer
            && !accept(Wait { point, inputs: u64::from(mode != Mode::Overwrite) })
        {
            return false;
        }
        if mode != Mode::Read {
            for &reader in self.readers.iter() {
                if !accept(Wait::order(reader)) {
                    return false;
                }
            }
        }
        true
    }

    #[inline(always)]
    fn list_hazards(&self, mode: Mode, waits: &mut Vec<Wait>) {
        self.hazards(mode, |wait| {
            waits.push(wait);
            true
        });
    }

    #[inline(always)]
    pub fn note(&mut self, mode: Mode, point: Point) {
        if mode == Mode::Read {
            self.readers.add(point);
        } else {
            self.writer = Some(point);
            self.readers.clear();
        }
    }

    /// A reader has waited for the writer, and so stands for it.
    #[inline]
    fn add_uses(&self, uses: &mut Points) {
        uses.add_all(if self.readers.is_empty() { self.writer.as_slice() } else { &self.readers });
    }
}

/// A tree costs ten times as much as a single span, and most buffers are only ever used whole.
#[derive(Default)]
#[repr(u8)]
pub(crate) enum Ranges {
    #[default]
    Unwritten,
    One(Span),
    Many(Box<Spans>),
}

impl Ranges {
    /// Of a buffer that holds data from the start.
    pub fn written(range: Range<u64>) -> Self {
        Self::One(Span { range, writer: None, readers: Points::default() })
    }

    /// Adds what an access must wait for to `waits`, and returns its first unwritten part.
    #[inline(always)]
    pub fn hazards(
        &self,
        range: Range<u64>,
        mode: Mode,
        waits: &mut Vec<Wait>,
    ) -> Option<Range<u64>> {
        match self {
            Self::One(span) if span.range.start <= range.start && range.end <= span.range.end => {
                span.list_hazards(mode, waits);
                None
            }
            Self::Unwritten => Some(range),
            Self::One(span) => hazards_among([span].into_iter(), range, mode, waits),
            Self::Many(spans) => hazards_among(spans.from(range.start), range, mode, waits),
        }
    }

    #[inline(always)]
    pub fn exactly(&mut self, range: Range<u64>) -> Option<&mut Span> {
        let span = match self {
            Self::One(span) => span,
            Self::Many(spans) => spans.starting_at(range.start)?,
            Self::Unwritten => return None,
        };
        (span.range == range).then_some(span)
    }

    /// Notes an access, which reads only what is written.
    #[inline]
    pub fn note(&mut self, range: Range<u64>, mode: Mode, point: Point) {
        if let Some(span) = self.exactly(range.clone()) {
            span.note(mode, point);
        } else if let Self::Unwritten = self {
            *self = Self::One(Span::written(range, point));
        } else {
            self.note_in_tree(range, mode, point);
        }
    }

    #[inline(never)]
    fn note_in_tree(&mut self, range: Range<u64>, mode: Mode, point: Point) {
        let mut spans = match mem::take(self) {
            Self::Many(spans) => spans,
            Self::One(span) => {
                Box::new(Spans { by_start: [(span.range.start, span)].into(), effort: 0 })
            }
            Self::Unwritten => unreachable!("`note` handles the first write"),
        };
        spans.note(range, mode, point);
        *self = match spans.by_start.len() {
            1 => Self::One(spans.by_start.pop_first().expect("there is one").1),
            _ => Self::Many(spans),
        };
    }

    /// Shows `visit` each writer and reader that the ranges know of.
    pub fn for_each_point(&self, mut visit: impl FnMut(Point)) {
        let mut visit_span =
            |span: &Span| span.writer.iter().chain(&*span.readers).copied().for_each(&mut visit);
        match self {
            Self::Unwritten => {}
            Self::One(span) => visit_span(span),
            Self::Many(spans) => spans.by_start.values().for_each(visit_span),
        }
    }

    /// Points that follow every use of the buffer.
    #[inline]
    pub fn uses(&self) -> Points {
        let mut uses = Points::default();
        match self {
            Self::Unwritten => {}
            Self::One(span) => span.add_uses(&mut uses),
            Self::Many(spans) => spans.by_start.values().for_each(|span| span.add_uses(&mut uses)),
        }
        uses
    }
}

/// `spans` are in order, and include all that overlap `range`.
#[inline(never)]
fn hazards_among<'a>(
    spans: impl Iterator<Item = &'a Span>,
    range: Range<u64>,
    mode: Mode,
    waits: &mut Vec<Wait>,
) -> Option<Range<u64>> {
    let (mut gap, mut covered) = (None, range.start);
    for span in spans
        .take_while(|span| span.range.start < range.end)
        .filter(|span| span.range.end > range.start)
    {
        if span.range.start > covered {
            gap = gap.or(Some(covered..span.range.start));
        }
        span.list_hazards(mode, waits);
        covered = span.range.end;
    }
    gap.or((covered < range.end).then_some(covered..range.end))
}

pub(crate) struct Spans {
    by_start: BTreeMap<u64, Span>,
    /// Spans made or visited since the last tidying, which this pays for.
    effort: usize,
}

impl Spans {
    #[inline(never)]
    fn starting_at(&mut self, offset: u64) -> Option<&mut Span> {
        self.by_start.get_mut(&offset)
    }

    /// The spans from the last one that starts at or before `offset`.
    fn from(&self, offset: u64) -> impl Iterator<Item = &Span> {
        let start = self.by_start.range(..=offset).next_back().map_or(0, |(&start, _)| start);
        self.by_start.range(start..).map(|(_, span)| span)
    }

    fn note(&mut self, range: Range<u64>, mode: Mode, point: Point) {
        self.cut(range.start);
        self.cut(range.end);
        if mode == Mode::Read {
            for (_, span) in self.by_start.range_mut(range) {
                span.note(mode, point);
                self.effort += 1;
            }
        } else {
            while let Some(start) =
                self.by_start.range(range.clone()).next().map(|(&start, _)| start)
            {
                self.by_start.remove(&start);
            }
            self.by_start.insert(range.start, Span::written(range, point));
        }
        self.effort += 4;
        if self.effort > 2 * self.by_start.len() + 64 {
            self.tidy();
        }
    }

    fn cut(&mut self, offset: u64) {
        if let Some((_, span)) = self.by_start.range_mut(..offset).next_back()
            && span.range.end > offset
        {
            let tail = Span { range: offset..span.range.end, ..span.clone() };
            span.range.end = offset;
            self.by_start.insert(offset, tail);
            self.effort += 4;
        }
    }

    /// Forgets what has completed and merges what is then alike, so that a buffer read in ever new
    /// windows does not gather spans without end. A failed writer stays: it is the poison.
    fn tidy(&mut self) {
        let mut merged = Vec::<Span>::new();
        for mut span in mem::take(&mut self.by_start).into_values() {
            span.readers.keep_pending();
            span.writer.take_if(|&mut point| {
                point.is_complete() && Wait { point, inputs: 1 }.failure().is_none()
            });
            match merged.last_mut() {
                Some(last)
                    if last.range.end == span.range.start
                        && (last.writer, &last.readers) == (span.writer, &span.readers) =>
                {
                    last.range.end = span.range.end;
                }
                _ => merged.push(span),
            }
        }
        self.by_start = merged.into_iter().map(|span| (span.range.start, span)).collect();
        self.effort = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::timeline::test_timeline;

    #[test]
    fn endless_windows_keep_few_spans() {
        let (timeline, mut ranges) = (test_timeline(), Ranges::default());
        ranges.note(0..1 << 30, Mode::Overwrite, Point { timeline, value: 1 });
        let mut random = fastrand::Rng::with_seed(1);
        for value in 2..20_000 {
            let start = random.u64(..1 << 29);
            ranges.note(start..start + 512, Mode::Read, Point { timeline, value });
            timeline.completed.advance(value.saturating_sub(10));
            if let Ranges::Many(spans) = &ranges {
                assert!(spans.by_start.len() < 200);
            }
        }
    }

    /// Against a model that keeps a history for each byte.
    #[test]
    fn random_accesses_wait_for_exactly_their_conflicts() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (timelines, mut ranges) = ([test_timeline(), test_timeline()], Ranges::default());
            let mut bytes = vec![(None::<Point>, Points::default()); 24];
            for value in 1..200 {
                let start = random.usize(..24);
                let range = start..random.usize(start + 1..=24);
                let wide = range.start as u64..range.end as u64;
                let mode =
                    random.choice([Mode::Read, Mode::Read, Mode::Update, Mode::Overwrite]).unwrap();
                let point = Point { timeline: timelines[random.usize(..2)], value };
                let mut waits = Vec::new();
                let gap = ranges.hazards(wide.clone(), mode, &mut waits);
                let unwritten = range.clone().find(|&byte| bytes[byte].0.is_none());
                assert_eq!(gap.map(|gap| gap.start as usize), unwritten, "seed {seed}");
                if unwritten.is_some() && mode != Mode::Overwrite {
                    continue;
                }
                let mut expected = std::collections::BTreeSet::new();
                for (writer, readers) in &mut bytes[range] {
                    expected.extend(writer.map(|writer| (writer.value, mode != Mode::Overwrite)));
                    if mode == Mode::Read {
                        readers.add(point);
                    } else {
                        expected.extend(readers.iter().map(|reader| (reader.value, false)));
                        (*writer, *readers) = (Some(point), Points::default());
                    }
                }
                assert_eq!(
                    expected,
                    waits.iter().map(|wait| (wait.point.value, wait.inputs > 0)).collect(),
                    "seed {seed}"
                );
                ranges.note(wide, mode, point);
            }
        }
    }
}
