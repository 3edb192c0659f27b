//! What a checkpoint holds, and where. It is agreed once, and serves until the team or the shape of a part changes.
//!
//! Ranks are counted in the team that saves.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::part::{Part, Shape};
use super::partners;
use super::runs::Runs;
use crate::endpoint::Members;
use crate::error::bail;
use crate::team::{Identity, hash_text};
use crate::{Error, ErrorKind, Result, Team};

pub(super) struct Layout {
    team: u64,
    pub members: Arc<Members>,
    pub rank: usize,
    /// The name, element type and shape of each of this rank's parts.
    parts: Vec<(String, &'static str, Shape)>,
    /// This rank's encoded list of [`Entry`].
    pub table: Vec<u8>,
    /// Every rank's, so that an error can describe a part of which no copy is left.
    pub summaries: Vec<Summary>,
    partners: Vec<usize>,
    pub offset_at_partner: usize,
}

/// Consecutive parts of one name. The data of a table's entries follow it, in their order.
#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    pub name: String,
    pub element_size: usize,
    pub runs: Runs,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Summary {
    host: u64,
    pub table_len: usize,
    pub data_len: usize,
    pub items: Vec<Item>,
}

/// What a rank has of one name.
#[derive(Serialize, Deserialize)]
pub(super) struct Item {
    pub name: String,
    pub element: String,
    pub element_size: usize,
    /// Holds all the global indices. `None` if there are none.
    pub bounds: Option<Range<usize>>,
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    // Postcard fails only on a full buffer or a sequence of unknown length, and neither can occur here.
    postcard::to_stdvec(value).unwrap_or_default()
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let message =
        "a checkpoint's table makes no sense. Every rank must save to and restore from the same `Checkpoint`";
    postcard::from_bytes(bytes).map_err(|_| Error::new(ErrorKind::Mismatch, message))
}

/// The table of a rank's parts, and its summary.
fn describe(host: &str, parts: &[Part<'_>]) -> Result<(Vec<u8>, Summary)> {
    let (mut entries, mut items) = (Vec::new(), Vec::new());
    for group in parts.chunk_by(|one, next| (one.name, one.element) == (next.name, next.element)) {
        let (Part { name, element, element_size, .. }, mut runs) = (group[0], Runs::default());
        group.iter().try_for_each(|part| part.add_indices(&mut runs))?;
        items.push(Item { name: name.into(), element: element.into(), element_size, bounds: runs.bounds() });
        entries.push(Entry { name: name.into(), element_size, runs });
    }
    items.sort_by(|one, other| one.name.cmp(&other.name));
    items.dedup_by(|next, kept| {
        let is_same = (&next.name, &next.element) == (&kept.name, &kept.element);
        if let (true, Some(more)) = (is_same, &next.bounds) {
            let bounds = kept.bounds.get_or_insert(more.clone());
            *bounds = bounds.start.min(more.start)..bounds.end.max(more.end);
        }
        is_same
    });
    let (table, data_len) =
        (encode(&entries), entries.iter().map(|entry| entry.runs.len() * entry.element_size).sum());
    let summary = Summary { host: hash_text(host), table_len: table.len(), data_len, items };
    Ok((table, summary))
}

impl Layout {
    /// Collective. A bad part makes it fail on every rank.
    #[track_caller]
    pub fn agree(team: &Team, identity: Identity, parts: &[Part<'_>]) -> Result<Self> {
        let described = describe(team.worker().host(), parts);
        let (table, summary) = team.context().enter(identity)?.share_failure(described)??;
        let summaries = team.allgather_uneven_in(identity.name, &encode(&summary))?;
        let summaries = summaries.iter().map(|bytes| decode(bytes)).collect::<Result<Vec<Summary>>>()?;
        let mut elements = FxHashMap::default();
        for Item { name, element, .. } in summaries.iter().flat_map(|summary| &summary.items) {
            let first = *elements.entry(name).or_insert(element);
            if first != element {
                bail!(
                    Mismatch,
                    "`{name}` is saved both as {first} and as {element}. Give each array a name of its own"
                );
            }
        }
        let mut layout = Self {
            team: team.context().id,
            members: team.context().members.clone(),
            rank: team.rank(),
            parts: parts.iter().map(|part| (part.name.into(), part.element, part.shape())).collect(),
            table,
            partners: partners::choose(&Vec::from_iter(summaries.iter().map(|summary| summary.host))),
            summaries,
            offset_at_partner: 0,
        };
        let place = layout.held_by(layout.partners[layout.rank]).find(|(owner, _)| *owner == layout.rank);
        layout.offset_at_partner = place.map_or(0, |(_, range)| range.start);
        Ok(layout)
    }

    /// Whether this rank's parts are what they were.
    pub fn fits(&self, team: &Team, parts: &[Part<'_>]) -> bool {
        let is_same = |((name, element, shape), part): (&(String, &str, Shape), &Part<'_>)| {
            name == part.name && *element == part.element && *shape == part.shape()
        };
        self.team == team.context().id
            && self.parts.len() == parts.len()
            && self.parts.iter().zip(parts).all(is_same)
    }

    /// `None` in a team of one.
    pub fn partner_of(&self, rank: usize) -> Option<usize> {
        Some(self.partners[rank]).filter(|&partner| partner != rank)
    }

    pub fn image_len(&self, rank: usize) -> usize {
        self.summaries[rank].table_len + self.summaries[rank].data_len
    }

    /// The ranks whose partner is `holder`, each with the place of its image in the holder's window.
    pub fn held_by(&self, holder: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let owners = (0..self.partners.len()).filter(move |&owner| self.partner_of(owner) == Some(holder));
        owners.scan(0, |end, owner| {
            let start = std::mem::replace(end, *end + self.image_len(owner));
            Some((owner, start..*end))
        })
    }
}
