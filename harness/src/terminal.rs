//! An interactive bash on a real pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::process::Command;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use rexpect::process::PtyProcess;

use crate::check::wait_until;
use crate::kernel;

const PROMPT: &str = " ready> ";

#[derive(Debug)]
pub struct Terminal {
    master: File,
    screen: Vec<u8>,
    pub shell_pid: i32,
}

impl Terminal {
    pub fn open(mut bash: Command) -> Self {
        bash.args([
            "--norc",
            "--noprofile",
            "--noediting",
            "+o",
            "history",
            "-i",
        ]);
        bash.env("PS1", format!("\\n$?{PROMPT}"))
            .env("TERM", "xterm");
        let process = PtyProcess::new(bash).expect("a pseudo-terminal");
        let master = process
            .get_file_handle()
            .and_then(|file| Ok(file.try_clone()?));
        let master = master.expect("a spare descriptor");
        // The hang-up happens only when the last master descriptor closes. rexpect keeps one that later
        // commands would inherit, and kills the shell before closing it, so that one is closed here.
        std::mem::forget(process);
        for (fd, target) in kernel::list_descriptors(kernel::get_own_pid()) {
            if target.ends_with("ptmx") && fd != master.as_raw_fd() {
                nix::unistd::close(fd).expect("an open descriptor");
            }
        }
        fcntl(&master, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).expect("an open descriptor");
        let mut terminal = Self {
            master,
            screen: Vec::new(),
            shell_pid: 0,
        };
        terminal.wait_for_prompt();
        let session = nix::sys::termios::tcgetsid(&terminal.master);
        terminal.shell_pid = session.expect("the shell controls the terminal").as_raw();
        terminal
    }

    /// Returns the output since the last line was typed.
    pub fn read_screen(&mut self) -> String {
        // Ends with `WouldBlock` once it has read what there is.
        let _ = self.master.read_to_end(&mut self.screen);
        String::from_utf8_lossy(&self.screen).replace("\r\n", "\n")
    }

    pub fn send_keys(&mut self, keys: &[u8]) {
        self.master.write_all(keys).expect("the terminal is open");
    }

    pub fn type_line(&mut self, line: &str) {
        self.read_screen();
        self.screen.clear();
        self.send_keys(format!("{line}\n").as_bytes());
    }

    /// Returns the exit code and the output of the line typed last.
    pub fn wait_for_prompt(&mut self) -> (i32, String) {
        wait_until("the shell's prompt", || {
            let screen = self.read_screen();
            let result = screen.split_once(PROMPT).and_then(|(before, _)| {
                let (output, code) = before.rsplit_once('\n')?;
                Some((code.parse().ok()?, output.to_owned()))
            });
            result.ok_or(format!("{screen:?}"))
        })
    }

    /// Closes the master side, as a closed window or a lost ssh connection does.
    pub fn hang_up(self) {
        drop(self.master);
        kernel::wait_until_gone(self.shell_pid);
    }
}
