//! The values that stages read and write.

use std::any::TypeId;
use std::marker::PhantomData;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::constant::{Constant, Replicas};
use crate::error::Site;
use crate::launch::for_each_tuple;
use crate::{Element, View};

/// Names a value that each row has: an input, an output, or one that passes between stages. It holds no data.
#[derive(Clone, Copy, Debug)]
pub struct Column<T> {
    pub(super) layout: Layout,
    element: PhantomData<T>,
}

/// A column, without its type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub(super) id: u64,
    pub(super) element: TypeId,
    pub(super) width: usize,
    pub(super) row_bytes: usize,
    pub(super) site: Site,
}

impl<T: Element> Column<T> {
    /// A new column of `width` elements in each row. A row's elements lie together.
    #[track_caller]
    pub fn new(width: usize) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let (id, row_bytes) = (MADE.fetch_add(1, Relaxed), width.saturating_mul(size_of::<T>()));
        Self {
            layout: Layout {
                id,
                element: TypeId::of::<T>(),
                width,
                row_bytes,
                site: Location::caller(),
            },
            element: PhantomData,
        }
    }

    /// Its elements in each row.
    pub fn width(self) -> usize {
        self.layout.width
    }
}

/// Something that a stage reads.
pub enum Operand {
    Column(Layout),
    Constant(Arc<Replicas>),
}

/// What a stage reads: a [`Column`] or a [`Constant`], or a tuple or `Vec` of those. The stage gets
/// the same shape, with a `&View<T>` for each.
pub trait Reads: Send + 'static {
    /// What the stage gets.
    type Views<'a>;

    #[doc(hidden)]
    fn list(&self, operands: &mut Vec<Operand>);

    #[doc(hidden)]
    fn views<'a>(&self, views: &mut dyn Iterator<Item = &'a View<u8>>) -> Self::Views<'a>;
}

/// What a stage writes: a [`Column`], or a tuple or `Vec` of those. The stage gets the same shape,
/// with an unwritten `&mut View<T>` for each.
pub trait Writes: Send + 'static {
    /// What the stage gets.
    type Views<'a>;

    #[doc(hidden)]
    fn list(&self, columns: &mut Vec<Layout>);

    #[doc(hidden)]
    fn views<'a>(&self, views: &mut dyn Iterator<Item = &'a mut View<u8>>) -> Self::Views<'a>;
}

const LISTED: &str = "each that was listed has a view of whole elements";

macro_rules! operands {
    ($($operand:ident: $this:ident => $listed:expr;)*) => {$(
        impl<T: Element> Reads for $operand<T> {
            type Views<'a> = &'a View<T>;

            fn list(&self, operands: &mut Vec<Operand>) {
                let $this = self;
                operands.push($listed);
            }

            fn views<'a>(&self, views: &mut dyn Iterator<Item = &'a View<u8>>) -> &'a View<T> {
                views.next().and_then(|view| view.cast().ok()).expect(LISTED)
            }
        }
    )*};
}

operands! {
    Column: this => Operand::Column(this.layout);
    Constant: this => Operand::Constant(Arc::clone(&this.replicas));
}

impl<T: Element> Writes for Column<T> {
    type Views<'a> = &'a mut View<T>;

    fn list(&self, columns: &mut Vec<Layout>) {
        columns.push(self.layout);
    }

    fn views<'a>(&self, views: &mut dyn Iterator<Item = &'a mut View<u8>>) -> &'a mut View<T> {
        views.next().and_then(|view| view.cast_mut().ok()).expect(LISTED)
    }
}

/// Implements both traits for lists, or for tuples of these members.
macro_rules! collections {
    (@list $trait:ident, $listed:ty, $view:ty) => {
        impl<A: $trait> $trait for Vec<A> {
            type Views<'a> = Vec<A::Views<'a>>;

            fn list(&self, listed: &mut Vec<$listed>) {
                self.iter().for_each(|member| member.list(listed));
            }

            fn views<'a>(&self, views: &mut dyn Iterator<Item = $view>) -> Self::Views<'a> {
                self.iter().map(|member| member.views(views)).collect()
            }
        }
    };
    (@tuple $trait:ident, $listed:ty, $view:ty, $($name:ident)*) => {
        #[allow(non_snake_case, unused_variables, clippy::unused_unit, reason = "one rule for all lengths")]
        impl<$($name: $trait),*> $trait for ($($name,)*) {
            type Views<'a> = ($($name::Views<'a>,)*);

            fn list(&self, listed: &mut Vec<$listed>) {
                let ($($name,)*) = self;
                $($name.list(listed);)*
            }

            fn views<'a>(&self, views: &mut dyn Iterator<Item = $view>) -> Self::Views<'a> {
                let ($($name,)*) = self;
                ($($name.views(views),)*)
            }
        }
    };
    ($($name:ident)*) => {
        collections!(@tuple Reads, Operand, &'a View<u8>, $($name)*);
        collections!(@tuple Writes, Layout, &'a mut View<u8>, $($name)*);
    };
}

collections!(@list Reads, Operand, &'a View<u8>);
collections!(@list Writes, Layout, &'a mut View<u8>);
for_each_tuple!(collections);
