//! Jobs whose ranks have a GPU.

use std::ffi::OsString;
use std::time::Duration;

use farside::gpu::{Gpu, Path};
use farside::testing::{Outcome, TestJob};
use farside::{Result, Team};

use crate::driver::{is_real, stand_in_directory};

/// A job on shared memory. On the stand-in, its ranks share one GPU.
pub fn job(ranks: usize) -> TestJob {
    let job = TestJob::new(ranks).env("FARSIDE_TRANSPORTS", "shm");
    if is_real() {
        return job;
    }
    let mut path = OsString::from(stand_in_directory());
    path.extend(std::env::var_os("LD_LIBRARY_PATH").iter().flat_map(|rest| [":".as_ref(), rest.as_os_str()]));
    job.env("LD_LIBRARY_PATH", path).env("CUDA_VISIBLE_DEVICES", "0,1,2,3")
}

/// A job whose ranks have a GPU each, joined by a link that allows `none`, `access` or `atomics`.
pub fn linked(ranks: usize, link: &str) -> TestJob {
    job(ranks).env("STAND_IN_GPUS", "4").env("STAND_IN_LINK", link)
}

/// A job on RDMA alone. On the stand-in, its adapter takes GPU memory as `dma-buf`, as `peer-memory`, or `none`.
pub fn over_rdma(ranks: usize, method: &str) -> TestJob {
    let job = job(ranks).env("FARSIDE_TRANSPORTS", "verbs").time_limit(Duration::from_secs(300));
    if is_real() {
        return job;
    }
    job.env("LD_PRELOAD", stand_in_directory().join("libcuda.so")).env("STAND_IN_GPUDIRECT", method)
}

pub fn over_tcp(ranks: usize) -> TestJob {
    job(ranks).env("FARSIDE_TRANSPORTS", "tcp").env("FARSIDE_INTERFACE", "lo")
}

/// Whether a rank reaches another by the path that its job is meant to test.
type PathCheck = fn(&Path, [usize; 2]) -> bool;

fn is_staged(path: &Path, _: [usize; 2]) -> bool {
    matches!(path, Path::Staged { .. })
}

/// Real GPUs need not have peer access or GPUDirect, so any job may be staged on them.
fn is_direct(path: &Path, expected: Path, ranks: [usize; 2]) -> bool {
    *path == expected || is_real() && is_staged(path, ranks)
}

fn is_ipc(path: &Path, ranks: [usize; 2]) -> bool {
    is_direct(path, Path::Ipc, ranks)
}

fn jobs_and_paths(ranks: usize) -> Vec<(TestJob, PathCheck)> {
    if std::env::var_os("GPU_TESTS_OVER_RDMA").is_some() {
        return vec![(over_rdma(ranks, "dma-buf"), |path, ranks| is_direct(path, Path::Rdma, ranks))];
    }
    let two_to_a_host = Vec::from_iter((0..ranks).map(|rank| rank / 2));
    let mixed = linked(ranks, "atomics").env("FARSIDE_TRANSPORTS", "shm,tcp").env("FARSIDE_INTERFACE", "lo");
    let ipc_within_a_host: PathCheck =
        |path, [a, b]| if a / 2 == b / 2 { is_ipc(path, [a, b]) } else { is_staged(path, [a, b]) };
    // On real GPUs, this job would be the same as the first.
    let over_pcie = (!is_real()).then(|| (linked(ranks, "access"), is_ipc as PathCheck));
    let mut jobs: Vec<(TestJob, PathCheck)> = vec![
        (job(ranks), is_ipc),
        (job(ranks).env("FARSIDE_GPU_MAPPINGS", "0"), is_staged),
        (job(ranks).env("FARSIDE_SHORTCUTS", "off"), is_staged),
        (over_tcp(ranks), is_staged),
        (mixed.hosts(&two_to_a_host), ipc_within_a_host),
    ];
    jobs.splice(1..1, over_pcie);
    jobs
}

/// One job for each way that GPUs can be connected. With `GPU_TESTS_OVER_RDMA`, one on GPUDirect RDMA instead.
pub fn every_path(ranks: usize) -> Vec<TestJob> {
    jobs_and_paths(ranks).into_iter().map(|(job, _)| job).collect()
}

/// Runs `body` in each of those jobs, and checks that the job has the path that it is meant to.
pub fn on_every_path(ranks: usize, body: impl Fn(&Team, &Gpu) -> Result<()>) {
    for (job, is_expected) in jobs_and_paths(ranks) {
        job.run(|world| {
            let gpu = Gpu::open(world)?;
            body(world, &gpu)?;
            // The check comes last, so that `body` still makes the first connections and mappings.
            let (window, (_, right)) = (gpu.symmetric::<u8>(world, 1)?, neighbours(world));
            let path = window.gpu_path(right)?;
            assert!(
                right == world.rank() || is_expected(&path, [world.rank(), right]),
                "rank {right}: {path}"
            );
            world.barrier()
        });
    }
}

/// The ranks before and after this one, in a ring.
pub fn neighbours(team: &Team) -> (usize, usize) {
    ((team.rank() + team.size() - 1) % team.size(), (team.rank() + 1) % team.size())
}

/// Values that differ by rank and by position.
pub fn values_of(rank: usize, len: usize) -> Vec<u64> {
    (0..len as u64).map(|index| index << 8 | (rank as u64 + 1)).collect()
}

pub fn assert_only_died(outcome: &Outcome, victim: usize) {
    let succeeded = outcome.statuses().iter().map(|status| status.success());
    assert!(succeeded.enumerate().all(|(rank, succeeded)| succeeded == (rank != victim)), "{outcome}");
}

/// Sends a signal to another rank's process.
pub fn kill(process: u32, signal: i32) {
    // SAFETY: it touches no memory.
    assert_eq!(unsafe { libc::kill(process as i32, signal) }, 0);
}

/// Returns once all threads of another rank's process have stopped.
pub fn stop(process: u32) {
    kill(process, libc::SIGSTOP);
    let is_running = |thread: std::fs::DirEntry| {
        std::fs::read_to_string(thread.path().join("status"))
            .is_ok_and(|status| !status.contains("State:\tT"))
    };
    while std::fs::read_dir(format!("/proc/{process}/task")).unwrap().flatten().any(is_running) {
        std::thread::sleep(Duration::from_millis(1));
    }
}
