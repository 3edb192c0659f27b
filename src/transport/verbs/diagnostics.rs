//! The checks of this host's RDMA that `farside doctor` runs.

use super::adapter::Adapter;
use super::connect::Unconnected;
use super::discovery::PortList;
use super::pool::Slab;
use super::region_table::RegionTable;
use super::selection::Port;
use super::sys::Access;
use super::topology;
use super::work_requests::{Direction, Piece};
use crate::memory::Span;
use crate::settings::VerbsSettings;
use crate::{Error, ErrorKind, Result};

const SELF_TEST_BYTES: usize = 4096;

/// Lists each port with its driver and firmware versions, and the reason for each device that cannot be used.
pub(crate) fn ports() -> (Vec<(Port, String)>, Vec<String>) {
    let PortList { ports, devices, problems } = PortList::discover();
    let versions = devices.iter().map(|device| topology::versions(device));
    (ports.into_iter().map(|(port, _)| port).zip(versions).collect(), problems)
}

pub(crate) fn has_active_port() -> bool {
    PortList::discover().ports.iter().any(|(port, _)| port.active)
}

/// Opens the port that a rank would, registers memory, and writes it through the adapter. Returns the port's name.
pub(crate) fn self_test(settings: &VerbsSettings) -> Result<String> {
    let failed = |why: String| Error::new(ErrorKind::System, why);
    let adapter = Adapter::open(0, settings, 0, RegionTable::new(drop))?;
    let target = Slab::new(&adapter.registrar, SELF_TEST_BYTES, Access::Window)?;
    let connection =
        Unconnected::new(&adapter, &adapter).and_then(Unconnected::connect_to_self).map_err(failed)?;

    let mut sent: Vec<u8> = (1..=u8::MAX).cycle().take(SELF_TEST_BYTES).collect();
    let piece =
        Piece { local: sent.as_mut_ptr(), remote: target.registration.remote(), len: SELF_TEST_BYTES };
    // SAFETY: with no region, the bytes are copied at once.
    unsafe { connection.transfer(Direction::Write, &mut &mut [piece][..], None, &mut 0) };
    connection.check_path().map_err(failed)?;
    let mut arrived = Vec::new();
    // SAFETY: the slab has that many bytes.
    unsafe { Span::new(target.registration.local().start, SELF_TEST_BYTES) }.append_to(&mut arrived);
    if arrived != sent {
        return Err(failed(format!(
            "{} wrote other bytes than it was given. Test the adapter with ib_write_bw",
            adapter.port
        )));
    }
    Ok(adapter.port.to_string())
}
