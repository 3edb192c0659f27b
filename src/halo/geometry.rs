//! Which cells go to which neighbour, and where they are buffered on the way. Nothing here touches a field.
//!
//! A message holds its regions one after another, and within a region the fields one after another. All lengths and
//! offsets count elements.

use std::array;
use std::collections::BTreeMap;
use std::ops::Range;

use farside_windows::wording::Count;

use super::protocol::{Channel, Channels, Place, SLOT_SPACING};
use super::{Grid, HaloOptions};
use crate::Result;
use crate::error::bail;
use crate::team::{Identity, fold_max};

/// The most blocks that one rank's ghost cells may come from.
const MAX_REGIONS: usize = 4096;

/// A box of cells in a field: `planes` of `rows` of `run` adjacent cells.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Region {
    /// The index of its first cell.
    pub start: usize,
    pub planes: usize,
    pub rows: usize,
    pub run: usize,
}

impl Region {
    pub fn len(&self) -> usize {
        self.planes * self.rows * self.run
    }
}

/// What one rank sends another in a step.
#[derive(Clone, Debug, Default)]
pub(crate) struct Message {
    /// The cells that it carries, as regions of this rank's fields.
    pub regions: Vec<Region>,
    /// The message's offset in a half of the receiver's inbox.
    pub offset: usize,
    /// The number of elements, over all regions of all fields.
    pub len: usize,
    /// The index of the receiver's signal that announces the message.
    pub slot: usize,
}

/// A neighbour, on however many sides it lies. It may be this rank itself.
#[derive(Clone, Debug)]
pub(crate) struct Neighbour {
    pub rank: usize,
    pub outgoing: Message,
    pub incoming: Message,
}

#[derive(Clone, Debug)]
pub(crate) struct Geometry<const D: usize> {
    pub grid: Grid<D>,
    pub width: usize,
    pub fields: usize,
    /// The lengths of a field, ghost cells included.
    pub shape: [usize; D],
    pub row_stride: usize,
    pub plane_stride: usize,
    pub neighbours: Vec<Neighbour>,
    /// The length of half an inbox, and the number of signals. Both are the same on every rank.
    pub half_len: usize,
    pub slots: usize,
}

impl<const D: usize> Geometry<D> {
    /// Collective. It fails on every rank or on none.
    #[track_caller]
    pub fn agree<T>(grid: &Grid<D>, options: &HaloOptions, call: Identity) -> Result<Self> {
        let HaloOptions { width, corners, fields } = *options;
        let call = grid.identify(call).with_type::<T>().with(width as u64).with(corners.into());
        let mut collective = grid.team().context().enter(call.with(fields as u64))?;
        let planner = Planner { grid, options, line: 64 / size_of::<T>().clamp(1, 64) };
        let neighbours = planner.check(size_of::<T>()).map(|()| planner.neighbours(grid.team().rank()));
        let mut needs = [0; 2];
        if let Some(last) = neighbours.as_ref().ok().and_then(|neighbours| neighbours.last()) {
            let Message { offset, len, slot, .. } = last.incoming;
            needs = [(offset + len).next_multiple_of(planner.line) as u64, slot as u64 + 1];
        }
        collective.combine(&mut needs, &fold_max)?;
        let (neighbours, [half_len, slots]) = (neighbours?, needs.map(|need| need as usize));
        let shape = planner.field_shape(grid.coordinates());
        let [_, rows, run] = pad_to_3d(shape);
        let (grid, row_stride, plane_stride) = (grid.clone(), run, rows * run);
        Ok(Self { grid, width, fields, shape, row_stride, plane_stride, neighbours, half_len, slots })
    }

    pub fn field_len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The cells of a field that are not ghosts.
    pub fn owned(&self) -> [Range<usize>; D] {
        self.shape.map(|len| self.width..len - self.width)
    }

    /// A channel to each neighbour, in their order.
    pub fn channels(&self) -> Channels {
        let place = |&Message { offset, len, slot, .. }: &Message| Place {
            offsets: [offset, self.half_len + offset],
            lens: [len, 0],
            slot,
        };
        let list = self.neighbours.iter().map(|Neighbour { rank, outgoing, incoming }| Channel {
            rank: *rank,
            outgoing: place(outgoing),
            incoming: place(incoming),
        });
        Channels { list: list.collect(), inbox_len: 2 * self.half_len, slots: self.slots }
    }

    /// Checks the lengths of the fields that a call was given.
    #[inline]
    pub fn check_fields(&self, mut lens: impl ExactSizeIterator<Item = usize>) -> Result<()> {
        let Self { fields, shape, width, .. } = self;
        if lens.len() != *fields {
            bail!(InvalidArgument, "the halo was made for {fields} fields, and was given {}", lens.len());
        }
        if let Some(len) = lens.find(|&len| len != self.field_len()) {
            bail!(
                InvalidArgument,
                "a field has {} and needs {}: the block with {} is {shape:?}",
                Count(len, "element"),
                self.field_len(),
                Count(*width, "ghost layer")
            );
        }
        Ok(())
    }
}

/// The part of an exchange with one block that lies along one axis, in the caller's field.
#[derive(Clone)]
struct Overlap {
    /// How many blocks away the other block is, and its coordinate.
    hop: isize,
    at: usize,
    sent: Range<usize>,
    received: Range<usize>,
}

/// Computes any rank's neighbours and messages, so that no rank has to be asked for an offset.
struct Planner<'a, const D: usize> {
    grid: &'a Grid<D>,
    options: &'a HaloOptions,
    /// The elements in a cache line. Each message starts on a new line.
    line: usize,
}

impl<const D: usize> Planner<'_, D> {
    /// Checks the options against the shortest and longest blocks, not the caller's, so that all ranks agree.
    fn check(&self, element: usize) -> Result<()> {
        let HaloOptions { width, fields, .. } = *self.options;
        if fields == 0 {
            bail!(InvalidArgument, "a halo needs at least one field");
        }
        let (mut bytes, mut regions) = (fields.saturating_mul(element.max(1)), 1usize);
        for (axis, cuts) in self.grid.cuts.iter().enumerate() {
            let lengths = || cuts.windows(2).map(|pair| pair[1] - pair[0]);
            let (shortest, longest) = (lengths().min().unwrap_or(1), lengths().max().unwrap_or(1));
            let furthest = if self.grid.periodic()[axis] { MAX_REGIONS } else { cuts.len() - 2 };
            regions = regions.saturating_mul(2 * width.div_ceil(shortest).min(furthest) + 1);
            bytes = bytes.saturating_mul(longest.saturating_add(width.saturating_mul(2)));
        }
        // This leaves room for two halves and their padding.
        if bytes > usize::MAX / 8 {
            let cells = self.grid.cells();
            bail!(
                OutOfMemory,
                "no machine can hold {fields} fields of {cells:?} cells with {width} ghost layers"
            );
        }
        if regions > MAX_REGIONS {
            bail!(
                Limit,
                "{width} ghost layers reach over more than {MAX_REGIONS} blocks. Use fewer, or larger blocks"
            );
        }
        Ok(())
    }

    fn neighbours(&self, rank: usize) -> Vec<Neighbour> {
        let mut neighbours = self.incoming_neighbours(rank);
        for neighbour in &mut neighbours {
            for back in self.incoming_neighbours(neighbour.rank).into_iter().filter(|back| back.rank == rank)
            {
                let regions = std::mem::take(&mut neighbour.outgoing.regions);
                neighbour.outgoing = Message { regions, ..back.incoming };
            }
        }
        neighbours
    }

    /// A rank's neighbours in order of rank. The outgoing messages have only their regions filled in.
    fn incoming_neighbours(&self, rank: usize) -> Vec<Neighbour> {
        let at = self.grid.place(rank);
        let (shape, overlaps) = (self.field_shape(at), array::from_fn(|axis| self.overlaps(axis, at[axis])));
        let mut sides = BTreeMap::<usize, [Message; 2]>::new();
        for block in combinations::<D>(&overlaps) {
            let axes_crossed = block.iter().filter(|overlap| overlap.hop != 0).count();
            let is_wanted = axes_crossed == 1 || (axes_crossed > 1 && self.options.corners);
            if let (Some(rank), true) = (self.grid.rank_at(block.map(|overlap| overlap.at)), is_wanted) {
                let [outgoing, incoming] = sides.entry(rank).or_default();
                outgoing.regions.push(region(shape, block.map(|overlap| &overlap.sent)));
                incoming.regions.push(region(shape, block.map(|overlap| &overlap.received)));
            }
        }
        let (mut neighbours, mut offset) = (Vec::new(), 0);
        for (rank, [outgoing, Message { mut regions, .. }]) in sides {
            // The sender sees every hop negated, and so meets the regions in the opposite order.
            regions.reverse();
            let len = regions.iter().map(Region::len).sum::<usize>() * self.options.fields;
            let incoming = Message { regions, offset, len, slot: neighbours.len() * SLOT_SPACING };
            neighbours.push(Neighbour { rank, outgoing, incoming });
            offset += len.next_multiple_of(self.line);
        }
        neighbours
    }

    /// The blocks along an axis that the ghost cells of block `own` reach, and that block, in order.
    fn overlaps(&self, axis: usize, own: usize) -> Vec<Overlap> {
        let (width, length) = (self.options.width, self.length(axis, own));
        let end = width + length;
        let mut overlaps = vec![Overlap { hop: 0, at: own, sent: width..end, received: width..end }];
        for direction in [-1, 1] {
            let (mut hop, mut gap) = (direction, 0);
            while let Some(at) = self.grid.shifted(axis, own, hop).filter(|_| gap < width) {
                let (ours, theirs) = (length.min(width - gap), self.length(axis, at).min(width - gap));
                let (sent, received) = if direction < 0 {
                    (width..width + ours, width - gap - theirs..width - gap)
                } else {
                    (end - ours..end, end + gap..end + gap + theirs)
                };
                overlaps.push(Overlap { hop, at, sent, received });
                (hop, gap) = (hop + direction, gap + theirs);
            }
        }
        overlaps.sort_by_key(|overlap| overlap.hop);
        overlaps
    }

    fn length(&self, axis: usize, at: usize) -> usize {
        self.grid.cuts[axis][at + 1] - self.grid.cuts[axis][at]
    }

    fn field_shape(&self, at: [usize; D]) -> [usize; D] {
        array::from_fn(|axis| self.length(axis, at[axis]) + 2 * self.options.width)
    }
}

/// Every choice of one overlap from each axis, in lexicographic order.
fn combinations<const D: usize>(axes: &[Vec<Overlap>; D]) -> impl Iterator<Item = [&Overlap; D]> {
    let choices_from = |axis: usize| axes[axis..].iter().map(Vec::len).product::<usize>();
    (0..choices_from(0)).map(move |choice| {
        array::from_fn(|axis| &axes[axis][choice / choices_from(axis + 1) % axes[axis].len()])
    })
}

fn region<const D: usize>(shape: [usize; D], cells: [&Range<usize>; D]) -> Region {
    let [planes, rows, run] = pad_to_3d(cells.map(|range| range.len()));
    let start = cells.iter().zip(shape).fold(0, |index, (range, len)| index * len + range.start);
    Region { start, planes, rows, run }
}

/// Adds outer axes until there are three.
pub(super) fn pad_to_3d<const D: usize>(lengths: [usize; D]) -> [usize; 3] {
    let mut all = [1; 3];
    all[3 - D..].copy_from_slice(&lengths);
    all
}
