//! The CUDA driver: contexts, memory, kernels and copies. Nothing here knows of ranks or windows.

mod bounce;
mod context;
mod device;
mod driver;
mod gpudirect;
mod handle;
mod heap;
mod imported_pools;
pub mod ipc;
pub mod kernels;
mod loaded_driver;
mod mailbox;
mod memory;
mod pointer;
pub mod release;
mod scratch;
pub mod shareable;
mod staging;
mod stream;
pub mod stream_waits;

pub use bounce::{BounceBuffer, Slot};
pub use context::Uuid;
pub use device::Device;
pub use driver::{DriverResult, start, version};
pub use gpudirect::GpuDirectSupport;
pub use handle::DeviceHandle;
pub use heap::{Block, Segment};
pub use loaded_driver::may_have_driver;
pub use memory::{Address, PinnedMemory};
pub use pointer::{is_device_memory, is_pooled_or_virtual};
pub use scratch::Scratch;
pub use staging::{Piece, Staging, Task};
pub use stream::Event;
