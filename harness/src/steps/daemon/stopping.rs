//! The subject's `stop` command.

use std::time::Duration;

use cucumber::{then, when};
use nix::sys::signal::Signal;

use super::races::{spawn_observed, wait_for_observation};
use crate::check::{ensure, require, retry_within, wait_until};
use crate::kernel;
use crate::steps::processes::signal_daemon;
use crate::subject::CommandKey;
use crate::world::World;

/// How long the daemon stays suspended while `stop` runs.
const SUSPEND_DURATION: Duration = Duration::from_millis(300);

#[when("I stop the daemon")]
fn stop_daemon(world: &mut World) {
    world.run_subject_command(CommandKey::Stop);
}

#[then("stop ends it")]
fn assert_stop_ends_daemon(world: &mut World) {
    let pid = world.wait_for_daemon();
    let finished = world.run_subject_command(CommandKey::Stop);
    wait_until("the daemon to exit", || {
        require(kernel::is_gone(pid), || {
            format!("{}\n          {finished}", kernel::describe_process(pid))
        })
    });
}

/// A responsive daemon may exit before `stop` does even if `stop` does not wait. So the daemon is
/// suspended until `stop` has returned, resumed it, or waited for [`SUSPEND_DURATION`].
#[then("stop returns only once a slow daemon has gone")]
fn assert_stop_waits(world: &mut World) {
    let pid = world.wait_for_daemon();
    signal_daemon(world, Signal::SIGSTOP);
    let read_live_stat = move || kernel::try_read_stat(pid).filter(kernel::is_living);
    let stopper = spawn_observed(world, CommandKey::Stop, read_live_stat);
    let stopper_pid = stopper.0.get_pid();
    if retry_within(SUSPEND_DURATION, || {
        require(kernel::is_gone(stopper_pid), String::new)
    })
    .is_err()
    {
        kernel::try_send_signal(pid, Signal::SIGCONT);
    }
    let stat = wait_for_observation(world, CommandKey::Stop, stopper);
    let expected = "the daemon to have exited when `stop` returned";
    ensure(
        stat.is_none(),
        expected,
        kernel::ProcessList(stat.as_slice()),
    );
}
