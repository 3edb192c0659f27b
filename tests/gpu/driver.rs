//! Chooses the driver that a test process loads, and controls the stand-in.

use std::ffi::{CString, c_char, c_long, c_void};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, CudaFunction, CudaStream, DeviceSlice, LaunchConfig, PushKernelArg};
use farside::gpu::Slice;

/// Whether the tests were told to use the host's own driver.
pub fn is_real() -> bool {
    std::env::var_os("GPU_TESTS_ON_DEVICE").is_some()
}

/// Says that the test is skipped, in the words that the bundle's `run` looks for. It fails if CI forbids skips.
pub fn skip(why: &str) {
    announce("skipped", why);
}

fn announce(what: &str, why: &str) {
    assert!(std::env::var_os("FARSIDE_TEST_NO_SKIPS").is_none(), "FARSIDE_TEST_NO_SKIPS is set, and {why}");
    // The harness hides what `eprintln` prints in a test that passes.
    std::io::stderr().write_all(format!("{what}: {why}\n").as_bytes()).unwrap();
}

/// Says that the test is skipped, and returns true, if it runs on a real GPU.
pub fn skipped_on_a_device() -> bool {
    if is_real() {
        skip("this test controls the stand-in, and a real driver is in use");
    }
    is_real()
}

/// Says that one check of a test is skipped, and returns true, if it runs on a real GPU.
pub fn check_skipped_on_a_device() -> bool {
    if is_real() {
        announce("skipped in part", "one check needs the stand-in, and a real driver is in use");
    }
    is_real()
}

/// Says that the test is skipped, and returns true, if the host's rules are against managed memory.
pub fn skipped_without_managed_memory() -> bool {
    let is_skipped = std::env::var_os("GPU_TESTS_NO_MANAGED_MEMORY").is_some();
    if is_skipped {
        skip("it needs managed memory, which this run is told not to allocate");
    }
    is_skipped
}

/// The directory that holds the stand-in, which is built on first use unless a bundle has brought it.
pub fn stand_in_directory() -> &'static Path {
    static DIRECTORY: OnceLock<PathBuf> = OnceLock::new();
    DIRECTORY.get_or_init(|| {
        if let Some(directory) = std::env::var_os("GPU_TESTS_STAND_IN") {
            return directory.into();
        }
        let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("libcuda");
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/libcuda/build");
        // In a rank, the stand-in is built already and is on the library path.
        if !std::env::var("LD_LIBRARY_PATH").is_ok_and(|path| path.starts_with(directory.to_str().unwrap())) {
            assert!(
                Command::new(script).arg(&directory).status().unwrap().success(),
                "the stand-in needs g++"
            );
        }
        directory
    })
}

fn control(name: &std::ffi::CStr) -> *mut c_void {
    // SAFETY: the names are C strings, and a library that is not loaded yet gives null.
    let function = unsafe {
        let library = libc::dlopen(c"libcuda.so".as_ptr(), libc::RTLD_NOW);
        assert!(!library.is_null(), "the stand-in is not on the library path");
        libc::dlsym(library, name.as_ptr())
    };
    assert!(!function.is_null(), "the loaded driver is not the stand-in");
    function
}

/// The stand-in's count of calls to a function, of `host waits`, or of live `device bytes`,
/// `imported bytes`, `pinned bytes`, `streams`, `events` or `modules`.
pub fn count(what: &str) -> i64 {
    let what = CString::new(what).unwrap();
    // SAFETY: this is the function's signature.
    unsafe {
        let count: extern "C" fn(*const c_char) -> c_long = std::mem::transmute(control(c"stand_in_count"));
        count(what.as_ptr())
    }
}

/// Makes `function` fail `times` times, after `skip` more calls.
pub fn fail(function: &str, result: CUresult, skip: i64, times: i64) {
    let function = CString::new(function).unwrap();
    // SAFETY: this is the function's signature.
    unsafe {
        let fail: extern "C" fn(*const c_char, CUresult, c_long, c_long) =
            std::mem::transmute(control(c"stand_in_fail"));
        fail(function.as_ptr(), result, skip, times);
    }
}

/// The length of a physical allocation from the virtual memory calls.
pub const GRANULARITY: usize = 2 << 20;

/// The address of 2 MiB from the virtual memory calls, which last as long as the process.
pub fn virtual_memory(context: &CudaContext, is_rdma_capable: bool) -> farside::Result<u64> {
    virtual_pieces(context, &[false], is_rdma_capable)
}

/// The same for a row of allocations, of which some can be exported.
pub fn virtual_pieces(
    context: &CudaContext,
    shareable: &[bool],
    is_rdma_capable: bool,
) -> farside::Result<u64> {
    let (gpu, len, mut address) = (context.cu_device() as u64, shareable.len() * GRANULARITY, 0);
    context.bind_to_thread()?;
    // SAFETY: the arrays have the layouts of the driver's structures, and each call writes at most one word.
    unsafe {
        sys::cuMemAddressReserve(&mut address, len, 0, 0, 0).result()?;
        for (piece, &is_shareable) in (address..).step_by(GRANULARITY).zip(shareable) {
            // cudarc's types differ between CUDA versions. This asks for pinned memory on the GPU.
            let properties =
                [1 | u64::from(is_shareable) << 32, 1 | gpu << 32, 0, u64::from(is_rdma_capable) << 8];
            let mut physical = 0;
            sys::cuMemCreate(&mut physical, GRANULARITY, properties.as_ptr().cast(), 0).result()?;
            sys::cuMemMap(piece, GRANULARITY, 0, physical, 0).result()?;
            sys::cuMemRelease(physical).result()?;
        }
        let read_and_write = [1, gpu as u32, 3];
        sys::cuMemSetAccess(address, len, read_and_write.as_ptr().cast(), 1).result()?;
    }
    Ok(address)
}

/// The kernel `add(values, count, amount)`.
pub fn add_kernel(context: &Arc<CudaContext>) -> CudaFunction {
    context.load_module(include_str!("kernels.ptx").into()).unwrap().load_function("add").unwrap()
}

/// Queues the kernel on a window's elements.
pub fn add(
    stream: &CudaStream,
    kernel: &CudaFunction,
    values: Slice<'_, u64>,
    amount: u64,
) -> farside::Result<()> {
    let (count, blocks) = (values.len() as u64, values.len().div_ceil(32) as u32);
    let config = LaunchConfig { grid_dim: (blocks, 1, 1), block_dim: (32, 1, 1), shared_mem_bytes: 0 };
    // SAFETY: these are the kernel's parameters.
    unsafe { stream.launch_builder(kernel).arg(&values).arg(&count).arg(&amount).launch(config) }?;
    Ok(())
}
