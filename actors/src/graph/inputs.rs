//! What a graph can be given.

use std::any::{Any, TypeId, type_name};
use std::collections::{BTreeMap, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Arc;

use super::variable::{Source, Variable};
use crate::buffer::Region;
use crate::launch::{Scalar, for_each_tuple};
use crate::{Buffer, Element, Fence, Slice, SliceMut, Value, View};

/// What a graph may do with an argument. Each allows all that those before it do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Hold {
    Read,
    /// Also return the same `Arc`.
    Shared,
    Write,
    /// Also return it.
    Owned,
}

impl std::fmt::Display for Hold {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(["by `&`", "as an `Arc`", "by `&mut`", "by value"][*self as usize])
    }
}

#[derive(Clone, Copy)]
pub(super) struct Type {
    id: TypeId,
    pub name: fn() -> &'static str,
    pub bytes: usize,
}

impl Type {
    fn of<T: 'static>() -> Self {
        Self { id: TypeId::of::<T>(), name: type_name::<T>, bytes: size_of::<T>() }
    }

    pub fn is(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

pub(super) struct Bound<'a> {
    pub region: Region,
    pub element: Type,
    pub hold: Hold,
    /// The `Arc` of a shared one.
    pub shared: Option<&'a dyn Any>,
    /// Where it is, if the borrower could put another in its place.
    pub place: Option<Place>,
}

#[derive(Clone, Copy)]
pub(super) enum Place {
    Buffer(NonNull<Region>),
    Shared(NonNull<dyn SharedPlace>),
}

/// An `Arc<Buffer>` of any type.
pub(super) trait SharedPlace {
    fn save(&self) -> Box<dyn Any>;
    fn put_back(&mut self, saved: &dyn Any);
}

impl<T: Element> SharedPlace for Arc<Buffer<T>> {
    fn save(&self) -> Box<dyn Any> {
        Box::new(Arc::clone(self))
    }

    fn put_back(&mut self, saved: &dyn Any) {
        saved.downcast_ref().into_iter().for_each(|saved| self.clone_from(saved));
    }
}

/// Keeps other crates from declaring a buffer as more than it is.
#[derive(Clone, Copy)]
pub struct Token(pub(super) ());

/// Collects a graph's arguments, in order. See [`Buffers`].
// Other crates must have no way to make one. They could put it in the place of the one that they
// are lent, and so lose the values and fences that have been collected.
pub struct Binder<'a> {
    pub(super) buffers: Vec<Bound<'a>>,
    /// The values, end to end.
    pub(super) values: Vec<u8>,
    /// Each one's type, and its source if it is another graph's variable.
    pub(super) scalars: Vec<(Type, Option<Source>)>,
    pub(super) fences: Vec<Fence>,
    /// The lengths of the lists and the keys of the maps, which say what each buffer is for.
    shape: DefaultHasher,
    borrow: PhantomData<&'a mut ()>,
}

impl<'a> Binder<'a> {
    #[inline]
    pub(super) fn new() -> Self {
        Self {
            buffers: Vec::new(),
            values: Vec::new(),
            scalars: Vec::new(),
            fences: Vec::new(),
            shape: DefaultHasher::new(),
            borrow: PhantomData,
        }
    }

    pub(super) fn shape(&self) -> u64 {
        self.shape.finish()
    }

    #[inline]
    fn add_list<H>(&mut self, list: impl ExactSizeIterator<Item = H>, add: impl Fn(H, &mut Self)) {
        self.shape.write_usize(list.len());
        list.for_each(|one| add(one, self));
    }

    fn add_map<K: Hash + Ord, H>(
        &mut self,
        map: impl IntoIterator<Item = (K, H)>,
        add: impl Fn(H, &mut Self),
    ) {
        self.add_list(BTreeMap::from_iter(map).into_iter(), |(key, one), binder| {
            key.hash(&mut binder.shape);
            add(one, binder);
        });
    }

    #[inline]
    fn add<T: Element>(&mut self, view: &View<T>, hold: Hold) -> &mut Bound<'a> {
        // SAFETY: each caller has borrowed the view for `'a`.
        let region = unsafe { view.region.alias() };
        self.buffers.push(Bound {
            region,
            element: Type::of::<T>(),
            hold,
            shared: None,
            place: None,
        });
        self.buffers.last_mut().expect("it has just been added")
    }
}

/// Hands out what stands for values and fences while recording.
pub struct Lender {
    pub(super) recording: u64,
    pub(super) next_slot: usize,
    pub(super) fences: std::vec::IntoIter<Fence>,
}

/// Something that holds buffers, all of which a borrow of it gives to a [`Graph`](super::Graph): a
/// buffer, a view, or a slice, `Vec`, array, `Option`, `Box`, map or tuple of such.
///
/// [`holds_buffers!`](crate::holds_buffers) implements it for a struct. By hand, call each method
/// on the same fields in the same order. The binder can only be passed on:
///
/// ```compile_fail,E0599
/// use fencework::graph::{Binder, Buffers};
///
/// struct Resets;
///
/// impl Buffers for Resets {
///     fn bind<'a>(&'a self, binder: &mut Binder<'a>) { *binder = Binder::default() }
///     fn bind_mut<'a>(&'a mut self, _: &mut Binder<'a>) {}
/// }
/// ```
///
/// And what is only borrowed to read cannot be listed to be written:
///
/// ```compile_fail,E0596
/// use fencework::graph::{Binder, Buffers};
///
/// struct Overreaches(fencework::Buffer<u8>);
///
/// impl Buffers for Overreaches {
///     fn bind<'a>(&'a self, binder: &mut Binder<'a>) { self.0.bind_mut(binder) }
///     fn bind_mut<'a>(&'a mut self, _: &mut Binder<'a>) {}
/// }
/// ```
#[diagnostic::on_unimplemented(note = "for a struct, list its fields with `holds_buffers!`")]
pub trait Buffers: 'static {
    /// Lists the buffers, to be read.
    fn bind<'a>(&'a self, binder: &mut Binder<'a>);

    /// Lists the buffers, to be read and written.
    fn bind_mut<'a>(&'a mut self, binder: &mut Binder<'a>);
}

/// Implements [`Buffers`](crate::graph::Buffers) for a struct, by the fields that hold some.
///
/// ```
/// use fencework::{Buffer, holds_buffers};
///
/// struct Layer { name: String, weights: Buffer<f32>, bias: Option<Buffer<f32>> }
/// struct Model { layers: Vec<Layer> }
///
/// holds_buffers!(Layer { weights, bias });
/// holds_buffers!(Model { layers });
/// ```
///
/// A generic struct's parameters come first, in brackets: `holds_buffers!([T: Element] Layer<T> { weights })`.
#[macro_export]
macro_rules! holds_buffers {
    ([$($generics:tt)*] $holder:ty { $($field:tt),* $(,)? }) => {
        impl<$($generics)*> $crate::graph::Buffers for $holder {
            fn bind<'a>(&'a self, binder: &mut $crate::graph::Binder<'a>) {
                $($crate::graph::Buffers::bind(&self.$field, binder);)*
            }

            fn bind_mut<'a>(&'a mut self, binder: &mut $crate::graph::Binder<'a>) {
                $($crate::graph::Buffers::bind_mut(&mut self.$field, binder);)*
            }
        }
    };
    ($holder:ty { $($field:tt),* $(,)? }) => { $crate::holds_buffers!([] $holder { $($field),* }); };
}

macro_rules! holders {
    ($([$($generics:tt)*] $holder:ty: |$this:ident, $binder:ident| $read:expr, $write:expr;)*) => {$(
        impl<$($generics)*> Buffers for $holder {
            #[inline]
            fn bind<'a>(&'a self, $binder: &mut Binder<'a>) {
                let $this = self;
                $read;
            }

            #[inline]
            fn bind_mut<'a>(&'a mut self, $binder: &mut Binder<'a>) {
                let $this = self;
                $write;
            }
        }
    )*};
}

holders! {
    [T: Element] View<T>: |this, binder| binder.add(this, Hold::Read), binder.add(this, Hold::Write);
    [T: Element] Buffer<T>: |this, binder| binder.add(this, Hold::Read), {
        let bound = binder.add(this, Hold::Write);
        bound.place = Some(Place::Buffer(NonNull::from(&mut this.region)));
    };
    [T: Element] Arc<Buffer<T>>: |this, binder| binder.add(this, Hold::Shared).shared = Some(this), {
        let place = NonNull::from(this);
        // SAFETY: it is borrowed for `'a`, and is written through `place` only after the last use of this.
        Buffers::bind(unsafe { place.as_ref() }, binder);
        binder.buffers.last_mut().into_iter().for_each(|bound| bound.place = Some(Place::Shared(place)));
    };
    [H: Buffers + ?Sized] Box<H>: |this, binder| H::bind(this, binder), H::bind_mut(this, binder);
    [H: Buffers] [H]: |this, binder| binder.add_list(this.iter(), H::bind), binder.add_list(this.iter_mut(), H::bind_mut);
    [H: Buffers] Vec<H>: |this, binder| this[..].bind(binder), this[..].bind_mut(binder);
    [H: Buffers, const N: usize] [H; N]: |this, binder| this[..].bind(binder), this[..].bind_mut(binder);
    [H: Buffers] Option<H>: |this, binder| this.as_slice().bind(binder), this.as_mut_slice().bind_mut(binder);
    [K: Hash + Ord + 'static, H: Buffers] BTreeMap<K, H>: |this, binder| binder.add_map(this, H::bind), binder.add_map(this, H::bind_mut);
    [K: Hash + Ord + 'static, H: Buffers, S: 'static] HashMap<K, H, S>: |this, binder| binder.add_map(this, H::bind), binder.add_map(this, H::bind_mut);
}

/// What the recorded function gets of some [`Inputs`].
pub trait Lends {
    /// See the table there.
    type Lent<'x>;
}

/// The arguments of a [`Graph`](super::Graph). Those of a replay have the same types, lengths,
/// devices and kinds of memory as those of the recording, in lists of the same lengths and under the same keys.
///
/// | Argument | The recording gets | The graph may |
/// |---|---|---|
/// | `&x`, where `x` is any [`Buffers`]; [`Slice`] | `&x`; `&View` | Read them |
/// | `&mut x`; [`SliceMut`] | `&mut x`; `&mut View` | Read and write them |
/// | `Buffer` | `Buffer` | Also return it, or parts of it |
/// | `Arc<Buffer>` | `Arc<Buffer>` | Read it, and return it |
/// | A number, a `bool`, [`Value`], [`Variable`] | [`Variable`] | Pass it to kernels and closures |
/// | [`Fence`] | `Fence` | Wait [`after`](crate::Queue::after) it |
/// | A tuple of up to 12, a `Vec`, an array, an `Option` | The same of each | |
pub trait Inputs: Lends {
    #[doc(hidden)]
    fn declare<'a>(&'a mut self, binder: &mut Binder<'a>, token: Token);

    #[doc(hidden)]
    fn lend<'x>(&'x mut self, lender: &mut Lender) -> Self::Lent<'x>;
}

macro_rules! inputs {
    ($([$($generics:tt)*] $input:ty => $lent:ty: |$this:ident, $binder:ident| $declare:expr, |$lender:pat_param| $lend:expr;)*) => {$(
        impl<$($generics)*> $crate::graph::Lends for $input {
            type Lent<'x> = $lent;
        }

        impl<$($generics)*> $crate::graph::Inputs for $input {
            #[inline]
            fn declare<'a>(&'a mut self, $binder: &mut $crate::graph::Binder<'a>, _: $crate::graph::Token) {
                let $this = self;
                $declare;
            }

            #[allow(unused_variables, reason = "one rule for all")]
            fn lend<'x>(&'x mut self, $lender: &mut $crate::graph::Lender) -> Self::Lent<'x> {
                let $this = self;
                $lend
            }
        }
    )*};
}

pub(crate) use inputs;

inputs! {
    [H: Buffers + ?Sized] &H => &'x H: |this, binder| H::bind(this, binder), |_| this;
    [H: Buffers + ?Sized] &mut H => &'x mut H: |this, binder| H::bind_mut(this, binder), |_| this;
    [T: Element] Slice<'_, T> => &'x View<T>: |this, binder| binder.add(this, Hold::Read), |_| this;
    [T: Element] SliceMut<'_, T> => &'x mut View<T>: |this, binder| binder.add(this, Hold::Write), |_| this;
    // The first handle is not used while the second exists.
    [T: Element] Buffer<T> => Buffer<T>: |this, binder| binder.add(this, Hold::Owned), |_| Buffer::sharing(&this.region);
    [T: Element] Arc<Buffer<T>> => Arc<Buffer<T>>: |this, binder| Buffers::bind(this, binder), |_| Arc::clone(this);
    [T: Scalar] Variable<T> => Variable<T>: |this, binder| binder.add_value(*this), |lender| lender.variable(this.value);
    [T: Scalar] Value<T> => Variable<T>: |this, binder| binder.add_value(this.0.into()), |lender| lender.variable(this.0);
    [] Fence => Fence: |this, binder| binder.fences.push(this.clone()), |lender| lender.fences.next().expect("it was declared");
    [A: Inputs] Vec<A> => Vec<A::Lent<'x>>: |this, binder| declare_all(this, binder), |lender| this.iter_mut().map(|one| one.lend(lender)).collect();
    [A: Inputs, const N: usize] [A; N] => [A::Lent<'x>; N]: |this, binder| declare_all(this, binder), |lender| this.each_mut().map(|one| one.lend(lender));
    [A: Inputs] Option<A> => Option<A::Lent<'x>>: |this, binder| declare_all(this.as_mut_slice(), binder), |lender| this.as_mut().map(|one| one.lend(lender));
}

fn declare_all<'a>(list: &'a mut [impl Inputs], binder: &mut Binder<'a>) {
    binder.add_list(list.iter_mut(), |one, binder| one.declare(binder, Token(())));
}

impl Binder<'_> {
    #[inline]
    pub(crate) fn add_value<T: Scalar>(&mut self, variable: Variable<T>) {
        self.values.extend_from_slice(bytemuck::bytes_of(&variable.value));
        self.scalars.push((Type::of::<T>(), variable.source()));
    }
}

impl Lender {
    pub(crate) fn variable<T: Scalar>(&mut self, value: T) -> Variable<T> {
        self.next_slot += size_of::<T>();
        Variable {
            value,
            slot: (self.next_slot - size_of::<T>()) as u32,
            recording: self.recording,
        }
    }
}

macro_rules! tuples {
    ($($name:ident)*) => {
        #[allow(non_snake_case, unused_variables, clippy::unused_unit, reason = "one rule for all lengths")]
        const _: () = {
            holders! {
                [$($name: Buffers),*] ($($name,)*): |this, binder|
                    { let ($($name,)*) = this; $($name.bind(binder);)* },
                    { let ($($name,)*) = this; $($name.bind_mut(binder);)* };
            }
            inputs! {
                [$($name: Inputs),*] ($($name,)*) => ($($name::Lent<'x>,)*): |this, binder|
                    { let ($($name,)*) = this; $($name.declare(binder, Token(()));)* },
                    |lender| { let ($($name,)*) = this; ($($name.lend(lender),)*) };
            }
        };
    };
}

for_each_tuple!(tuples);
