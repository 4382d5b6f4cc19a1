//! The account that a job's commands run as.
//!
//! Accounts come from `/etc/passwd`, or else from `getent`. libc's own lookup loads NSS modules,
//! which crashes a static binary.

use super::environment::Variable;
use crate::util::text::escape_for_display;
use anyhow::{Context, Result};
use std::path::PathBuf;
use std::process::{Command, Stdio};

/// An entry of the user database, resolved when the config is loaded.
#[derive(Clone, Debug, PartialEq)]
pub struct UserAccount {
    /// The login name.
    pub name: String,
    /// The user ID.
    pub uid: u32,
    /// The primary group ID.
    pub gid: u32,
    /// All group IDs, including `gid`.
    pub groups: Vec<u32>,
    /// The home directory, which need not exist.
    pub home: PathBuf,
}

impl UserAccount {
    /// Looks up the user `name` and its groups.
    pub fn from_name(name: &str) -> Result<Self> {
        let shown_name = escape_for_display(name);
        let mut account =
            find_account(name, |account| account.name == name).with_context(|| {
                format!("the user '{shown_name}' does not exist; name a login that `id` knows")
            })?;
        for group in list_group_ids(name) {
            if !account.groups.contains(&group) {
                account.groups.push(group);
            }
        }
        Ok(account)
    }

    /// Returns true if `/etc/passwd` has the user `name`.
    pub(super) fn is_local_name(name: &str) -> bool {
        parse_accounts(&read_database("/etc/passwd")).any(|account| account.name == name)
    }

    /// Returns the poller's own account, with `$HOME` as its home if that is a usable directory.
    /// A user ID without an entry, as containers have, is named by its number.
    pub(super) fn from_current_process() -> Self {
        let uid = rustix::process::geteuid().as_raw();
        let gid = rustix::process::getegid().as_raw();
        let (name, database_home) =
            match find_account(&uid.to_string(), |account| account.uid == uid) {
                Some(account) => (account.name, account.home),
                None => (uid.to_string(), PathBuf::from("/")),
            };
        let home = std::env::var_os("HOME")
            .map(PathBuf::from)
            .filter(|home| home.is_absolute() && home.join(".").is_dir())
            .unwrap_or(database_home);
        Self {
            name,
            uid,
            gid,
            groups: vec![gid],
            home,
        }
    }

    /// Returns true if the poller runs as this user.
    pub(super) fn is_current(&self) -> bool {
        self.uid == rustix::process::geteuid().as_raw()
    }

    /// Returns `HOME`, `USER` and `LOGNAME`.
    pub(super) fn list_variables(&self) -> [Variable; 3] {
        [
            ("HOME".into(), self.home.clone().into()),
            ("USER".into(), self.name.clone().into()),
            ("LOGNAME".into(), self.name.clone().into()),
        ]
    }
}

/// A file that cannot be read has no entries.
fn read_database(path: &str) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}

/// Returns the output of a lookup program, or `None` if it is missing or fails.
fn run_lookup(program: &str, arguments: &[&str]) -> Option<String> {
    let output = Command::new(program)
        .args(arguments)
        .stdin(Stdio::null())
        .output()
        .ok()?;
    output
        .status
        .success()
        .then(|| String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Parses lines in the format of passwd(5). Each account has only its primary group.
fn parse_accounts(text: &str) -> impl Iterator<Item = UserAccount> {
    text.lines().filter_map(|line| {
        let [name, _, uid, gid, _, home, _] = line.split(':').collect::<Vec<_>>()[..] else {
            return None;
        };
        let gid = gid.parse().ok()?;
        Some(UserAccount {
            name: name.to_owned(),
            uid: uid.parse().ok()?,
            gid,
            groups: vec![gid],
            home: home.into(),
        })
    })
}

/// `key` is the name or the user ID that `is_match` accepts.
fn find_account(key: &str, is_match: impl Fn(&UserAccount) -> bool) -> Option<UserAccount> {
    if let Some(account) = parse_accounts(&read_database("/etc/passwd")).find(&is_match) {
        return Some(account);
    }
    parse_accounts(&run_lookup("getent", &["passwd", "--", key])?).find(is_match)
}

/// Returns the groups of the user `name`: those that `id` knows or, without it, those in
/// `/etc/group`.
fn list_group_ids(name: &str) -> Vec<u32> {
    if let Some(output) = run_lookup("id", &["-G", "--", name]) {
        return output
            .split_whitespace()
            .filter_map(|id| id.parse().ok())
            .collect();
    }
    let mut ids = Vec::new();
    for line in read_database("/etc/group").lines() {
        if let [_, _, id, members] = line.split(':').collect::<Vec<_>>()[..]
            && members.split(',').any(|member| member == name)
        {
            ids.extend(id.parse::<u32>());
        }
    }
    ids
}
