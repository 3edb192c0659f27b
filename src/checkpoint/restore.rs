//! Restoring a checkpoint. Each image is put into a new array by its owner, or by the partner if the owner is gone.

use bytemuck::Pod;
use farside_atomics::opaque;
use farside_windows::wording::Count;

use super::layout::{Entry, Item, decode};
use super::{Checkpoint, Saved, Stamp, fold_stamps};
use crate::error::bail;
use crate::memory::Span;
use crate::team::{Identity, hash_text};
use crate::{Array, Distribution, Error, ErrorKind, Result, Team};

/// The bytes that are copied out of an image at a time.
const CHUNK: usize = 1 << 20;
/// A range of fewer elements goes with others in one scatter.
const SHORTEST_PUT: usize = 64;
const LOSSES_DESCRIBED: usize = 3;

impl Checkpoint {
    /// The step of the newest whole checkpoint, or `None` if there is none yet. Collective.
    ///
    /// `team` may lack ranks of the team that saved it, and may have others. If it lacks both a rank and that rank's
    /// partner, the error is [`DataLost`](ErrorKind::DataLost), and says which elements are gone.
    #[track_caller]
    pub fn step(&self, team: &Team) -> Result<Option<u64>> {
        Ok(self.find(team, const { Identity::new("Checkpoint::step") })?.map(|[.., step]| step))
    }

    /// Makes an array on `team` from the parts that the newest whole checkpoint has of `name`. Collective.
    ///
    /// Elements that no rank saved are zero. To get slices back, read them from the array with
    /// [`get_range`](Array::get_range) or [`get_patch`](Array::get_patch). It fails if [`step`](Self::step) does.
    #[track_caller]
    pub fn restore<T: Pod>(&self, team: &Team, name: &str, distribution: Distribution) -> Result<Array<T>> {
        let identity = const { Identity::new("Checkpoint::restore") }.with(hash_text(name)).with_type::<T>();
        let Some(stamp) = self.find(team, identity)? else {
            bail!(InvalidArgument, "cannot restore `{name}`: no checkpoint has been saved. Ask `step` first");
        };
        let array = Array::zeroed_in(identity.name, team, distribution)?;
        let saved = self.saved(stamp);
        let checked = saved.map_or(Ok(()), |saved| saved.check_item(name, &array));
        team.context().enter(identity)?.share_failure(checked)??;
        if let Some(saved) = saved {
            saved.images(team).try_for_each(|(owner, image)| saved.put_image(owner, image, name, &array))?;
        }
        team.context().enter(identity)?.share_failure(saved.map_or(Ok(()), Saved::check_own_image))??;
        array.barrier_in(identity.name)?;
        Ok(array)
    }

    fn saved(&self, stamp: Stamp) -> Option<&Saved> {
        self.saved.iter().find(|saved| saved.stamp == stamp)
    }

    /// The newest checkpoint that any rank has committed. Fails on every rank unless the team has all its data.
    #[track_caller]
    fn find(&self, team: &Team, identity: Identity) -> Result<Option<Stamp>> {
        let (mut call, mut stamp) = (team.context().enter(identity)?, self.committed);
        call.combine(&mut stamp, &fold_stamps)?;
        if stamp[0] == 0 {
            return Ok(None);
        }
        let saved = self.saved(stamp);
        call.share_failure(saved.map_or(Ok(()), |saved| saved.check_nothing_lost(team)))??;
        // A rank may be in both teams, and still have dropped its copy.
        let mut bytes = saved.map_or([0; 2], |saved| {
            let data_len = |rank: usize| saved.layout.summaries[rank].data_len as u64;
            let all: u64 = (0..saved.layout.members.len()).map(data_len).sum();
            [saved.images(team).map(|(owner, _)| data_len(owner)).sum(), all + 1]
        });
        call.combine(&mut bytes, &|lower, higher| {
            (lower[0], lower[1]) = (lower[0] + higher[0], lower[1].max(higher[1]));
        })?;
        if bytes[0] + 1 != bytes[1] {
            bail!(
                DataLost,
                "the team's ranks no longer hold all of the checkpoint of step {}. Each must keep the `Checkpoint` that it \
                 saved to",
                stamp[2]
            );
        }
        Ok(Some(stamp))
    }
}

impl Saved {
    /// Whether a rank of the team that saved is in `team`.
    fn is_in(&self, team: &Team, rank: usize) -> bool {
        self.layout
            .members
            .world_rank(rank)
            .is_ok_and(|peer| team.context().members.team_rank(peer).is_some())
    }

    /// The images that this rank must restore, each with its owner.
    fn images<'a>(&'a self, team: &'a Team) -> impl Iterator<Item = (usize, Span<'a>)> {
        let (base, len) = self.held.rma().local.range();
        // SAFETY: the window keeps its memory, even once its team is revoked.
        let held = unsafe { Span::new(base, len) };
        let orphans = self.layout.held_by(self.layout.rank).filter(|(owner, _)| !self.is_in(team, *owner));
        let orphans = orphans.map(move |(owner, range)| (owner, held.part(range.start, range.len())));
        std::iter::once((self.layout.rank, self.own_image())).chain(orphans)
    }

    /// A partner that has been cut off goes on without this rank, and may free the image that the two share. That zeroes
    /// it from the start, so an image that still has its table was whole when it was read.
    fn check_own_image(&self) -> Result<()> {
        let (table, mut found) = (&self.layout.table, Vec::new());
        opaque::full_fence();
        self.own_image().part(0, table.len()).append_to(&mut found);
        if found != *table {
            bail!(
                DataLost,
                "this rank's part of the checkpoint of step {} was in the memory of a partner that has gone on without it",
                self.stamp[2]
            );
        }
        Ok(())
    }

    fn check_nothing_lost(&self, team: &Team) -> Result<()> {
        let layout = &*self.layout;
        let is_lost = |&rank: &usize| {
            let has_partner = layout.partner_of(rank).is_some_and(|partner| self.is_in(team, partner));
            layout.summaries[rank].data_len > 0 && !self.is_in(team, rank) && !has_partner
        };
        let lost = Vec::from_iter((0..layout.members.len()).filter(is_lost));
        let Some(&first) = lost.first() else { return Ok(()) };
        let mut losses = Vec::new();
        for &rank in lost.iter().take(LOSSES_DESCRIBED) {
            let describe = |item: &Item| Some(format!("`{}` within {:?}", item.name, item.bounds.as_ref()?));
            let items = Vec::from_iter(layout.summaries[rank].items.iter().filter_map(describe)).join(", ");
            let owner = layout.members.world_rank(rank)?;
            let partner = layout.members.world_rank(layout.partner_of(rank).unwrap_or(rank))?;
            losses.push(format!("what rank {owner} and its partner rank {partner} kept of {items}"));
        }
        if lost.len() > LOSSES_DESCRIBED {
            losses.push(format!("the parts of {} more ranks", lost.len() - LOSSES_DESCRIBED));
        }
        let message =
            format!("the checkpoint of step {} has lost both copies of {}", self.stamp[2], losses.join("; "));
        Err(Error::caused_by(ErrorKind::DataLost, layout.members.world_rank(first)?, message))
    }

    fn check_item<T: Pod>(&self, name: &str, array: &Array<T>) -> Result<()> {
        let all = || self.layout.summaries.iter().flat_map(|summary| &summary.items);
        let Some(item) = all().find(|item| item.name == name) else {
            let names = std::collections::BTreeSet::from_iter(all().map(|item| &item.name));
            bail!(InvalidArgument, "the checkpoint has no `{name}`. It has {names:?}");
        };
        let (element, len) = (std::any::type_name::<T>(), array.len());
        if (item.element.as_str(), item.element_size) != (element, size_of::<T>()) {
            bail!(InvalidArgument, "cannot restore `{name}` as {element}: it was saved as {}", item.element);
        }
        let ends = all().filter(|item| item.name == name).filter_map(|item| Some(item.bounds.as_ref()?.end));
        match ends.max() {
            Some(end) if end > len => {
                bail!(
                    InvalidArgument,
                    "cannot restore `{name}` to an array of {}: it has {end}",
                    Count(len, "element")
                )
            }
            _ => Ok(()),
        }
    }

    #[track_caller]
    fn put_image<T: Pod>(&self, owner: usize, image: Span<'_>, name: &str, array: &Array<T>) -> Result<()> {
        let (mut at, mut table) = (self.layout.summaries[owner].table_len, Vec::new());
        image.part(0, at).append_to(&mut table);
        for Entry { name: entry_name, element_size, runs } in decode::<Vec<Entry>>(&table)? {
            let data = image.part(at, runs.len() * element_size);
            at += data.len();
            if entry_name == name {
                put_ranges(array, runs.ranges(), data)?;
            }
        }
        Ok(())
    }
}

/// Copies `data`, which may not be aligned, to the ranges of an array.
#[track_caller]
fn put_ranges<T: Pod>(
    array: &Array<T>,
    ranges: impl Iterator<Item = std::ops::Range<usize>>,
    mut data: Span<'_>,
) -> Result<()> {
    let most = CHUNK.div_ceil(size_of::<T>());
    // Those of `values` that wait for a scatter have their indices here.
    let (mut indices, mut values) = (Vec::new(), Vec::new());
    for range in ranges {
        for start in range.clone().step_by(most) {
            let (len, waiting) = (most.min(range.end - start), indices.len());
            values.resize(waiting + len, T::zeroed());
            // SAFETY: there is room for `len` elements after those that wait, and any bytes are a `T`.
            unsafe { data.part(0, len * size_of::<T>()).copy_to(values[waiting..].as_mut_ptr().cast()) };
            data = data.part(len * size_of::<T>(), usize::MAX);
            if len >= SHORTEST_PUT {
                array.put_range(start, &values[waiting..])?;
            } else {
                indices.extend(start..start + len);
            }
            if indices.len() >= most {
                array.scatter(&indices, &values[..indices.len()])?;
                indices.clear();
            }
        }
    }
    array.scatter(&indices, &values[..indices.len()])
}
