//! `daemon-check init`.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, bail};

use super::Mode;

const HEADER: &str = r#"# Tells daemon-check how to drive one daemon. Edit it, then run `daemon-check`.
#
# Every scenario gets an empty directory, $ROOT, and a free loopback port, $PORT. Commands are shell
# lines that run in $ROOT. $SUBJECT_DIR is the directory of this file, and $PID is the daemon's pid.
# Each optional key enables more scenarios; those that lack a key are reported as n/a.
name = "mydaemon"

# forking:    `start` detaches the daemon and returns
# foreground: `start` is the daemon, as under runit or systemd's Type=simple
# notify:     as foreground, with sd_notify(3) messages, as under Type=notify
# pid1:       as foreground, as the first process of a container
"#;

const FORKING_KEYS: &str = r#"start = 'mydaemon --detach --port "$PORT" --pidfile "$ROOT/my.pid" --log "$ROOT/my.log"'
pidfile = "my.pid"
# log = "my.log"
# stop = 'mydaemon stop --pidfile "$ROOT/my.pid"'
# status = 'mydaemon status --pidfile "$ROOT/my.pid"'   # exits 0 only while it runs
# reopen-log = 'kill -HUP "$PID"'                       # as in logrotate's postrotate
"#;

const FOREGROUND_KEYS: &str = "start = 'mydaemon --port \"$PORT\"'\n";

const OPTIONAL_KEYS: &str = r#"
# ready = 'curl -sf "http://127.0.0.1:$PORT/"'          # exits 0 only while it serves
# setup = 'mkdir data'                                  # runs before each scenario
# break-startup = 'rm my.conf'                          # makes the next start fail
# write-log = 'curl -s "http://127.0.0.1:$PORT/"'       # makes it log a line
# spawn-child = 'true'                                  # makes it start a long-lived child
# user = "nobody"                                       # the account to use when run by root
# timeout = "5s"                                        # the limit of each wait

# [files]
# "my.conf" = "listen 127.0.0.1:${PORT}"

# [env]
# PATH = "${SUBJECT_DIR}/build:${PATH}"
"#;

fn format_template(mode: Mode) -> String {
    let keys = if mode == Mode::Forking {
        FORKING_KEYS
    } else {
        FOREGROUND_KEYS
    };
    format!("{HEADER}mode = \"{mode}\"\n\n{keys}{OPTIONAL_KEYS}")
}

/// Writes a commented subject to `path`, which must not exist.
pub fn write_template(path: &Path, mode: Mode) -> anyhow::Result<()> {
    match File::create_new(path)
        .and_then(|mut file| file.write_all(format_template(mode).as_bytes()))
    {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!(
                "{} already exists; edit it, or name another file",
                path.display()
            )
        }
        result => result.with_context(|| format!("cannot write {}", path.display())),
    }
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;
    use crate::subject::{CommandKey, Subject};

    #[test]
    fn the_template_is_valid_with_and_without_its_optional_keys() {
        for &mode in Mode::value_variants() {
            let text = format_template(mode);
            assert_eq!(Subject::parse(&text, Path::new("s")).unwrap().mode, mode);
            let uncommented = HEADER.to_owned() + &text[HEADER.len()..].replace("\n# ", "\n");
            let subject = Subject::parse(&uncommented, Path::new("s")).unwrap();
            assert!(subject.get_command(CommandKey::Ready).is_some());
        }
    }
}
