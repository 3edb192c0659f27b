//! Prints a job's failure once, although every rank that it affects prints it before exiting.
//!
//! Once a job is failing, a rank's standard error is held back from its error line on. The job ends within seconds,
//! and then the text that does not repeat the root cause is printed.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Arc,
        mpsc::{self, Receiver, Sender},
    },
    thread,
    time::{Duration, Instant},
};

use rustc_hash::FxHashMap;
use rustix::event::{EventfdFlags, eventfd};

use crate::{Error, Result};

/// If a rank prints more than this after its error, its text is forwarded unchanged.
const MAX_HELD: usize = 64 << 10;
/// A rank that fails before it joins reports nothing, so the job's first error line waits this long for an exit.
const EXIT_WAIT: Duration = Duration::from_secs(1);
const EXIT_POLL: Duration = Duration::from_millis(10);

/// The output thread's query whether the job is failing: the rank that printed an error, and where to reply.
type FailureQuery = (usize, Sender<bool>);

/// The filter that the output thread applies to the ranks' standard error.
pub(super) struct ErrorDedup {
    held: FxHashMap<usize, Vec<u8>>,
    first_error: Option<Instant>,
    queries: Sender<FailureQuery>,
    wakeup: Arc<OwnedFd>,
}

/// The queries that the supervisor answers. A rank reports its failure before it prints, but the output thread may
/// see the text before the supervisor has read the report.
pub(super) struct FailureQueries {
    queries: Receiver<FailureQuery>,
    wakeup: Arc<OwnedFd>,
}

pub(super) fn pair() -> Result<(ErrorDedup, FailureQueries)> {
    let wakeup = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
    let wakeup = Arc::new(wakeup.map_err(|cause| Error::system("make the launcher's descriptors", cause))?);
    let (sender, queries) = mpsc::channel();
    Ok((
        ErrorDedup { held: FxHashMap::default(), first_error: None, queries: sender, wakeup: wakeup.clone() },
        FailureQueries { queries, wakeup },
    ))
}

impl FailureQueries {
    /// A descriptor that is readable while a query waits.
    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.wakeup.as_fd()
    }

    pub(super) fn take(&self) -> Option<FailureQuery> {
        let _ = rustix::io::read(&self.wakeup, &mut [0; 8]);
        self.queries.try_recv().ok()
    }
}

impl ErrorDedup {
    /// Takes in lines of a rank's standard error, and returns what to pass on now.
    pub(super) fn filter(&mut self, rank: usize, mut lines: Vec<u8>) -> Vec<u8> {
        if let Some(mut held) = self.held.remove(&rank) {
            held.append(&mut lines);
            if held.len() > MAX_HELD {
                return held;
            }
            self.held.insert(rank, held);
        } else if let Some(start) = start_of_error(&lines).filter(|_| self.job_is_failing(rank)) {
            self.held.insert(rank, lines.split_off(start));
        }
        lines
    }

    fn job_is_failing(&mut self, rank: usize) -> bool {
        while !self.query_supervisor(rank) {
            if self.first_error.get_or_insert_with(Instant::now).elapsed() > EXIT_WAIT {
                return false;
            }
            thread::sleep(EXIT_POLL);
        }
        true
    }

    fn query_supervisor(&self, rank: usize) -> bool {
        let (reply, answer) = mpsc::channel();
        let _ = self.queries.send((rank, reply));
        let _ = rustix::io::write(&self.wakeup, &1u64.to_ne_bytes());
        // With no supervisor the job has ended, and holding the text delays it no further.
        answer.recv().unwrap_or(true)
    }

    /// The held text of `rank`, without its error prefix.
    pub(super) fn message_of(&self, rank: usize) -> Option<String> {
        Some(message_in(str::from_utf8(self.held.get(&rank)?).ok()?)?.trim_end().to_owned())
    }

    /// Each rank's held text, without the errors that repeat one of `reported` or another rank's.
    pub(super) fn release(self, reported: &[String]) -> Vec<(usize, Vec<u8>)> {
        let mut reported = Vec::from_iter(reported.iter().map(|text| cause_in(text).to_owned()));
        let without_duplicate = |(rank, mut held): (usize, Vec<u8>)| {
            let text = held.utf8_chunks().next().map_or("", |chunk| chunk.valid());
            match reported
                .iter()
                .find_map(|cause| length_of_duplicate(text, cause))
                .or_else(|| length_of_consequence(text, &reported))
            {
                Some(length) => drop(held.drain(..length)),
                None => {
                    reported.extend(message_in(text).map(|message| cause_in(message.trim_end()).to_owned()))
                }
            }
            (rank, held)
        };
        // An error that quotes another is the longer one. The shortest goes first, so that the original is kept.
        let mut held = Vec::from_iter(self.held);
        held.sort_unstable_by_key(|(rank, text)| (text.iter().position(|&byte| byte == b'\n'), *rank));
        held.into_iter().map(without_duplicate).collect()
    }
}

fn start_of_error(lines: &[u8]) -> Option<usize> {
    let mut start = 0;
    for line in lines.split_inclusive(|&byte| byte == b'\n') {
        if message_in(&String::from_utf8_lossy(line)).is_some() {
            return Some(start);
        }
        start += line.len();
    }
    None
}

/// The text after the error prefix of Rust's `main` or of the MPI library's fatal handler, if `text` has one.
fn message_in(text: &str) -> Option<&str> {
    text.strip_prefix("Error: ").or_else(|| {
        let fatal = text.strip_prefix("farside: ")?;
        // Until MPI_Init has succeeded, the library does not know its rank.
        if fatal.starts_with("MPI_") || fatal.starts_with("the program called MPI_") {
            Some(fatal)
        } else {
            after_rank(fatal)?.strip_prefix(": ")
        }
    })
}

/// The message without its leading "rank N was waiting for ...".
fn cause_in(message: &str) -> &str {
    let call = message.split_once(": ").filter(|(call, _)| call.starts_with("MPI_"));
    let wait = after_rank(call.map_or(message, |(_, rest)| rest))
        .and_then(|rest| rest.strip_prefix(" was waiting for ")?.split_once(": "));
    wait.map_or(message, |(_, cause)| cause)
}

fn after_rank(text: &str) -> Option<&str> {
    Some(text.strip_prefix("rank ")?.trim_start_matches(|letter: char| letter.is_ascii_digit()))
}

/// The length of the error at the start of `text`, if it ends with `cause`.
fn length_of_duplicate(text: &str, cause: &str) -> Option<usize> {
    let length = text.split_inclusive('\n').take(cause.split('\n').count()).map(str::len).sum();
    text[..length].ends_with(&format!(": {cause}\n")).then_some(length)
}

/// The length of the first line of `text`, if that adds nothing to `reported`. Such a line says only that a peer's
/// connection has closed, or repeats an error of a wait or of MPI_Init with other rank numbers.
fn length_of_consequence(text: &str, reported: &[String]) -> Option<usize> {
    let line = text.split_inclusive('\n').next()?;
    let message = message_in(line)?.trim_end();
    let cause = cause_in(message);
    let words = |text: &str| text.replace(|letter: char| letter.is_ascii_digit(), "");
    let is_repeated = (cause != message || message.starts_with("MPI_Init"))
        && reported.iter().any(|reported| words(reported) == words(cause));
    let names_a_loss =
        message.split(": ").any(|part| part.starts_with("rank ") && part.ends_with(" is gone"));
    (is_repeated || names_a_loss && !reported.is_empty()).then_some(line.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is shown of the texts that the ranks of an ended job have printed.
    fn shown(texts: &[&str], cause: &str) -> String {
        let mut dedup = pair().unwrap().0;
        let filter = |(rank, text): (usize, &&str)| dedup.filter(rank, text.as_bytes().to_vec());
        let mut shown = Vec::from_iter(texts.iter().enumerate().flat_map(filter));
        shown.extend(dedup.release(&[cause.to_owned()]).into_iter().flat_map(|(_, text)| text));
        String::from_utf8(shown).unwrap()
    }

    #[test]
    fn only_repetitions_are_left_out() {
        let texts = [
            "before\nError: rank 0 was waiting for fence: rank 1 failed: no\ninput\nafter\n",
            "Error: no\ninput\n",
            "farside: rank 2: MPI_Barrier: rank 3 failed: disk full\n",
            "Error: disk full\n",
            "farside: rank 4 0.1 INFO rank 3 failed: disk full\n",
        ];
        assert_eq!(shown(&texts, "no\ninput"), format!("before\n{}{}after\n", texts[4], texts[3]));
    }

    #[test]
    fn errors_of_mpi_init_and_closed_connections_add_nothing() {
        let texts = [
            "farside: MPI_Init: rank 0 has no port\n",
            "farside: MPI_Init: rank 11 has no port\n",
            "farside: rank 2: MPI_Barrier: rank 2 was waiting for barrier: rank 0 on node7 is gone: reset\n",
            "farside: MPI_Init: rank 3 has no memory\n",
        ];
        assert_eq!(shown(&texts, "MPI_Init: rank 0 has no port"), texts[3]);
    }

    #[test]
    fn a_deadlock_is_one_cause_whatever_each_rank_was_waiting_for() {
        let other = ["Error: rank 11 was waiting for barrier: this is a deadlock: so\n"];
        assert_eq!(shown(&other, "MPI_Recv: rank 0 was waiting for a message: this is a deadlock: so"), "");
        assert_eq!(shown(&other, "rank 0 was waiting for fence: this is a deadlock: so"), "");
    }
}
