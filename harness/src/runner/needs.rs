//! What a case requires of the machine.

use std::process::Command;

use nix::unistd::{AccessFlags, access, geteuid};

use super::outcome::{Failure, Outcome};
use super::plan::Case;
use super::sandbox::Isolation;
use crate::subject::Mode;
use crate::world::get_search_path;

pub enum UnmetNeed {
    Program(String),
    Capability(&'static str),
}

/// Returns `None` if `case` can run on this machine.
pub fn find_unmet_need(case: &Case, isolation: Isolation) -> Option<UnmetNeed> {
    let scenario = &case.scenario;
    // Checked first, because the programs of such a scenario are installed only in the guest.
    if scenario.has_tag("guest") && std::env::var_os("DAEMON_CHECK_GUEST").is_none() {
        return Some(UnmetNeed::Capability(
            "it needs a disposable virtual machine",
        ));
    }
    let tagged = scenario
        .tags
        .iter()
        .filter_map(|tag| tag.strip_prefix("needs-"));
    let mut programs = tagged.chain(case.subject.needs.iter().map(String::as_str));
    if let Some(program) = programs.find(|program| !is_installed(program)) {
        return Some(UnmetNeed::Program(program.into()));
    }
    let needs_namespace = scenario.has_tag("namespace") || case.subject.mode == Mode::Pid1;
    let reason = if scenario.has_tag("root") && !geteuid().is_root() {
        "it needs root"
    } else if needs_namespace && isolation != Isolation::Namespace {
        "it needs a private namespace"
    } else if scenario.has_tag("loop-device") && !has_loop_device() {
        "it needs a loop device"
    } else if scenario.has_tag("slow") && case.timeout.as_secs() < 65 {
        "it waits a minute, which needs --timeout 65s"
    } else {
        return None;
    };
    Some(UnmetNeed::Capability(reason))
}

/// Returns the outcome of a case that cannot run on this machine, or `None` if it can.
pub fn check_needs(case: &Case, isolation: Isolation) -> Option<Outcome> {
    Some(match find_unmet_need(case, isolation)? {
        UnmetNeed::Capability(reason) => Outcome::Skipped(reason.into()),
        UnmetNeed::Program(program) => {
            let reason = format!("`{program}` is not installed");
            // CI must install every program; a skip there would hide a gap in coverage.
            match std::env::var("CI").as_deref() {
                Ok("true") => Outcome::Error(Failure::without_step(reason)),
                _ => Outcome::Skipped(reason),
            }
        }
    })
}

fn has_loop_device() -> bool {
    let output = Command::new("losetup").arg("--find").output();
    output.is_ok_and(|output| output.status.success())
}

/// `python3:MODULE` names a module of the system's Python.
fn is_installed(program: &str) -> bool {
    if let Some(module) = program.strip_prefix("python3:") {
        let output = Command::new("/usr/bin/python3")
            .args(["-c", &format!("import {module}")])
            .output();
        return output.is_ok_and(|output| output.status.success());
    }
    std::env::split_paths(&get_search_path())
        .any(|directory| access(&directory.join(program), AccessFlags::X_OK).is_ok())
}
