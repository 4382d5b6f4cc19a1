//! Derives a job's name from its crontab line: the program that it runs, and a hash.
//!
//! Names appear in the heartbeat, which other users can read, so they include no argument that
//! could be a secret.

use super::line::Entry;
use super::parser::{Crontab, ScheduledEntry};
use crate::config::Job;
use crate::config::schedule::CronArg;
use crate::util::text::escape_for_display;
use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};
use std::collections::{HashMap, HashSet};

const MAX_LABEL_LENGTH: usize = 40;
/// Commands that only guard or prepare the real one.
const GUARD_COMMANDS: [&str; 14] = [
    "cd", "test", "[", "[[", "command", "which", "sleep", "export", "set", "umask", "ulimit", ".",
    "source", "fi",
];
/// Keywords and programs that are followed by the real command.
const COMMAND_PREFIXES: [&str; 15] = [
    "if", "then", "else", "elif", "do", "!", "{", "exec", "env", "nice", "ionice", "nohup",
    "timeout", "flock", "chronic",
];
const INTERPRETERS: [&str; 7] = ["sh", "bash", "python", "perl", "ruby", "php", "node"];

/// Assigns a unique name to each entry.
pub struct NameRegistry {
    used_names: HashSet<String>,
    /// The hashes of the schedules of each derived name. Entries that are commented out count, so
    /// that commenting out one entry does not rename another.
    schedules_by_name: HashMap<String, HashSet<u16>>,
    /// The number of entries so far with each command and schedule.
    repeat_counts: HashMap<String, usize>,
}

impl NameRegistry {
    /// Prepares to name the entries of `crontabs`. The names of `jobs` are taken.
    pub fn new(jobs: &[Job], crontabs: &[Crontab]) -> Self {
        let mut schedules_by_name = HashMap::<_, HashSet<_>>::new();
        let mut add_entry = |syntax: &Entry, schedule: &CronArg| {
            let schedules = schedules_by_name.entry(derive_name(syntax)).or_default();
            schedules.insert(hash_schedule(schedule));
        };
        for crontab in crontabs {
            for entry in crontab
                .entries
                .iter()
                .filter(|entry| entry.given_name.is_none())
            {
                add_entry(&entry.syntax, &entry.schedule);
            }
            for (syntax, schedule) in &crontab.commented_entries {
                add_entry(syntax, schedule);
            }
        }
        Self {
            used_names: jobs.iter().map(|job| job.name.clone()).collect(),
            schedules_by_name,
            repeat_counts: HashMap::new(),
        }
    }

    /// Returns the given name of `entry`, or a derived one. Fails if it is taken.
    pub fn assign_name(&mut self, entry: &ScheduledEntry) -> Result<String> {
        let name = match &entry.given_name {
            Some(name) => name.clone(),
            None => self.derive_unique_name(entry),
        };
        ensure!(
            self.used_names.insert(name.clone()),
            "a second job is named '{}'; give each job its own name",
            escape_for_display(&name)
        );
        Ok(name)
    }

    /// A command with several schedules gets a hash of each. Identical entries are numbered.
    fn derive_unique_name(&mut self, entry: &ScheduledEntry) -> String {
        let mut name = derive_name(&entry.syntax);
        if self.schedules_by_name[&name].len() > 1 {
            name = format!("{name}-{:04x}", hash_schedule(&entry.schedule));
        }
        let count = self.repeat_counts.entry(name.clone()).or_default();
        *count += 1;
        match *count {
            1 => name,
            _ => format!("{name}-{count}"),
        }
    }
}

fn hash_schedule(schedule: &CronArg) -> u16 {
    let digest = Sha256::digest(match schedule {
        CronArg::Times(cron) => cron.get_normalized_text(),
        CronArg::Reboot => "@reboot",
    });
    u16::from_be_bytes([digest[0], digest[1]])
}

/// Returns a hash of everything in `entry` but its schedule.
pub fn hash_entry(entry: &Entry) -> u32 {
    let mut hasher = Sha256::new();
    for part in [
        entry.user.unwrap_or_default(),
        entry.command.trim_end(),
        entry.stdin.as_deref().unwrap_or_default(),
    ] {
        hasher.update(part);
        hasher.update([0]);
    }
    let digest = hasher.finalize();
    u32::from_be_bytes([0, digest[0], digest[1], digest[2]])
}

/// Returns a name such as `backup.sh-3fa2c1`.
fn derive_name(entry: &Entry) -> String {
    let command = strip_substitutions(&entry.command);
    let program = command
        .split([';', '&', '|', '(', ')'])
        .find_map(find_program)
        .unwrap_or_default();
    let label: String = get_file_name(program)
        .chars()
        .filter(|c| c.is_ascii_alphanumeric() || "._-".contains(*c))
        .skip_while(|c| !c.is_ascii_alphanumeric())
        .take(MAX_LABEL_LENGTH)
        .collect();
    let label = if label.is_empty() { "cron" } else { &label };
    format!("{label}-{:06x}", hash_entry(entry))
}

/// Removes the content of each `$(...)`, whose commands only compute an argument.
fn strip_substitutions(command: &str) -> String {
    let mut stripped = String::new();
    let mut depth = 0_usize;
    for character in command.chars() {
        match character {
            '(' if depth > 0 || stripped.ends_with('$') => depth += 1,
            ')' if depth > 0 => depth -= 1,
            _ if depth == 0 => stripped.push(character),
            _ => {}
        }
    }
    stripped
}

fn get_file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Returns the program or script that `simple_command` runs, or `None` if it is only a guard.
fn find_program(simple_command: &str) -> Option<&str> {
    let words = shlex::split(simple_command);
    // An unbalanced quote, or a quoted blank, makes word boundaries unreliable.
    let has_plain_words =
        words.is_some_and(|words| words.len() == simple_command.split_whitespace().count());
    let mut words = simple_command.split_whitespace();
    let program = words.find(|word| {
        let is_operand = word.starts_with(|c: char| c.is_ascii_digit() || "-<>".contains(c))
            || word.ends_with(".lock");
        let is_assignment = word.contains('=') && has_plain_words;
        !is_operand && !is_assignment && !COMMAND_PREFIXES.contains(&get_file_name(word))
    })?;
    if program.contains('=') || GUARD_COMMANDS.contains(&program) {
        return None;
    }
    let unversioned_name =
        get_file_name(program).trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    match words.next() {
        Some(script)
            if INTERPRETERS.contains(&unversioned_name) && !script.starts_with(['-', '<', '>']) =>
        {
            Some(script)
        }
        _ => Some(program),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn derive_from_command(command: &str) -> String {
        derive_name(&Entry {
            schedule_fields: Vec::new(),
            user: None,
            mails_only_failures: false,
            command: command.into(),
            stdin: None,
        })
    }

    #[test]
    fn the_label_is_the_program_that_does_the_work() {
        for (command, expected) in [
            ("/opt/backup.sh --all >/dev/null 2>&1", "backup.sh"),
            (
                "cd /srv && nice -n 10 python3.11 bin/report.py",
                "report.py",
            ),
            (
                "if [ -x /usr/sbin/rotate ]; then /usr/sbin/rotate; fi",
                "rotate",
            ),
            ("test -e /run/x || TOKEN=secret \"$HOME/sync\"", "sync"),
            ("TOKEN='a secret' sync", "cron"),
            ("flock -n /run/a.lock timeout 5m rsync -a a b", "rsync"),
            ("curl -u user:secret 'https://example.com/?a&b'", "curl"),
            ("sh -c 'secret'", "sh"),
            ("[ $(date +%d) -le $((7)) ] && check", "check"),
            ("cd /", "cron"),
        ] {
            let name = derive_from_command(command);
            assert_eq!(name.rsplit_once('-').unwrap().0, expected, "{command}");
        }
    }

    /// Stored history is keyed by the name. The value is from `printf '\0true\0\0' | sha256sum`.
    #[test]
    fn the_hash_is_fixed() {
        assert_eq!(derive_from_command("true "), "true-6867f3");
    }
}
