//! The graph of which blocked ranks wait for which, and when it shows a deadlock. No I/O.
//!
//! A node says: in its state `serial`, a rank does nothing more until one of the ranks that it `waits_for` has left the
//! state given there. If some nodes name only each other's states, none of their ranks can be the first to move.
//! That holds however old the nodes are, so ranks can pass them on freely.

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use crate::transport::MAX_FRAME;

const MAX_DESCRIPTION: usize = 300;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct WaitNode {
    pub rank: usize,
    pub serial: u64,
    /// Grows with each node of one rank.
    pub version: u64,
    /// False if a signal could make the rank move all the same.
    pub is_certain: bool,
    /// Ranks and their serials.
    pub waits_for: Vec<(usize, u64)>,
    /// What the rank waits for, for people.
    pub description: String,
}

#[derive(Default)]
pub(super) struct WaitGraph(FxHashMap<usize, WaitNode>);

impl WaitGraph {
    pub fn of(&self, rank: usize) -> Option<&WaitNode> {
        self.0.get(&rank)
    }

    /// Adds a node unless a newer one of its rank is known, and returns whether it did.
    pub fn insert(&mut self, node: WaitNode) -> bool {
        let is_new = self.of(node.rank).is_none_or(|known| known.version < node.version);
        if is_new {
            self.0.insert(node.rank, node);
        }
        is_new
    }

    /// The nodes that a rank's state depends on, nearest first, and whether none is missing.
    pub fn reachable_from(&self, rank: usize, serial: u64) -> (Vec<&WaitNode>, bool) {
        let (mut states, mut seen) = (vec![(rank, serial)], FxHashSet::from_iter([(rank, serial)]));
        let (mut found, mut next) = (Vec::new(), 0);
        while let Some(&(rank, serial)) = states.get(next) {
            next += 1;
            if let Some(node) = self.of(rank).filter(|node| node.serial == serial) {
                found.push(node);
                states.extend(node.waits_for.iter().filter(|&&state| seen.insert(state)));
            }
        }
        let is_closed = found.len() == states.len();
        (found, is_closed)
    }
}

/// Encodes as many of the nodes as fit a frame.
pub(super) fn encode(nodes: &[&WaitNode]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for &node in nodes {
        let description = node.description[..node.description.floor_char_boundary(MAX_DESCRIPTION)].into();
        let encoded = crate::endpoint::encode(&WaitNode { description, ..node.clone() });
        if bytes.len() + encoded.len() > MAX_FRAME {
            break;
        }
        bytes.extend(encoded);
    }
    bytes
}

/// `None` if no rank of a job of this size would send these bytes.
pub(super) fn decode(mut bytes: &[u8], ranks: usize) -> Option<Vec<WaitNode>> {
    let mut nodes = Vec::new();
    while !bytes.is_empty() {
        let (node, rest) = postcard::take_from_bytes::<WaitNode>(bytes).ok()?;
        if node.rank >= ranks || node.waits_for.iter().any(|&(rank, _)| rank >= ranks) {
            return None;
        }
        nodes.push(node);
        bytes = rest;
    }
    Some(nodes)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn node(rank: usize, serial: u64, waits_for: &[(usize, u64)]) -> WaitNode {
        WaitNode {
            rank,
            serial,
            version: serial,
            is_certain: rank == 0,
            waits_for: waits_for.into(),
            description: format!("rank {rank} waits"),
        }
    }

    fn is_deadlock(known: &[WaitNode]) -> bool {
        let mut graph = WaitGraph::default();
        known.iter().for_each(|node| _ = graph.insert(node.clone()));
        graph.reachable_from(known[0].rank, known[0].serial).1
    }

    #[test]
    fn only_nodes_that_name_each_other_are_a_deadlock() {
        assert!(is_deadlock(&[node(0, 1, &[(1, 5)]), node(1, 5, &[(0, 1)])]));
        assert!(is_deadlock(&[node(2, 9, &[(1, 5)]), node(1, 5, &[(0, 1)]), node(0, 1, &[(1, 5)])]));
        // Rank 1 saw rank 0 in an earlier wait.
        assert!(!is_deadlock(&[node(0, 2, &[(1, 5)]), node(1, 5, &[(0, 1)])]));
        // Another thread of rank 1 waits for rank 2, of which nothing is known.
        assert!(!is_deadlock(&[node(0, 1, &[(1, 5)]), node(1, 5, &[(0, 1), (2, 3)])]));
    }

    proptest! {
        #[test]
        fn damaged_nodes_are_refused_or_name_real_ranks(at: prop::sample::Index, byte: u8, len: prop::sample::Index) {
            let nodes = [node(0, 1, &[(1, 5)]), node(1, 5, &[(0, 1), (2, 3)])];
            let mut bytes = encode(&[&nodes[0], &nodes[1]]);
            prop_assert_eq!(decode(&bytes, 3), Some(nodes.to_vec()));
            *at.get_mut(&mut bytes) = byte;
            for node in [&bytes[..], &bytes[..len.index(bytes.len())]].into_iter().filter_map(|bytes| decode(bytes, 3)).flatten() {
                prop_assert!(node.rank < 3 && node.waits_for.iter().all(|need| need.0 < 3));
            }
        }
    }
}
