//! `farside doctor`: what a job would find on this host, or under a launcher on all of its hosts.

mod devices;
mod finding;
#[cfg(feature = "cuda")]
mod gpus;
mod host;
mod trial;

use std::io::{self, Write};
use std::process::{Command, ExitCode};
use std::time::Duration;

pub use finding::DoctorReport;
pub(crate) use finding::Finding;

use farside_windows::wording::Count;

use crate::bootstrap::{self, Bootstrap, codec};
use crate::settings::{Settings, Transport};
use crate::transport::verbs;
use crate::{Error, Result, Team, job, launcher};

const TIME_LIMIT: Duration = Duration::from_secs(60);

/// Implements `farside doctor`, or with `is_trial` one rank of a job that it starts. The command passes `to_json` for
/// `--json`, since the library must not link `serde_json`. Not part of the library's API.
#[doc(hidden)]
pub fn doctor_command(to_json: Option<fn(&DoctorReport) -> Result<String>>, is_trial: bool) -> ExitCode {
    let (mut findings, mut reports) = (Vec::new(), true);
    match Settings::from_variables(std::env::vars_os()) {
        Err(error) => findings.push(Finding::problem(
            "settings",
            error.to_string(),
            "Correct the variable, or unset it",
        )),
        Ok(mut settings) => {
            settings.timeout.get_or_insert(TIME_LIMIT);
            match bootstrap::detect(&settings) {
                Ok(None) => examine_alone(&settings, &mut findings),
                Ok(Some(bootstrap)) => {
                    reports = bootstrap.rank() == 0;
                    examine_job(bootstrap, settings, is_trial, &mut findings);
                }
                Err(error) => {
                    findings.push(Finding::problem(
                        "launcher",
                        error.to_string(),
                        "docs/cluster.md has each launcher's flags",
                    ));
                    findings.extend(host::findings(&settings));
                }
            }
        }
    }
    let has_problem = findings.iter().any(Finding::is_problem);
    let text = match (is_trial, to_json) {
        (true, _) => codec::to_text(&findings).map(|word| word + "\n"),
        (false, Some(to_json)) => to_json(&DoctorReport::new(findings)),
        (false, None) => Ok(DoctorReport::new(findings).to_text()),
    };
    let printed = !reports || text.is_ok_and(|text| io::stdout().write_all(text.as_bytes()).is_ok());
    // A launcher may end the job at the first failure, so only the rank that has printed the report fails.
    ExitCode::from(u8::from(!printed || (reports && has_problem)))
}

/// Tries each transport in a job of two ranks.
fn examine_alone(settings: &Settings, findings: &mut Vec<Finding>) {
    let remedy = "To test the paths between hosts, run `farside doctor` under srun, mpiexec or torchrun";
    findings.push(Finding::note("launcher", "none started this process", remedy));
    findings.extend(host::findings(settings));
    for &transport in &settings.transports {
        if transport == Transport::Verbs && !verbs::diagnostics::has_active_port() {
            if settings.transports == [transport] {
                let detail = "FARSIDE_TRANSPORTS allows only verbs, and this host has no working port";
                findings.push(Finding::problem("transports", detail, "Add shm and tcp to it"));
            }
            continue;
        }
        for finding in start_trial(transport).unwrap_or_else(|error| vec![failed(transport, &error)]) {
            if !findings.contains(&finding) {
                findings.push(finding);
            }
        }
    }
}

fn start_trial(transport: Transport) -> Result<Vec<Finding>> {
    let program =
        std::env::current_exe().map_err(|cause| Error::system("find this program's file", cause))?;
    let command = |_| {
        let mut command = Command::new(&program);
        command.args(["doctor", "--trial"]).env("FARSIDE_TRANSPORTS", transport.to_string());
        command
    };
    let time_limit = Some(2 * TIME_LIMIT);
    let report = launcher::Job {
        ranks: 2,
        command: &command,
        bind: false,
        keep_going: true,
        captured: true,
        time_limit,
    }
    .run()?;
    let output =
        Vec::from_iter(report.output.into_iter().filter(|piece| piece.0 == 0).flat_map(|piece| piece.1));
    // The rank's warnings are among these lines, and do not decode.
    let mut findings: Vec<Finding> =
        String::from_utf8_lossy(&output).lines().find_map(codec::from_text).unwrap_or_default();
    if !findings.iter().any(Finding::is_problem) {
        findings.extend(report.failure.map(|failure| failed(transport, &failure.error)));
    }
    Ok(findings)
}

fn failed(transport: Transport, error: &Error) -> Finding {
    let remedy = format!("Remove the cause, or leave {transport} out of FARSIDE_TRANSPORTS");
    Finding::problem(&format!("transfer over {transport}"), error.to_string(), remedy)
}

/// Leaves the findings of all hosts on rank 0.
fn examine_job(bootstrap: Bootstrap<'_>, settings: Settings, is_trial: bool, findings: &mut Vec<Finding>) {
    let launcher = bootstrap.launcher();
    let examine = |world: &Team, findings: &mut Vec<Finding>| {
        if !is_trial && world.rank() == 0 {
            findings.push(Finding::good(
                "launcher",
                format!("{launcher} started {}", Count(world.size(), "rank")),
            ));
            findings.extend(host::findings(&world.worker().settings));
        }
        let (leaders, neighbour) = trial::survey(world)?;
        if leaders[1..].contains(&world.rank()) {
            findings.extend(host::findings(&world.worker().settings));
        }
        findings.extend(trial::run(world, &leaders, neighbour)?);
        gather(world, &leaders[1..], findings)
    };
    // A rank that fails tells rank 0 why, and one that has finished keeps serving its window.
    if let Err(error) = job::run_rank(bootstrap, settings, |world| examine(world, findings)) {
        let remedy = "Check FARSIDE_TRANSPORTS, FARSIDE_INTERFACE and the firewall, and run the doctor alone on each host";
        findings.push(Finding::problem("job", error.to_string(), remedy));
    }
}

fn gather(world: &Team, senders: &[usize], findings: &mut Vec<Finding>) -> Result<()> {
    if senders.contains(&world.rank()) {
        return world.send(0, 0, &codec::to_bytes(findings)?);
    }
    for &sender in senders.iter().filter(|_| world.rank() == 0) {
        let mut bytes = vec![0u8; world.probe(sender, 0)?.bytes];
        world.receive(sender, 0, &mut bytes)?;
        let garbled = |cause| Error::other(format!("cannot decode rank {sender}'s findings: {cause}"));
        findings.extend(postcard::from_bytes::<Vec<Finding>>(&bytes).map_err(garbled)?);
    }
    Ok(())
}
