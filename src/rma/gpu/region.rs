//! This rank's part of a window in GPU memory, and how messages are carried out on it.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Zeroable;
use farside_atomics::{ElementType, Op};
use farside_windows::{Layout, LayoutError, Row, Walk};

use crate::cuda::kernels::Operation;
use crate::cuda::{Address, Block, Device, Piece, Staging, Task};
use crate::memory::{pack, unpack};
use crate::rma::op::Action;
use crate::rma::proto::cuda_ipc::Description;
use crate::rma::{AtomicOp, Buffer};
use crate::{Error, ErrorKind, Result};

/// How long a rank that fails waits for its own copies. Only a driver that is blocked takes this long.
const LAST_COPY: Duration = Duration::from_secs(5);

/// The caller of each unsafe method must have checked that its range is in the window.
pub(crate) struct GpuRegion {
    pub device: Arc<Device>,
    pub base: Address,
    /// `None` for memory of the application's own.
    block: Option<Block>,
    /// Made beforehand, so that a handler need not call the driver for it.
    description: Description,
    _descriptors: Vec<OwnedFd>,
}

impl GpuRegion {
    pub fn allocate(device: &Arc<Device>, size: usize, alignment: usize) -> Result<Arc<Self>> {
        let alignment =
            if alignment > Block::ALIGNMENT && alignment.is_power_of_two() { alignment } else { 1 };
        let block = Block::new(device, size.saturating_add(alignment - 1))?;
        Ok(Self::new(device.clone(), block.address().next_multiple_of(alignment as u64), size, Some(block)))
    }

    /// What serves an attachment at an address, if that is on a GPU. Its offsets are addresses, as a dynamic window's are.
    pub fn for_attachment(start: *mut u8) -> Result<Option<Arc<Self>>> {
        let (description, _descriptors) = (Description::zeroed(), Vec::new());
        let region = |device| Arc::new(Self { device, base: 0, block: None, description, _descriptors });
        Ok(Device::owning(start as Address)?.map(region))
    }

    /// The part at an address of the application's, if that is on a GPU.
    pub fn over(base: *mut u8, size: usize) -> Result<Option<Arc<Self>>> {
        let base = base as Address;
        Ok(Device::owning(base)?.map(|device| Self::new(device, base, size, None)))
    }

    fn new(device: Arc<Device>, base: Address, size: usize, block: Option<Block>) -> Arc<Self> {
        let (description, _descriptors) = Description::of(&device, base, size);
        Arc::new(Self { device, base, block, description, _descriptors })
    }

    pub fn base(&self) -> *mut u8 {
        self.base as *mut u8
    }

    pub fn is_on_gpu_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.device, &other.device)
    }

    /// Whether its memory is ours, and so lives as long as it does.
    pub fn is_owned(&self) -> bool {
        self.block.is_some()
    }

    /// What a peer needs to take a shortcut here.
    pub(in crate::rma) fn describe(&self) -> Vec<u8> {
        bytemuck::bytes_of(&self.description).to_vec()
    }

    pub(in crate::rma) fn flush_rdma_writes(&self) -> Result<()> {
        self.device.flush_rdma_writes()
    }

    /// Waits for the copy or update of a mapped part that may be under way. Returns false if it gives up.
    pub(in crate::rma) fn await_shortcuts(&self) -> bool {
        self.device.mapped_staging.try_lock_for(LAST_COPY).is_some()
    }

    /// Reads a signal for its waiter.
    pub unsafe fn read_word(&self, offset: usize) -> Result<u64> {
        let (mut word, layout) = (0u64, &Layout::contiguous(8));
        let result = Some(Buffer { base: (&raw mut word).cast(), layout });
        // SAFETY: the caller vouches for the word, and `result` has room for it.
        unsafe {
            stage(
                &mut self.device.mapped_staging.lock(),
                Task::Read,
                (self.base + offset as u64, layout),
                None,
                result,
            )
        }?;
        Ok(word)
    }

    /// Takes a fragment of a put. The fragments of one message overlap each other's copies.
    pub(in crate::rma) unsafe fn write(&self, to: *mut u8, mut bytes: &[u8], is_last: bool) -> Result<()> {
        let (mut staging, layout) = (self.device.handler_staging.lock(), Layout::contiguous(bytes.len()));
        let mut fill = |piece: *mut u8, len: usize| {
            let (now, later) = bytes.split_at(len);
            // SAFETY: a piece has room for `len` bytes.
            unsafe { piece.copy_from_nonoverlapping(now.as_ptr(), len) };
            bytes = later;
            Ok(())
        };
        // SAFETY: the caller vouches for the range.
        unsafe { staging.start(Task::Write, (to as Address, &layout), Some(&mut fill), None) }?;
        if is_last { staging.synchronize() } else { Ok(()) }
    }

    pub(in crate::rma) unsafe fn read(&self, from: *mut u8, len: usize) -> Result<Vec<u8>> {
        let (mut bytes, layout) = (vec![0; len], &Layout::contiguous(len));
        let result = Some(Buffer { base: bytes.as_mut_ptr(), layout });
        // SAFETY: the caller vouches for the range, and `result` has room for it.
        unsafe {
            stage(
                &mut self.device.handler_staging.lock(),
                Task::Read,
                (from as Address, layout),
                None,
                result,
            )
        }?;
        Ok(bytes)
    }

    /// Updates one element, and gives its old value.
    pub(in crate::rma) unsafe fn update(
        &self,
        target: *mut u8,
        ty: ElementType,
        op: AtomicOp,
    ) -> Result<u64> {
        // SAFETY: the caller vouches for the element, and `value` has room for it.
        unsafe {
            if target.addr().is_multiple_of(ty.size()) {
                return update_element(&mut self.device.handler_staging.lock(), target as Address, ty, op);
            }
            // The GPU has no unaligned atomics. `combine_on_host` says why a read and a write are atomic here.
            let mut value = [0u64];
            bytemuck::bytes_of_mut(&mut value)[..ty.size()].copy_from_slice(&self.read(target, ty.size())?);
            let previous = op.try_apply(ty, value.as_mut_ptr().cast(), 0, None, 0).unwrap_or_default();
            self.write(target, &bytemuck::bytes_of(&value)[..ty.size()], true).map(|()| previous)
        }
    }

    /// Carries out an action on rows. `operand` and `result` are packed, and empty if unused.
    pub(in crate::rma) unsafe fn apply(
        &self,
        action: Action,
        rows: impl Iterator<Item = Row> + Clone,
        operand: &[u8],
        result: &mut [u8],
    ) -> Result<()> {
        let (mut staging, target) = (self.device.handler_staging.lock(), layout_of(rows.clone(), None)?);
        let layout = &Layout::contiguous(target.len());
        // SAFETY: the caller vouches for the rows, and for the buffers' lengths.
        unsafe {
            match (task_for(action, self.base, &target), action) {
                (Some(task), _) => {
                    let operand =
                        (!operand.is_empty()).then_some(Buffer { base: operand.as_ptr().cast_mut(), layout });
                    let result = (!result.is_empty()).then_some(Buffer { base: result.as_mut_ptr(), layout });
                    stage(&mut staging, task, (self.base, &target), operand, result)
                }
                (None, Action::Combine(ty, op)) => {
                    self.combine_on_host(&mut staging, (ty, op), rows, operand, result)
                }
                (None, _) => Ok(()),
            }
        }
    }

    /// Combines elements that the GPU has no atomics for. Every rank sends those to their owner, whose handlers run
    /// one at a time, so they are atomic against each other.
    unsafe fn combine_on_host(
        &self,
        staging: &mut Staging,
        (ty, op): (ElementType, Op),
        rows: impl Iterator<Item = Row> + Clone,
        operand: &[u8],
        result: &mut [u8],
    ) -> Result<()> {
        let len = rows.clone().map(|row| row.bytes()).sum();
        let target = layout_of(rows, Some(ty))?;
        let whole = Row { offset: 0, run: len, count: 1, stride: 0 };
        let (mut values, layout) = (vec![0u8; len], &layout_of([whole].into_iter(), Some(ty))?);
        let copy = Buffer { base: values.as_mut_ptr(), layout };
        let result = if result.is_empty() { std::ptr::null_mut() } else { result.as_mut_ptr() };
        // SAFETY: the caller vouches for the rows, and each buffer that is used has `len` bytes.
        unsafe {
            stage(staging, Task::Read, (self.base, &target), None, Some(copy))?;
            farside_atomics::combine(ty, op, copy.base, operand.as_ptr(), result, len / ty.size());
            if op == Op::NoOp {
                Ok(())
            } else {
                stage(staging, Task::Write, (self.base, &target), Some(copy), None)
            }
        }
    }
}

/// The layout of some rows, less the padding at the end of each element if their type is given.
pub(super) fn layout_of(rows: impl Iterator<Item = Row>, ty: Option<ElementType>) -> Result<Layout> {
    let of_row = |Row { offset, run, count, stride }| {
        let (size, padding) = ty.map_or((run, 0), |ty| (ty.size(), ty.trailing_padding()));
        Layout::strided(size - padding, &[(count, stride), (run / size, size as isize)])?.shifted(offset)
    };
    let layout = rows.map(of_row).collect::<Result<Vec<_>, LayoutError>>().and_then(Layout::concat);
    layout.map_err(|error| Error::new(ErrorKind::OutOfBounds, error.to_string()))
}

/// What the GPU must do for an action, or `None` if it has no atomics for elements of that type or alignment.
pub(in crate::rma) fn task_for(action: Action, base: Address, target: &Layout) -> Option<Task> {
    match action {
        Action::Put => Some(Task::Write),
        Action::Get => Some(Task::Read),
        Action::Combine(ty, op) => {
            let is_aligned = (base as usize | target.alignment()).is_multiple_of(ty.size());
            Operation::combine(ty, op).filter(|_| is_aligned).map(Task::Update)
        }
    }
}

/// Carries out a task on device memory, with buffers in host memory.
///
/// # Safety
/// The staging must be able to reach the target. The operand must be readable and the result writable, and each as
/// long as the target.
pub(in crate::rma) unsafe fn stage(
    staging: &mut Staging,
    task: Task,
    target: (Address, &Layout),
    operand: Option<Buffer<'_>>,
    result: Option<Buffer<'_>>,
) -> Result<()> {
    let mut fill = operand.map(|Buffer { base, layout }| {
        let mut cursor = layout.cursor();
        move |piece: *mut u8, len: usize| {
            // SAFETY: the caller vouches for the operand, and a piece has room for `len` bytes.
            unsafe { pack(base, &mut cursor, piece, len) };
            Ok(())
        }
    });
    let mut drain = result.map(|Buffer { base, layout }| {
        let mut cursor = layout.cursor();
        move |piece: *mut u8, len: usize| {
            // SAFETY: the caller vouches for the result, and a piece holds `len` bytes.
            unsafe { unpack(piece, len, base, &mut cursor) };
            Ok(())
        }
    });
    // SAFETY: the caller vouches for the target.
    unsafe {
        staging.run(
            task,
            target,
            fill.as_mut().map(|fill| fill as Piece<'_>),
            drain.as_mut().map(|drain| drain as Piece<'_>),
        )
    }
}

/// Updates one element with the GPU's atomics, and gives its old value.
///
/// # Safety
/// The staging must be able to reach the element.
pub(in crate::rma) unsafe fn update_element(
    staging: &mut Staging,
    target: Address,
    ty: ElementType,
    op: AtomicOp,
) -> Result<u64> {
    let (operation, operand) = match op {
        AtomicOp::Combine(op, operand) => (Operation::combine(ty, op), operand),
        AtomicOp::CompareSwap { expected, new } => (Operation::compare_swap(ty, expected), new),
    };
    let Some(operation) = operation else {
        return Err(Error::new(ErrorKind::Unsupported, format!("the GPU has no such operation on one {ty}")));
    };
    // CUDA runs on little-endian hosts alone, where an element is the start of its word.
    let (mut operand, mut previous, layout) = (operand, 0u64, &Layout::contiguous(ty.size()));
    let [operand, result] =
        [&raw mut operand, &raw mut previous].map(|word| Some(Buffer { base: word.cast(), layout }));
    // SAFETY: the caller vouches for the element, and each word has room for one.
    unsafe { stage(staging, Task::Update(operation), (target, layout), operand, result) }?;
    Ok(previous)
}
