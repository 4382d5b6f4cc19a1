//! Steps that know `poll` itself.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use cucumber::{given, then, when};
use serde_json::{Value, json};

use daemon_check::check::{ensure, wait_until};
use daemon_check::kernel;
use daemon_check::{World, read_text};

const HEARTBEAT: &str = ".poll/poll-status.json";

#[given(regex = r#"^a poll\.toml whose job runs `(.*)` on each file in "([^"]+)"$"#)]
fn write_directory_job(world: &mut World, script: String, directory: String) {
    std::fs::create_dir_all(world.resolve_path(&directory)).expect("the root is writable");
    let job = format!("name = 'notes'\ndir = '{directory}'\nsettle = '0s'\nshell = '''{script}'''");
    world.write_file("poll.toml", format!("[[job]]\n{job}\n"));
}

#[then("the poller is the background command")]
fn assert_in_foreground(world: &mut World) {
    let (pid, launched) = (
        world.wait_for_daemon(),
        world.background.last().expect("a command").get_pid(),
    );
    ensure(
        pid == launched,
        format!("pid {launched}"),
        kernel::describe_process(pid),
    );
}

fn wait_for_heartbeat(world: &mut World, expected: &str, is_expected: impl Fn(&Value) -> bool) {
    let pid = world.wait_for_daemon();
    wait_until(expected, || {
        let text = read_text(&world.resolve_path(HEARTBEAT)).map_err(|error| error.to_string())?;
        let heartbeat: Value = serde_json::from_str(&text).expect("a heartbeat is always whole");
        (heartbeat["pid"] == pid && is_expected(&heartbeat))
            .then_some(())
            .ok_or(text)
    });
}

#[given("the poller has finished a cycle")]
fn wait_for_cycle(world: &mut World) {
    wait_for_heartbeat(world, "a heartbeat with a cycle", |heartbeat| {
        heartbeat["lastCycleAt"].is_string()
    });
}

#[when("the poller has noticed that it must stop")]
fn wait_for_stopping(world: &mut World) {
    wait_for_heartbeat(world, "a heartbeat with `stopping`", |heartbeat| {
        heartbeat["stopping"] == true
    });
}

#[given(regex = r"^a heartbeat that says pid (\d+) has just finished a cycle of (\d+) items$")]
fn forge_heartbeat(world: &mut World, pid: i32, items: u32) {
    let mut heartbeat: Value =
        serde_json::from_str(&world.read_file(HEARTBEAT)).expect("a real one");
    heartbeat["pid"] = json!(pid);
    heartbeat["lastCycleAt"] = json!(jiff::Timestamp::now().strftime("%FT%TZ").to_string());
    heartbeat["lastCycle"] = json!({
        "itemsSeen": items, "spawns": items, "commentsForwarded": 0, "closures": 0,
        "failures": 0, "errors": 0, "interrupted": false,
    });
    world.write_file(HEARTBEAT, heartbeat.to_string());
}

#[then(regex = r#"^the state root holds exactly the paths in "([^"]+)"$"#)]
fn assert_root_matches_manual(world: &mut World, page: String) {
    let manual = world.read_file(format!("{}/{page}", world.env["REPO"]));
    let table = manual
        .lines()
        .skip_while(|line| !line.starts_with("| Path in the root"))
        .skip(2);
    let rows = table.take_while(|row| row.starts_with('|'));
    let listed: BTreeSet<&str> = rows.filter_map(|row| row.split('`').nth(1)).collect();
    let find = r"find .poll -name work -printf '%P/\n' -prune -o ! -type d -printf '%P\n'";
    let found = world.run_successfully(find).get_stdout();
    let found: BTreeSet<&str> = found.lines().collect();
    ensure(found == listed, format!("{listed:?}"), format!("{found:?}"));
}

#[derive(Default)]
struct Lease(Option<File>);

/// A write lease makes `open` wait, as a dead mount would, for 45 seconds or until it is dropped.
#[given(regex = r#"^a file "([^"]+)" that hangs whoever opens it$"#)]
#[allow(unsafe_code)]
fn take_lease(world: &mut World, path: String) {
    // The kernel asks the holder to release the lease with SIGIO, whose default action ends the process.
    signal_hook::flag::register(libc::SIGIO, Arc::default()).expect("SIGIO can be caught");
    if !world.resolve_path(&path).exists() {
        world.write_file(&path, "");
    }
    let file = File::open(world.resolve_path(path)).expect("our own file");
    // SAFETY: the descriptor is open, and F_SETLEASE takes a plain integer.
    let result = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_WRLCK) };
    assert_eq!(result, 0, "no lease: {}", std::io::Error::last_os_error());
    world.get_state::<Lease>().0 = Some(file);
}

#[when("the file stops hanging")]
fn drop_lease(world: &mut World) {
    world.get_state::<Lease>().0.take().expect("no file hangs");
}
