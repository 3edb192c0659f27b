//! Mapping each rank's part of a GPU window on first use, and saying why where that cannot be done.

use std::fmt;
use std::os::fd::OwnedFd;

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::am::Header;
use crate::cuda::ipc::{Export, Mapping, warn_of_refusal};
use crate::cuda::release::{self, Collector};
use crate::cuda::shareable::Shareable;
use crate::cuda::{self, Address, Device, Uuid};
use crate::endpoint::Worker;
use crate::error::bail;
use crate::rma::proto::{am, rdma};
use crate::rma::{RmaWindow, wire};
use crate::{Error, ErrorKind, Result};

/// How a rank's part of a GPU window is reached.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Path {
    /// It is this rank's own.
    Own,
    /// It is mapped here through CUDA IPC.
    Ipc,
    /// The adapter reads and writes it: GPUDirect RDMA.
    Rdma,
    /// Messages carry the data, through pinned host buffers.
    #[non_exhaustive]
    Staged {
        /// Why nothing faster is used.
        why: String,
    },
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Own => f.write_str("own GPU"),
            Self::Ipc => f.write_str("CUDA IPC"),
            Self::Rdma => f.write_str("GPUDirect RDMA"),
            Self::Staged { why, .. } => write!(f, "staged through the host ({why})"),
        }
    }
}

/// A rank's part, where this rank's GPU can reach it.
#[derive(Clone, Copy)]
pub(crate) struct MappedPart {
    pub base: Address,
    /// Whether our kernels' atomics there are the owner's GPU's own.
    pub has_atomics: bool,
}

struct Route {
    path: Path,
    mapped: Option<MappedPart>,
    _mapping: Option<Mapping>,
    /// What is still to be mapped, once no stream is waiting.
    postponed: Option<Box<Description>>,
}

impl Route {
    fn staged(why: impl Into<String>) -> Self {
        Self { path: Path::Staged { why: why.into() }, mapped: None, _mapping: None, postponed: None }
    }
}

/// The ranks that this one has accessed, in a window where some rank's part is on a GPU.
#[derive(Default)]
pub(crate) struct Routes(Mutex<FxHashMap<usize, Route>>);

/// The answer to a `DESCRIBE` whose `op` is 1. A part in host memory gives zeroes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(in crate::rma) struct Description {
    /// For memory from `cuMemAlloc`.
    export: Export,
    /// For pooled and virtual memory.
    shareable: Shareable,
    /// 1 if `shareable` is the one in use.
    is_shareable: u64,
    gpu: Uuid,
    /// Why there is no export, or else zeroes.
    refusal: [u8; 256],
}

impl Description {
    /// With the descriptors that it names, which must stay open while peers may map the part.
    pub fn of(device: &Device, base: Address, len: usize) -> (Self, Vec<OwnedFd>) {
        let (mut this, mut descriptors) = (Self { gpu: device.uuid, ..Self::zeroed() }, Vec::new());
        let exported = if cuda::is_pooled_or_virtual(base) {
            this.is_shareable = 1;
            device.export_shareable(base, len).map(|export| (this.shareable, descriptors) = export)
        } else {
            device.export(base).map(|export| this.export = export)
        };
        if let Err(error) = exported {
            this.refusal.iter_mut().zip(error.to_string().bytes()).for_each(|(to, byte)| *to = byte);
        }
        (this, descriptors)
    }

    /// `None` while a stream is waiting.
    fn import(&self, device: &Device, worker: &Worker, peer: usize) -> Result<Option<Mapping>> {
        let (refusal, limit) = (String::from_utf8_lossy(&self.refusal), worker.settings.gpu_mappings);
        let copy = |descriptor| {
            let Some(process) = worker.neighbour(peer)?.and_then(|neighbour| neighbour.process) else {
                bail!(
                    Unsupported,
                    "pooled and virtual memory need cross-memory attach: see `farside doctor`"
                );
            };
            process
                .copy_descriptor(descriptor)
                .map_err(|cause| Error::system("copy a peer's descriptor", cause))
        };
        match refusal.trim_end_matches('\0') {
            "" if self.is_shareable == 1 => device.import_shareable(&self.shareable, &copy, limit),
            "" => device.import(self.export, limit),
            refusal => Err(Error::new(ErrorKind::Unsupported, refusal)),
        }
    }
}

impl Routes {
    /// Closes the mappings, and then calls `closed`: at once, unless a stream may be waiting.
    ///
    /// An owner must not free memory that is mapped elsewhere, so it must hear that we are done only after this.
    pub fn close(&self, closed: impl FnOnce() + Send + 'static) {
        let _collector = Collector;
        self.0.lock().clear();
        release::defer_call(closed);
    }
}

impl RmaWindow {
    /// How a rank's part is reached. Finding out may take a round trip.
    #[track_caller]
    pub fn gpu_path(&self, rank: usize) -> Result<Path> {
        let (path, peer) = (self.with_route(rank, |route| route.path.clone())?, self.peer(rank)?);
        if !matches!(path, Path::Staged { .. }) || !self.worker().settings.shortcuts {
            return Ok(path);
        }
        if self.worker().route(peer).is_none() {
            // Any request makes the connection.
            self.describe_gpu(rank)?;
        }
        Ok(match self.worker().rdma(peer) {
            Some(_) if rdma::has_key(self.target(rank)?, 0, 0)? => Path::Rdma,
            Some(_) => Path::Staged { why: "its adapter could not register it".into() },
            None => path,
        })
    }

    /// The rank's part, if it is in GPU memory that is mapped here.
    #[track_caller]
    pub fn gpu_mapping(&self, rank: usize) -> Result<Option<MappedPart>> {
        if self.gpu.is_none() { Ok(None) } else { self.with_route(rank, |route| route.mapped) }
    }

    #[track_caller]
    fn with_route<R>(&self, rank: usize, read: impl FnOnce(&Route) -> R) -> Result<R> {
        let Some(Routes(routes)) = &self.gpu else { bail!(Unsupported, "the window is not in GPU memory") };
        self.worker().peer_status.check(self.peer(rank)?)?;
        drop(self.layer.permit_shortcut()?);
        let postponed = match routes.lock().get(&rank) {
            Some(route) if route.postponed.is_none() => return Ok(read(route)),
            known => known.and_then(|route| route.postponed.as_deref().copied()),
        };
        let route = match postponed.zip(self.local.device.as_deref()) {
            Some((theirs, own)) => self.import_route(&own.device, self.peer(rank)?, theirs),
            None => self.find_route(rank)?,
        };
        if route.postponed.is_none() {
            tracing::debug!(rank = self.holder, peer = self.peer(rank)?, path = %route.path, "reached a GPU window");
        }
        let mut routes = routes.lock();
        // Another thread may be using a mapping that it has made meanwhile.
        if routes.get(&rank).is_none_or(|known| known.postponed.is_some()) {
            routes.insert(rank, route);
        }
        Ok(read(&routes[&rank]))
    }

    /// Whether the rank's part would be mapped if no stream were waiting.
    #[track_caller]
    pub fn is_mapping_postponed(&self, rank: usize) -> Result<bool> {
        if self.gpu.is_none() { Ok(false) } else { self.with_route(rank, |route| route.postponed.is_some()) }
    }

    #[cold]
    #[track_caller]
    fn find_route(&self, rank: usize) -> Result<Route> {
        let staged = |why: &str| Ok(Route::staged(why));
        let (peer, worker) = (self.peer(rank)?, self.worker());
        let Some(own) = &self.local.device else { return staged("this rank's part is in host memory") };
        if !worker.settings.shortcuts {
            return staged("FARSIDE_SHORTCUTS is off");
        }
        if peer == worker.rank {
            return Ok(Route {
                path: Path::Own,
                mapped: Some(MappedPart { base: own.base, has_atomics: true }),
                _mapping: None,
                postponed: None,
            });
        }
        if worker.neighbour(peer)?.is_none() {
            return staged("the ranks share no memory");
        }
        let theirs = self.describe_gpu(rank)?;
        if theirs.gpu == Uuid::default() {
            return staged("its part is in host memory");
        }
        Ok(self.import_route(&own.device, peer, theirs))
    }

    fn import_route(&self, device: &Device, peer: usize, theirs: Description) -> Route {
        let worker = self.worker();
        match theirs.import(device, worker, peer) {
            Ok(Some(mapping)) => {
                let mapped =
                    MappedPart { base: mapping.address, has_atomics: device.shares_atomics_with(theirs.gpu) };
                Route { path: Path::Ipc, mapped: Some(mapped), _mapping: Some(mapping), postponed: None }
            }
            Ok(None) => Route {
                postponed: Some(Box::new(theirs)),
                ..Route::staged("it cannot be mapped while a stream is waiting")
            },
            Err(why) => {
                warn_of_refusal(worker.rank, peer, &why);
                Route::staged(why.to_string())
            }
        }
    }

    #[track_caller]
    fn describe_gpu(&self, rank: usize) -> Result<Description> {
        am::ask(self.target(rank)?, Header { kind: wire::DESCRIBE, op: 1, ..Header::default() })
    }
}
