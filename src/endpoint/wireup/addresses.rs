//! Which of this host's addresses to publish, and in which order to try a peer's.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::net::IpAddr;

use crate::error::bail;
use crate::{Error, Result};

/// An address of this host, and the length of its network's prefix.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Local {
    pub address: IpAddr,
    pub prefix: u8,
}

/// The addresses of `interface`, or of all interfaces.
pub(crate) fn local(interface: Option<&str>) -> Result<Vec<Local>> {
    let mut all =
        if_addrs::get_if_addrs().map_err(|cause| Error::system("list network interfaces", cause))?;
    // A link-local IPv6 address means nothing without an interface, and the peer's are numbered differently.
    all.retain(|found| !matches!(found.ip(), IpAddr::V6(address) if address.is_unicast_link_local()));
    if let Some(wanted) = interface {
        let names: BTreeSet<_> = all.iter().map(|found| found.name.clone()).collect();
        all.retain(|found| found.name.eq_ignore_ascii_case(wanted));
        if all.is_empty() {
            let names = Vec::from_iter(names).join(", ");
            bail!(
                Setting,
                "FARSIDE_INTERFACE is {wanted}, but the interfaces that have an address are: {names}"
            );
        }
    }
    // A worker address has room for only a few. A host may have a virtual interface for each of its containers, or one
    // interface with an address for each Kubernetes service, so each interface's first address comes first.
    let is_virtual =
        |name: &str| ["docker", "veth", "virbr", "cni", "br-"].iter().any(|kind| name.starts_with(kind));
    let mut counts = rustc_hash::FxHashMap::<String, usize>::default();
    let mut priority = |found: &if_addrs::Interface| {
        let count = counts.entry(found.name.clone()).or_default();
        *count += 1;
        (!found.is_loopback(), is_virtual(&found.name), *count)
    };
    let mut ranked: Vec<_> = all.iter().map(|found| (priority(found), found)).collect();
    ranked.sort_by_key(|(priority, _)| *priority);
    let describe = |found: &if_addrs::Interface| match &found.addr {
        if_addrs::IfAddr::V4(v4) => Local { address: v4.ip.into(), prefix: v4.prefixlen },
        if_addrs::IfAddr::V6(v6) => Local { address: v6.ip.into(), prefix: v6.prefixlen },
    };
    Ok(ranked.into_iter().map(|(_, found)| describe(found)).collect())
}

/// A peer's addresses, the most promising first.
pub(super) fn candidates(ours: &[Local], theirs: &[IpAddr]) -> Vec<IpAddr> {
    let is_ours =
        |address: &IpAddr| address.is_loopback() || ours.iter().any(|local| local.address == *address);
    let mut candidates = theirs.to_vec();
    if theirs.iter().all(is_ours) {
        candidates.sort_by_key(|address| !address.is_loopback());
    } else {
        // An address that both hosts have, such as a container bridge's, would lead back here.
        candidates.retain(|address| !is_ours(address));
        candidates
            .sort_by_key(|address| Reverse(ours.iter().any(|local| local.shares_network_with(*address))));
    }
    candidates
}

impl Local {
    fn shares_network_with(self, other: IpAddr) -> bool {
        let common = match (self.address, other) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        common >= self.prefix.into()
    }
}
