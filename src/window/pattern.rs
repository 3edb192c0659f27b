//! Which elements of a slice or window take part in a transfer.

use std::fmt;
use std::marker::PhantomData;

use farside_windows::Layout;
use farside_windows::wording::Count;

use crate::Result;
use crate::error::bail;
use crate::rma::Buffer;

/// A sequence of indices into an array of `T`, compiled once for any number of transfers.
///
/// A transfer pairs the indices of two patterns in order, so swapping the dimensions of one transposes the data.
///
/// ```
/// # use farside::Pattern;
/// // Column 2 of a matrix of 100 rows of 10.
/// let column = Pattern::<f64>::strided(2, &[(100, 10)])?;
/// // Its top left corner of 3 rows of 4.
/// let corner = Pattern::<f64>::strided(0, &[(3, 10), (4, 1)])?;
/// assert_eq!((column.len(), corner.len()), (100, 12));
/// # Ok::<(), farside::Error>(())
/// ```
#[derive(Clone)]
pub struct Pattern<T> {
    /// No offset in it is negative.
    pub(crate) layout: Layout,
    element: PhantomData<T>,
}

impl<T> Pattern<T> {
    /// The `len` elements from `start` on.
    pub fn contiguous(start: usize, len: usize) -> Result<Self> {
        Self::strided(start, &[(len, 1)])
    }

    /// A grid whose first element is at `start`. Each dimension is a count and a stride, outermost first.
    pub fn strided(start: usize, dimensions: &[(usize, usize)]) -> Result<Self> {
        let mut layout = Layout::contiguous(size_of::<T>());
        for &(count, stride) in dimensions.iter().rev() {
            layout = layout.repeat(count, Self::bytes(stride)?)?;
        }
        Ok(Self { layout: layout.shifted(Self::bytes(start)?)?, element: PhantomData })
    }

    /// The given indices, in the given order.
    pub fn indexed(indices: &[usize]) -> Result<Self> {
        Self::bytes(indices.iter().copied().max().unwrap_or(0))?;
        let runs = indices.iter().map(|&index| ((index * size_of::<T>()) as isize, size_of::<T>()));
        Ok(Self { layout: Layout::indexed(runs)?, element: PhantomData })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.layout.len() / size_of::<T>().max(1)
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.layout.is_empty()
    }

    /// One more than the highest index.
    pub(super) fn end(&self) -> usize {
        self.layout.span().end as usize / size_of::<T>().max(1)
    }

    /// This pattern in a slice of `len` elements at `base`.
    pub(crate) fn in_slice(&self, base: *mut T, len: usize) -> Result<Buffer<'_>> {
        if self.end() > len {
            bail!(
                OutOfBounds,
                "the pattern reaches index {}, but the slice has {}",
                self.end() - 1,
                Count(len, "element")
            );
        }
        Ok(Buffer { base: base.cast(), layout: &self.layout })
    }

    fn bytes(elements: usize) -> Result<isize> {
        match elements.checked_mul(size_of::<T>()).map(isize::try_from) {
            Some(Ok(bytes)) => Ok(bytes),
            _ => bail!(OutOfBounds, "index or stride {elements} is past the end of any memory"),
        }
    }
}

impl<T> fmt::Debug for Pattern<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pattern").field("len", &self.len()).field("end", &self.end()).finish_non_exhaustive()
    }
}
