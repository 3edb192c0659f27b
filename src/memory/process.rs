//! Cross-memory attach: reading and writing another process's private memory through the kernel.

use std::io;

use crate::{Error, Result};

/// A random word in private memory. Finding it in a process proves that the process id is the sender's.
pub(crate) struct Cookie(Box<u64>);

impl Cookie {
    pub fn new() -> Result<Self> {
        let value = getrandom::u64().map_err(|cause| Error::system("get random bytes", cause))?;
        Ok(Self(Box::new(value)))
    }

    /// The process id, the word's address and its value.
    pub fn describe(&self) -> [u64; 3] {
        [std::process::id().into(), &raw const *self.0 as u64, *self.0]
    }
}

/// A process whose memory the kernel lets us access.
#[derive(Clone, Copy)]
pub(crate) struct Process(libc::pid_t);

type Transfer = unsafe extern "C" fn(
    libc::pid_t,
    *const libc::iovec,
    libc::c_ulong,
    *const libc::iovec,
    libc::c_ulong,
    libc::c_ulong,
) -> isize;

impl Process {
    /// Fails if the kernel refuses, or if the id means another process in our PID namespace.
    pub fn prove([id, address, value]: [u64; 3]) -> io::Result<Self> {
        let process = Self(id as libc::pid_t);
        let mut found = !value;
        // SAFETY: `found` is eight writable bytes.
        unsafe { process.read(address as usize, (&raw mut found).cast(), 8) }?;
        if found != value {
            return Err(io::Error::other("it is in another PID namespace"));
        }
        // A filter may allow only reading.
        // SAFETY: this writes the value that the word has already.
        unsafe { process.write(address as usize, (&raw const found).cast(), 8) }.map(|()| process)
    }

    /// Whether the process has given up its memory. A later one with the same id makes this false again.
    pub fn has_ended(self) -> bool {
        // SAFETY: the byte is writable.
        unsafe { self.read(0, &mut 0, 1) }.is_err_and(|error| error.raw_os_error() == Some(libc::ESRCH))
    }

    /// A copy of one of the process's descriptors. It needs Linux 5.6, and the same right as access to its memory.
    #[cfg(feature = "cuda")]
    pub fn copy_descriptor(self, descriptor: std::os::fd::RawFd) -> io::Result<std::os::fd::OwnedFd> {
        use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
        let process = pidfd_open(Pid::from_raw(self.0).ok_or(io::ErrorKind::NotFound)?, PidfdFlags::empty())?;
        Ok(pidfd_getfd(process, descriptor, PidfdGetfdFlags::empty())?)
    }

    /// # Safety
    /// `to` must be writable for `len` bytes.
    pub unsafe fn read(self, address: usize, to: *mut u8, len: usize) -> io::Result<()> {
        // SAFETY: the caller's contract is the same.
        unsafe { self.transfer(libc::process_vm_readv, address, to, len) }
    }

    /// # Safety
    /// `from` must be readable for `len` bytes, and the process must have exposed that range at `address`.
    pub unsafe fn write(self, address: usize, from: *const u8, len: usize) -> io::Result<()> {
        // SAFETY: the caller's contract is the same, and this call only reads `from`.
        unsafe { self.transfer(libc::process_vm_writev, address, from.cast_mut(), len) }
    }

    unsafe fn transfer(self, call: Transfer, address: usize, local: *mut u8, len: usize) -> io::Result<()> {
        let mut done = 0;
        // One call moves at most 2 GiB.
        while done < len {
            let rest = |start: usize| libc::iovec { iov_base: (start + done) as _, iov_len: len - done };
            // SAFETY: the caller vouches for the local range; the kernel checks the remote one.
            match unsafe { call(self.0, &rest(local as usize), 1, &rest(address), 1, 0) } {
                moved @ 1.. => done += moved as usize,
                _ => return Err(io::Error::last_os_error()),
            }
        }
        Ok(())
    }
}
