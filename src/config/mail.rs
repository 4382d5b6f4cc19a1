//! The mail settings of a crontab line.

use anyhow::{Context, Result, ensure};
use std::path::PathBuf;

/// Searched for `sendmail` after `PATH`, which usually lacks them.
const SENDMAIL_DIRECTORIES: [&str; 2] = ["/usr/sbin", "/usr/lib"];

/// Where a run's output is mailed. No address starts with `-` or contains a control character.
#[derive(Clone, Debug, PartialEq)]
pub struct MailConfig {
    /// The addresses in `MAILTO`. Never empty.
    pub recipients: Vec<String>,
    /// `MAILFROM`, or else the name of the user that the command runs as.
    pub sender: String,
    /// The absolute path of the `sendmail` program.
    pub sendmail: PathBuf,
    /// Whether only the output of a failed run is mailed (`-n` before the command).
    pub is_failure_only: bool,
}

/// Splits `value`, of the variable `name`, at commas and blanks. Refuses an address that
/// `sendmail` could read as an option, a file or a program.
pub(super) fn parse_addresses(name: &str, value: &str) -> Result<Vec<String>> {
    let mut addresses = Vec::new();
    for address in value
        .split([',', ' ', '\t'])
        .filter(|address| !address.is_empty())
    {
        let is_valid = address.starts_with(|c: char| c.is_alphanumeric() || c == '_')
            && address
                .chars()
                .all(|c| c.is_alphanumeric() || "@!:%-._+='".contains(c));
        ensure!(
            is_valid,
            "{name} must hold only addresses such as root or ops@example.com, separated by commas"
        );
        addresses.push(address.to_owned());
    }
    Ok(addresses)
}

/// Returns the absolute path of `sendmail`.
pub(super) fn find_sendmail() -> Result<PathBuf> {
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&search_path)
        .chain(SENDMAIL_DIRECTORIES.map(PathBuf::from))
        .filter_map(|directory| std::path::absolute(directory.join("sendmail")).ok())
        .find(|path| {
            path.is_file() && rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok()
        })
        .context(
            "MAILTO is set, but there is no sendmail in PATH, /usr/sbin or /usr/lib; \
             install one, or set MAILTO=\"\" to keep the output in the log",
        )
}
