//! Tests with several ranks, under plain `cargo test` or nextest.
//!
//! A job starts the test binary again, once for each rank, to run just the current test. So the code that comes
//! before a job runs in every rank too, and must reach the same jobs in the same order. A rank skips the test's
//! earlier jobs, and exits at the end of its own. Start jobs from the test's own thread, whose name says which
//! test it is.
//!
//! The words in `FARSIDE_TEST_WRAPPER`, such as `valgrind -q`, are put before the command of every rank.
//!
//! When another launcher starts the test binary with `--exact NAME`, the test's first job joins that launcher's
//! job. Its `FARSIDE_` variables then apply only where the environment has none, and nothing is checked but
//! each rank's own result.

use std::{
    cell::Cell,
    env,
    ffi::{OsStr, OsString},
    fmt,
    io::{self, Write},
    process::{self, Command, ExitStatus},
    thread,
    time::Duration,
};

use farside_windows::wording::Count;

use crate::{
    Error, ErrorKind, RankError, Result, Team,
    bootstrap::{self, Bootstrap},
    error::with_sources,
    job,
    launcher::{Job, Report},
    settings::{Settings, unknown},
};

/// Tells a rank which of its test's jobs it belongs to.
const JOB_NUMBER: &str = "FARSIDE_TEST_JOB";

thread_local! {
    static JOBS_SEEN: Cell<usize> = const { Cell::new(0) };
}

/// Runs `body` on each rank of a new job.
///
/// ```
/// farside::testing::run(2, |world| {
///     assert_eq!(world.size(), 2);
///     Ok(())
/// });
/// ```
///
/// # Panics
/// If a rank fails, with the output of all ranks.
#[track_caller]
pub fn run(ranks: usize, body: impl FnOnce(&Team) -> Result<()>) {
    TestJob::new(ranks).run(body);
}

/// Like [`run`], for a body with an error type of its own, as in [`try_launch`](crate::try_launch).
///
/// ```
/// farside::testing::try_run(2, |world| -> anyhow::Result<()> {
///     anyhow::ensure!(world.allreduce_value(1, farside::Op::Sum)? == 2, "a rank is missing");
///     Ok(())
/// });
/// ```
#[track_caller]
pub fn try_run<E: RankError<BOXED>, const BOXED: bool>(
    ranks: usize,
    body: impl FnOnce(&Team) -> Result<(), E>,
) {
    TestJob::new(ranks).try_run(body);
}

/// A job for a test to run, with more choices than [`run`] gives.
///
/// ```
/// use farside::{Symmetric, testing::TestJob};
///
/// // Every operation goes as a message, as it does between hosts without RDMA.
/// TestJob::new(2).env("FARSIDE_SHORTCUTS", "off").run(|world| {
///     let counter = Symmetric::<u64>::zeroed(world, 1)?;
///     counter.add(0, 0, 1)?;
///     counter.barrier()?;
///     assert_eq!(counter.load(0, 0)?, 2);
///     counter.barrier()
/// });
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct TestJob {
    ranks: usize,
    variables: Vec<(OsString, OsString)>,
    hosts: Option<Vec<usize>>,
    keep_going: bool,
    time_limit: Duration,
    wrapper: Vec<String>,
}

impl TestJob {
    /// A job of `ranks` processes on this host.
    pub fn new(ranks: usize) -> Self {
        let time_limit = Duration::from_secs(120);
        Self { ranks, variables: Vec::new(), hosts: None, keep_going: false, time_limit, wrapper: Vec::new() }
    }

    /// Sets an environment variable in every rank.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.variables.push((name.as_ref().to_owned(), value.as_ref().to_owned()));
        self
    }

    /// Pretends that rank `r` runs on host `hosts[r]`. Ranks on different hosts share no memory.
    ///
    /// # Panics
    /// Unless there is one entry for each rank.
    #[track_caller]
    pub fn hosts(mut self, hosts: &[usize]) -> Self {
        assert_eq!(hosts.len(), self.ranks, "`hosts` needs one entry for each rank");
        self.hosts = Some(hosts.to_vec());
        self
    }

    /// Turns the race checker on, as `FARSIDE_CHECK=races` does. A race then fails the job, and so the test.
    ///
    /// ```
    /// # use farside::{Symmetric, testing::TestJob};
    /// let both_put = |world: &farside::Team| {
    ///     let window = Symmetric::<u8>::zeroed(world, 1)?;
    ///     window.put(0, 0, &[1])?;
    ///     window.barrier()
    /// };
    /// TestJob::new(2).check_races().run_and_check(both_put, |outcome| {
    ///     assert!(outcome.failure().is_some() && outcome.output().contains("farside: data race"));
    /// });
    /// ```
    pub fn check_races(self) -> Self {
        self.env("FARSIDE_CHECK", "races")
    }

    /// Lets the other ranks run on when one fails.
    pub fn keep_going(mut self) -> Self {
        self.keep_going = true;
        self
    }

    /// Kills the job and fails the test after this long. The default is two minutes.
    pub fn time_limit(mut self, limit: Duration) -> Self {
        self.time_limit = limit;
        self
    }

    /// Starts each rank through a command, such as `["valgrind", "-q"]`.
    pub fn wrapper(mut self, command: &[&str]) -> Self {
        self.wrapper = command.iter().map(|&word| word.to_owned()).collect();
        self
    }

    /// Runs `body` on each rank.
    ///
    /// # Panics
    /// If a rank fails, with the output of all ranks.
    #[track_caller]
    pub fn run(self, body: impl FnOnce(&Team) -> Result<()>) {
        self.try_run(body);
    }

    /// Like [`run`](Self::run), for a body with an error type of its own.
    #[track_caller]
    pub fn try_run<E: RankError<BOXED>, const BOXED: bool>(self, body: impl FnOnce(&Team) -> Result<(), E>) {
        // The panic is outside the closure, so that it names the caller's line.
        let mut report = None;
        self.try_run_and_check(body, |outcome| match outcome.failure() {
            Some(_) => report = Some(outcome.to_string()),
            None => print!("{}", outcome.output()),
        });
        if let Some(report) = report {
            panic!("{report}");
        }
    }

    /// Runs `body` on each rank, and leaves it to `check` to judge how the job ended.
    ///
    /// # Panics
    /// If the job cannot be started, or outlasts its time limit.
    #[track_caller]
    pub fn run_and_check(self, body: impl FnOnce(&Team) -> Result<()>, check: impl FnOnce(&Outcome)) {
        self.try_run_and_check(body, check);
    }

    /// Like [`run_and_check`](Self::run_and_check), for a body with an error type of its own.
    #[track_caller]
    pub fn try_run_and_check<E: RankError<BOXED>, const BOXED: bool>(
        self,
        body: impl FnOnce(&Team) -> Result<(), E>,
        check: impl FnOnce(&Outcome),
    ) {
        let describe = |error: E| Error::other(with_sources(error.as_error()));
        self.execute(|bootstrap, settings| job::run_rank(bootstrap, settings, body).map_err(describe), check);
    }

    /// In the test's own process, runs the job and calls `check`. In one of its ranks, calls `rank` and exits.
    #[track_caller]
    fn execute(
        self,
        rank: impl FnOnce(Bootstrap<'static>, Settings) -> Result<()>,
        check: impl FnOnce(&Outcome),
    ) {
        let number = JOBS_SEEN.replace(JOBS_SEEN.get() + 1).to_string();
        let joined = match env::var(JOB_NUMBER) {
            Ok(wanted) if wanted != number => return,
            Ok(_) => self.join().transpose().or(Some(Err(Error::new(ErrorKind::Launch, "no job to join")))),
            Err(_) if env::args_os().any(|argument| argument == "--exact") => self.join().transpose(),
            Err(_) => None,
        };
        if let Some(joined) = joined {
            exit_with(joined.and_then(|(bootstrap, settings)| rank(bootstrap, settings)));
        }
        let outcome = match self.launch(&number) {
            Ok(report) => Outcome::new(report, self),
            Err(error) => panic!("{error}"),
        };
        assert!(outcome.failure().is_none_or(|error| error.kind() != ErrorKind::Timeout), "{outcome}");
        assert!(
            outcome.failure().is_some() || outcome.entered,
            "no rank reached job {number} of this test, which must start the same jobs each time it runs, from \
             its own thread\n{outcome}"
        );
        check(&outcome);
    }

    fn join(&self) -> Result<Option<(Bootstrap<'static>, Settings)>> {
        if !bootstrap::launcher_present() {
            return Ok(None);
        }
        unknown::warn_once();
        let defaults = self.variables.iter().filter(|(name, _)| env::var_os(name).is_none()).cloned();
        let settings = Settings::from_variables(defaults.chain(env::vars_os()))?;
        match bootstrap::detect(&settings)? {
            Some(bootstrap) if bootstrap.size() != self.ranks => {
                let message =
                    format!("this test needs {}, and has {}", Count(self.ranks, "rank"), bootstrap.size());
                Err(Error::new(ErrorKind::Launch, message))
            }
            joined => Ok(joined.map(|bootstrap| (bootstrap, settings))),
        }
    }

    fn launch(&self, number: &str) -> Result<Report> {
        let outer = env::var("FARSIDE_TEST_WRAPPER").unwrap_or_default();
        let mut words: Vec<OsString> = outer.split_whitespace().map(OsString::from).collect();
        words.extend(self.wrapper.iter().map(OsString::from));
        words.push(env::current_exe().map_err(|cause| Error::system("find the test binary", cause))?.into());
        match thread::current().name() {
            // A documentation test, or a test without the standard harness.
            Some("main") => words.extend(env::args_os().skip(1)),
            Some(test) => {
                words.extend(
                    ["--exact", test, "--include-ignored", "--nocapture", "--quiet"].map(OsString::from),
                );
                // With more threads the harness waits on a timer, which keeps deadlock detection from being certain.
                words.push("--test-threads=1".into());
            }
            None => {
                return Err(Error::new(ErrorKind::Launch, "start a test's job from the test's own thread"));
            }
        }
        let command = |rank: usize| {
            let mut command = Command::new(&words[0]);
            command.args(&words[1..]).envs(self.variables.iter().cloned()).env(JOB_NUMBER, number);
            command.envs(self.hosts.as_ref().map(|hosts| ("FARSIDE_HOST", format!("host{}", hosts[rank]))));
            command
        };
        let &Self { ranks, keep_going, time_limit, .. } = self;
        // Tests run side by side, and binding would put the same ranks of all on the same cores.
        Job {
            ranks,
            command: &command,
            bind: false,
            keep_going,
            captured: true,
            time_limit: Some(time_limit),
        }
        .run()
    }
}

fn exit_with(result: Result<()>) -> ! {
    let _ = io::stdout().flush();
    if let Err(error) = &result {
        let _ = io::stderr().write_all(format!("error: {error}\n").as_bytes());
    }
    process::exit(result.is_err().into())
}

/// How a test's job ended. It prints as the failure, the job's description, and each rank's output.
pub struct Outcome {
    job: TestJob,
    statuses: Vec<ExitStatus>,
    failure: Option<Error>,
    entered: bool,
    output: String,
    rank_outputs: Vec<String>,
}

impl Outcome {
    fn new(report: Report, job: TestJob) -> Self {
        let mut output = String::new();
        let mut rank_outputs = vec![String::new(); job.ranks];
        for (rank, bytes) in &report.output {
            let text = String::from_utf8_lossy(bytes);
            // The test harness prints this line in every rank.
            for line in text.lines().filter(|line| !matches!(*line, "" | "running 1 test")) {
                output.extend([line, "\n"]);
                rank_outputs[*rank].extend([line, "\n"]);
            }
        }
        let failure = report.failure.map(|failure| failure.error);
        Self { job, statuses: report.statuses, failure, entered: report.joined, output, rank_outputs }
    }

    /// The job's first failure, as `farside run` would report it.
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// How each rank's process ended.
    pub fn statuses(&self) -> &[ExitStatus] {
        &self.statuses
    }

    /// The lines that the ranks wrote to standard output and standard error, without the empty ones.
    pub fn output(&self) -> &str {
        &self.output
    }

    /// One rank's part of [`output`](Self::output). Empty for a rank that the job does not have.
    pub fn output_of(&self, rank: usize) -> &str {
        self.rank_outputs.get(rank).map_or("", String::as_str)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.failure {
            Some(error) => writeln!(f, "{error}")?,
            None => writeln!(f, "every rank succeeded")?,
        }
        writeln!(f, "{:?}", self.job)?;
        for (rank, (status, output)) in self.statuses.iter().zip(&self.rank_outputs).enumerate() {
            write!(f, "---- rank {rank} ({status})\n{output}")?;
        }
        Ok(())
    }
}

impl fmt::Debug for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod handler_fuzz;
#[cfg(test)]
mod inlined_path;
#[cfg(test)]
mod tests;
