//! Times a lane's operations: by the device's own clock where it has one, and else by the actor's.

use std::collections::VecDeque;
use std::iter;

use fencework_devices::{Stamp, StreamId, Streams};

use super::{Event, Span, Tracer, Track};
use crate::ledger::Class;
use crate::mailbox::Operation;
use crate::timeline::{Point, Timeline};

#[derive(Clone, Copy)]
enum Moment {
    At(u64),
    Stamped(Stamp),
}

pub(crate) struct LaneTrace {
    track: Track,
    /// The id of the lane's timeline.
    lane: u64,
    stream: StreamId,
    /// Of the head: when it was first held, and when it was first given to the backend.
    due: Option<u64>,
    start: Option<Moment>,
    /// The end of the last operation, while the actor has done nothing else. It saves a look at the clock.
    pub just_ended: Option<u64>,
    /// Of each operation that has been issued and has not completed.
    issued: VecDeque<(u64, [Moment; 2])>,
}

impl LaneTrace {
    pub fn new(track: Track, timeline: &Timeline, stream: StreamId, name: &'static str) -> Self {
        track.note(|_| Event::Role(timeline.id, name));
        Self {
            track,
            lane: timeline.id,
            stream,
            due: None,
            start: None,
            just_ended: None,
            issued: VecDeque::new(),
        }
    }

    pub fn hold(&mut self) {
        self.due.get_or_insert_with(|| self.track.tracer.now());
    }

    /// A failure here is the device's, and the next ordering call reports it.
    #[inline]
    fn moment(&self, streams: Option<&mut dyn Streams>) -> Moment {
        let stamp = streams.and_then(|streams| streams.stamp(self.stream).ok());
        stamp.map_or_else(|| Moment::At(self.track.tracer.now()), Moment::Stamped)
    }

    /// The head's waits have been passed.
    #[inline]
    pub fn begin(
        &mut self,
        operation: &Operation<'_>,
        own: &Timeline,
        streams: Option<&mut dyn Streams>,
    ) {
        if self.start.is_none() {
            let start = self.just_ended.map_or_else(|| self.moment(streams), Moment::At);
            self.start = Some(start);
            // A device that waits by itself has not held the lane.
            let is_awaited =
                |point: Point| !std::ptr::eq(&*point.timeline, own) && !point.is_complete();
            // SAFETY: its waits have been passed.
            let mut points = operation
                .waits
                .iter()
                .map(|wait| wait.point)
                .chain(unsafe { operation.inherited() });
            if matches!(start, Moment::Stamped(_)) && points.any(is_awaited) {
                self.hold();
            }
        }
    }

    /// All of the head has been issued.
    #[inline]
    pub fn end(&mut self, streams: Option<&mut dyn Streams>) {
        let end = self.moment(streams);
        self.just_ended = if let Moment::At(time) = end { Some(time) } else { None };
        self.issued.push_back((
            self.due.take().unwrap_or(u64::MAX),
            [self.start.take().unwrap_or(end), end],
        ));
    }

    /// The oldest is about to complete.
    #[inline]
    pub fn complete(
        &mut self,
        operation: &Operation<'_>,
        own: &Timeline,
        value: u64,
        mut streams: Option<&mut dyn Streams>,
    ) {
        let (Track { tracer, queue }, header) = (&self.track, operation.header());
        let &(due, [start, end]) = self.issued.front().expect("it has ended");
        let mut time_of = |moment| match moment {
            Moment::At(time) => time,
            Moment::Stamped(stamp) => read_stamp(tracer, streams.as_deref_mut(), stamp),
        };
        let (start, end) = (time_of(start), time_of(end));
        self.issued.pop_front();
        let has_failed = own.failure(value, value).is_some();
        let bytes = if header.class == Class::Compute { 0 } else { operation.bytes_moved() };
        let is_full = tracer.push(*queue, |events| {
            // Made where it will lie, since copying what has just been written stalls the core.
            events.extend(iter::once_with(|| {
                Event::Span(Span {
                    place: (own.id, value),
                    name: header.name,
                    site: header.site,
                    class: header.class,
                    other: header.other,
                    has_failed,
                    bytes,
                    times: [start, end],
                    due,
                })
            }));
            let mut note = |Point { timeline, value: awaited }| {
                if !std::ptr::eq(&*timeline, own) && timeline.has_operations {
                    events.push(Event::Wait((timeline.id, awaited), (own.id, value)));
                }
            };
            operation.waits.iter().for_each(|wait| note(wait.point));
            // SAFETY: it has been issued, and has not completed.
            unsafe { operation.inherited() }.for_each(note);
        });
        if is_full {
            tracer.make_room(*queue);
            self.just_ended = None;
        }
    }
}

impl Drop for LaneTrace {
    fn drop(&mut self) {
        let Track { tracer, queue } = &self.track;
        tracer.push(*queue, |events| events.push(Event::Closed(self.lane)));
    }
}

#[inline(never)]
fn read_stamp(tracer: &Tracer, streams: Option<&mut (dyn Streams + '_)>, stamp: Stamp) -> u64 {
    let time = streams.and_then(|streams| streams.read(stamp, tracer.started).ok());
    time.map_or_else(|| tracer.now(), |time| time.as_nanos() as u64)
}
