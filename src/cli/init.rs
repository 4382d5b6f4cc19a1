//! `poll init`

use super::print_line;
use crate::config::GlobalArgs;
use crate::util::text::{PathContext, escape_for_display};
use anyhow::{Result, bail};
use std::io::{ErrorKind, Write};
use std::path::Path;

const TEMPLATE: &str = include_str!("init.toml");

/// Creates the config and its job's directory. Never overwrites a file.
pub fn run(arguments: &GlobalArgs) -> Result<u8> {
    const HINT: &str = "run this in a writable directory, or name a file with --config";
    let path = arguments
        .config
        .as_deref()
        .unwrap_or(Path::new("poll.toml"));
    let mut file = match std::fs::File::create_new(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!(
                "{} already exists; edit it, or name another file with --config",
                escape_for_display(path)
            )
        }
        created => created.with_path_context("create", path, HINT)?,
    };
    // The template's job fails to start unless its directory exists.
    let inbox = path.with_file_name("inbox");
    let written = file
        .write_all(TEMPLATE.as_bytes())
        .with_path_context("write", path, HINT);
    let created = written
        .and_then(|()| std::fs::create_dir_all(&inbox).with_path_context("create", &inbox, HINT));
    if let Err(error) = created {
        let _ = std::fs::remove_file(path);
        return Err(error);
    }
    print_line(format_args!(
        "wrote {}, which watches {}; edit its job, then run `poll start`",
        escape_for_display(path),
        escape_for_display(&inbox)
    ));
    Ok(0)
}
