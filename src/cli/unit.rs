//! `poll unit`. The escaping follows systemd.syntax(7) and "Command lines" in systemd.service(5).

use super::{print_line, to_usage_error};
use crate::config::{Config, GlobalArgs, JobSpec};
use crate::util::text::escape_for_display;
use anyhow::{Context, Result, ensure};
use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

const EXAMPLES: &str = "Examples:
  poll unit | sudo tee /etc/systemd/system/poll.service
  poll unit --user > ~/.config/systemd/user/poll.service";

/// Assumed for a job without `item-timeout`, because no limit could block a shutdown forever.
const DEFAULT_ITEM_TIMEOUT: Duration = Duration::from_hours(1);
/// Added to `TimeoutStopSec`, for killing commands and finalizing their items.
const FINALIZE_TIMEOUT: Duration = Duration::from_secs(30);
/// `Description` names at most this many jobs.
const MAX_DESCRIBED_JOBS: usize = 10;

/// Arguments of `poll unit`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Unit {
    /// For `systemctl --user`
    #[arg(long)]
    user: bool,
}

impl Unit {
    /// Prints the unit, and returns the exit code.
    pub fn run(self, global_args: &GlobalArgs) -> Result<u8> {
        let config = Config::load(global_args, &JobSpec::default()).map_err(to_usage_error)?;
        let program = format_program()?;
        let arguments = format_arguments(global_args, &config)?;
        let directory = std::env::current_dir().context("cannot find the working directory")?;
        // `WorkingDirectory` takes no quotes; a final slash protects a final space or backslash.
        let directory = escape_specifiers(directory.join(""))?;
        let described_jobs = config.jobs.iter().take(MAX_DESCRIBED_JOBS);
        let job_names: Vec<_> = described_jobs.map(|job| job.name.as_str()).collect();
        let job_names = escape_specifiers(job_names.join(", "))?;
        let mut path_variable = OsString::from("PATH=");
        path_variable
            .push(std::env::var_os("PATH").unwrap_or("/usr/local/bin:/usr/bin:/bin".into()));
        let path_variable = quote_value(path_variable)?;
        let stop_seconds = get_stop_timeout(&config).as_secs();
        let mut dependencies = String::new();
        let mut user_line = String::new();
        let mut target = "default.target";
        if !self.user {
            dependencies +=
                "Wants=network-online.target\nAfter=network-online.target remote-fs.target\n";
            user_line = format!("User={}\n", escape_specifiers(get_user_name())?);
            target = "multi-user.target";
        }
        for path in list_required_paths(&config)? {
            dependencies += &format!("RequiresMountsFor={}\n", quote_value(path)?);
        }
        print_line(format_args!(
            "[Unit]
Description=poll ({job_names})
Documentation=man:poll(1)
{dependencies}
[Service]
Type=notify
{user_line}WorkingDirectory={directory}
Environment={path_variable}
ExecStart={program} start {arguments}
ExecReload={program} reload {arguments}
Restart=on-failure
RestartSec=5
# Exit 2 is an invalid config, which a restart does not fix.
RestartPreventExitStatus=2
WatchdogSec=180
# Only poll gets SIGTERM. It lets running items finish, for up to TimeoutStopSec.
KillMode=mixed
TimeoutStopSec={stop_seconds}
# A command that runs out of memory is one failed attempt.
OOMPolicy=continue

[Install]
WantedBy={target}"
        ));
        Ok(0)
    }
}

/// Returns the longest time that a graceful stop may take.
fn get_stop_timeout(config: &Config) -> Duration {
    let item_timeouts = config
        .jobs
        .iter()
        .map(|job| job.item_timeout.unwrap_or(DEFAULT_ITEM_TIMEOUT));
    let timeout = config.stop_timeout.or(item_timeouts.max());
    timeout.unwrap_or_default().saturating_add(FINALIZE_TIMEOUT)
}

/// Returns the resolved paths that must be mounted. A path requires the mounts of its ancestors,
/// so those are omitted.
fn list_required_paths(config: &Config) -> Result<Vec<PathBuf>> {
    let own_files = [
        &config.file,
        &config.paths.pidfile,
        &config.paths.status_file,
        &config.paths.logfile,
    ];
    let mut paths: Vec<_> = own_files.into_iter().flatten().collect();
    paths.push(&config.paths.root);
    for job in &config.jobs {
        paths.extend([&job.output.path, &job.working_directory]);
        paths.extend(&job.work_directory);
        if let Some(directory) = job.get_directory() {
            paths.extend([
                &directory.path,
                &directory.done.path,
                &directory.failed.path,
            ]);
        }
    }
    let mut sorted_paths = BTreeSet::new();
    for path in paths {
        sorted_paths.insert(resolve_symlinks(path)?);
    }
    let mut required_paths = Vec::<PathBuf>::new();
    for path in sorted_paths {
        required_paths.pop_if(|previous| path.starts_with(previous));
        required_paths.push(path);
    }
    Ok(required_paths)
}

/// Returns `path` as an absolute path without symlinks or `..`, which systemd neither follows nor
/// accepts. The path need not exist.
fn resolve_symlinks(path: &Path) -> Result<PathBuf> {
    let mut resolved = PathBuf::new();
    for component in std::path::absolute(Path::new(".").join(path))?.components() {
        if component == Component::ParentDir {
            resolved.pop();
        } else {
            resolved.push(component);
            resolved = resolved.canonicalize().unwrap_or(resolved);
        }
    }
    Ok(resolved)
}

fn format_program() -> Result<String> {
    let program = match find_invoked_path() {
        Some(path) => path,
        None => std::env::current_exe().context("cannot find poll's own path")?,
    };
    ensure!(
        !program.to_string_lossy().contains(['"', '\'', '\\']),
        "systemd cannot run {}: it has a quote or backslash; install it elsewhere",
        escape_for_display(&program)
    );
    quote_value(program)
}

/// Returns the absolute path by which this binary was invoked, without resolving symlinks, so that
/// the unit follows an upgrade that retargets one. Returns `None` if `argv[0]` names another file.
fn find_invoked_path() -> Option<PathBuf> {
    let get_identity = |path: &Path| {
        path.metadata()
            .ok()
            .map(|metadata| (metadata.dev(), metadata.ino()))
    };
    let own_identity = get_identity(Path::new("/proc/self/exe"))?;
    let name = std::env::args_os().next()?;
    let candidates = if name.as_encoded_bytes().contains(&b'/') {
        vec![PathBuf::from(name)]
    } else {
        let search_path = std::env::var_os("PATH")?;
        std::env::split_paths(&search_path)
            .map(|directory| directory.join(&name))
            .collect()
    };
    let path = candidates
        .iter()
        .find(|path| get_identity(path) == Some(own_identity))?;
    let path = std::path::absolute(path).ok()?;
    if path
        .components()
        .any(|component| component == Component::ParentDir)
    {
        return Some(
            resolve_symlinks(path.parent()?)
                .ok()?
                .join(path.file_name()?),
        );
    }
    Some(path)
}

/// Returns the config's path, and the settings that were given by a flag or a variable. The others
/// are read from the config at each start.
fn format_arguments(global_args: &GlobalArgs, config: &Config) -> Result<String> {
    let (settings, paths) = (&global_args.settings, &config.paths);
    let path_flags = [
        ("config", true, config.file.as_ref()),
        (
            "state-root",
            global_args.state_root.is_some(),
            Some(&paths.root),
        ),
        (
            "pidfile",
            settings.pidfile.is_some(),
            paths.pidfile.as_ref(),
        ),
        (
            "status-file",
            settings.status_file.is_some(),
            paths.status_file.as_ref(),
        ),
        (
            "logfile",
            settings.logfile.is_some(),
            paths.logfile.as_ref(),
        ),
    ];
    let mut arguments = Vec::new();
    for (flag, is_given, path) in path_flags {
        if is_given && let Some(path) = path {
            // systemd expands variables in arguments, and in no other setting.
            let value = quote_value(std::path::absolute(path)?)?.replace('$', "$$");
            arguments.push(format!("--{flag} {value}"));
        }
    }
    if let Some(is_enabled) = settings.event_log {
        arguments.push(format!("--event-log {is_enabled}"));
    }
    Ok(arguments.join(" "))
}

/// Runs `id`, because a static binary cannot load NSS modules. Falls back to the numeric uid.
fn get_user_name() -> String {
    if let Ok(output) = std::process::Command::new("id").arg("-un").output()
        && output.status.success()
        && let Ok(name) = String::from_utf8(output.stdout)
    {
        return name.trim().to_owned();
    }
    rustix::process::geteuid().as_raw().to_string()
}

/// Escapes `%`. Fails if a unit file cannot hold `value`.
fn escape_specifiers(value: impl AsRef<OsStr>) -> Result<String> {
    match value.as_ref().to_str() {
        Some(text) if !text.contains(char::is_control) => Ok(text.replace('%', "%%")),
        _ => anyhow::bail!(
            "a unit cannot hold {}: it has a control character or is not UTF-8; rename it",
            escape_for_display(&value)
        ),
    }
}

fn quote_value(value: impl AsRef<OsStr>) -> Result<String> {
    let escaped = escape_specifiers(value)?
        .replace('\\', r"\\")
        .replace('"', "\\\"");
    Ok(format!("\"{escaped}\""))
}
