//! What two ranks tell each other to join a pair of queue pairs, and the path that follows. No I/O.

use bytemuck::{Pod, Zeroable};

use super::{
    selection::{Fabric, Gid, GidKind, MAX_OFFERED_GIDS, choose_gids},
    sys::{Path, RemoteAddress},
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Address {
    pub fabric: Fabric,
    pub lid: u16,
    pub needs_global_route: bool,
    pub mtu: u32,
    pub max_message_size: u32,
    pub gids: Vec<Gid>,
    pub queue_pair: u32,
    pub send_psn: u32,
    pub reads_issued: u8,
    pub reads_served: u8,
    pub has_atomics: bool,
    /// The port's place among its rank's.
    pub port: u8,
    /// Whether the port's atomics exclude those of its rank's first port.
    pub is_in_atomic_domain: bool,
    /// The word that peers read to flush: when the read completes, all their earlier writes have arrived.
    pub flush_word: RemoteAddress,
}

/// The start of an encoded address. The GIDs follow it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct AddressHeader {
    flush_word_address: u64,
    flush_word_key: u32,
    mtu: u32,
    max_message_size: u32,
    queue_pair: u32,
    send_psn: u32,
    lid: u16,
    has_atomics: u8,
    port: u8,
    is_in_atomic_domain: u8,
    is_roce: u8,
    needs_global_route: u16,
    reads_issued: u16,
    reads_served: u16,
}

const GID_BYTES: usize = 18;
pub(crate) const MAX_ADDRESS_LEN: usize = size_of::<AddressHeader>() + MAX_OFFERED_GIDS * GID_BYTES;
const KINDS: [GidKind; 3] = [GidKind::InfiniBand, GidKind::RoceV1, GidKind::RoceV2];

impl Address {
    pub fn encode(&self) -> Vec<u8> {
        let header = AddressHeader {
            flush_word_address: self.flush_word.address,
            flush_word_key: self.flush_word.key,
            mtu: self.mtu,
            max_message_size: self.max_message_size,
            queue_pair: self.queue_pair,
            send_psn: self.send_psn,
            lid: self.lid,
            has_atomics: self.has_atomics.into(),
            port: self.port,
            is_in_atomic_domain: self.is_in_atomic_domain.into(),
            is_roce: (self.fabric == Fabric::Roce).into(),
            needs_global_route: self.needs_global_route.into(),
            reads_issued: self.reads_issued.into(),
            reads_served: self.reads_served.into(),
        };
        let mut bytes = bytemuck::bytes_of(&header).to_vec();
        for gid in &self.gids {
            bytes.extend([gid.index, gid.kind as u8]);
            bytes.extend(gid.address.octets());
        }
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (header, gids) = bytes.split_at_checked(size_of::<AddressHeader>())?;
        let header: AddressHeader = bytemuck::pod_read_unaligned(header);
        let (gids, []) = gids.as_chunks::<GID_BYTES>() else { return None };
        let is_sane = gids.len() <= MAX_OFFERED_GIDS
            && [256, 512, 1024, 2048, 4096].contains(&header.mtu)
            && header.max_message_size >= header.mtu;
        let gid = |&[index, kind, ref address @ ..]: &[u8; GID_BYTES]| {
            Some(Gid { index, kind: *KINDS.get(usize::from(kind))?, address: (*address).into() })
        };
        is_sane.then_some(Self {
            fabric: if header.is_roce != 0 { Fabric::Roce } else { Fabric::InfiniBand },
            lid: header.lid,
            has_atomics: header.has_atomics != 0,
            port: header.port,
            is_in_atomic_domain: header.is_in_atomic_domain != 0,
            needs_global_route: header.needs_global_route != 0,
            mtu: header.mtu,
            max_message_size: header.max_message_size,
            gids: gids.iter().map(gid).collect::<Option<_>>()?,
            queue_pair: header.queue_pair,
            send_psn: header.send_psn,
            reads_issued: header.reads_issued.try_into().ok()?,
            reads_served: header.reads_served.try_into().ok()?,
            flush_word: RemoteAddress { address: header.flush_word_address, key: header.flush_word_key },
        })
    }

    /// The path from this address to `peer`. The peer computes the same path in the opposite direction.
    pub fn path_to(&self, peer: &Self) -> Result<Path, String> {
        if self.fabric != peer.fabric {
            return Err(format!(
                "one port is {} and the other is {}. Choose ports of one network with FARSIDE_VERBS_DEVICE",
                self.fabric, peer.fabric
            ));
        }
        let (ours, theirs) = choose_gids(&self.gids, &peer.gids)?;
        let crosses_subnets = ours.address.octets()[..8] != theirs.address.octets()[..8];
        let is_global = self.fabric == Fabric::Roce
            || self.needs_global_route
            || peer.needs_global_route
            || crosses_subnets;
        Ok(Path {
            queue_pair: peer.queue_pair,
            lid: peer.lid,
            global: is_global.then_some((ours.index, theirs.address)),
            mtu: self.mtu.min(peer.mtu),
            send_psn: self.send_psn,
            receive_psn: peer.send_psn,
            reads_issued: self.reads_issued.min(peer.reads_served),
            reads_served: self.reads_served.min(peer.reads_issued),
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn address(host: u8, gid: &str, mtu: u32, reads: u8) -> Address {
        Address {
            fabric: Fabric::InfiniBand,
            lid: host.into(),
            needs_global_route: false,
            mtu,
            max_message_size: 1 << 30,
            gids: vec![Gid { index: host, kind: GidKind::InfiniBand, address: gid.parse().unwrap() }],
            queue_pair: 100 + u32::from(host),
            send_psn: 200 + u32::from(host),
            reads_issued: reads,
            reads_served: reads / 2,
            has_atomics: true,
            port: host % 2,
            is_in_atomic_domain: host.is_multiple_of(2),
            flush_word: RemoteAddress { address: 1 << 40, key: 9 },
        }
    }

    #[test]
    fn a_path_takes_the_smaller_of_each_limit() {
        let (a, b) = (address(1, "fe80::1", 4096, 128), address(2, "fe80::2", 1024, 16));
        let (there, back) = (a.path_to(&b).unwrap(), b.path_to(&a).unwrap());
        assert_eq!((there.mtu, back.mtu), (1024, 1024));
        assert_eq!(
            (there.reads_issued, there.reads_served, back.reads_issued, back.reads_served),
            (8, 16, 16, 8)
        );
        assert_eq!((there.queue_pair, there.lid, there.receive_psn), (102, 2, back.send_psn));
    }

    #[test]
    fn infiniband_uses_gids_only_where_it_must() {
        let (a, b) = (address(1, "fe80::1", 4096, 16), address(2, "fe80::2", 4096, 16));
        assert_eq!(a.path_to(&b).unwrap().global, None);
        let virtual_function = Address { needs_global_route: true, ..b.clone() };
        assert_eq!(a.path_to(&virtual_function).unwrap().global, Some((1, b.gids[0].address)));
        assert!(a.path_to(&address(2, "fec0::2", 4096, 16)).unwrap().global.is_some());
        assert!(a.path_to(&Address { fabric: Fabric::Roce, ..b }).unwrap_err().contains("the other is RoCE"));
    }

    proptest! {
        #[test]
        fn a_damaged_address_is_refused_or_usable(at in 0..58usize, byte: u8, len in 0..=58usize) {
            let good = address(1, "fe80::1", 4096, 16);
            let mut bytes = good.encode();
            prop_assert_eq!(Address::decode(&bytes), Some(good.clone()));
            bytes[at] = byte;
            for damaged in [&bytes[..], &bytes[..len]].into_iter().filter_map(Address::decode) {
                prop_assert!(good.path_to(&damaged).map_or(true, |path| path.mtu.is_power_of_two()));
            }
        }
    }
}
