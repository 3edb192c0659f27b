//! GPU memory. These tests run on the stand-in under tests/libcuda, or from `tests/gpu/bundle` on a GPU.

mod application;
mod atomics;
mod blocks;
mod dead_peer;
mod device_api;
mod driver;
mod faults;
mod graphs;
mod halo;
mod irregular_halo;
mod jobs;
mod long_messages;
mod manual;
mod messages;
mod paths;
mod rdma;
mod reductions;
mod shareable;
mod stand_in;
mod streams;
mod unwinding;
mod windows;
