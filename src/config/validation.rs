//! Finds the keys of a job that contradict each other.

use super::directory::After;
use super::job::ExecutorKind;
use super::spec::JobSpec;

/// A combination of keys that is refused.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Conflict {
    /// The keys whose removal resolves the conflict. If exactly one of them comes from
    /// `[defaults]`, that default does not apply to the job.
    pub removable_keys: Vec<&'static str>,
    message: String,
}

/// A key and whether it is given.
type KeyPresence = (&'static str, bool);

/// Returns the first conflict between the keys of `spec`.
pub fn check_conflicts(spec: &JobSpec) -> Result<(), Conflict> {
    check_exclusive_keys(spec)?;
    check_dependent_keys(spec)?;
    // These list no removable key: ignoring such a default would run the command elsewhere, or
    // with more privileges, than the config says.
    let uses_slurm = spec.executor == Some(ExecutorKind::Slurm);
    let message = if spec.user.is_some() && spec.dir.is_some() {
        "user cannot be combined with dir, since root would move that user's files; run one poller per user"
    } else if spec.user.is_some() && uses_slurm {
        "user cannot be combined with executor = slurm; run one poller per user"
    } else if spec.worker && uses_slurm {
        "worker cannot be combined with executor = slurm; use batch to run several items in one Slurm job"
    } else {
        return Ok(());
    };
    Err(Conflict {
        removable_keys: Vec::new(),
        message: message.into(),
    })
}

fn check_exclusive_keys(spec: &JobSpec) -> Result<(), Conflict> {
    let dir = ("dir", spec.dir.is_some());
    let list_command = ("list-command", spec.list_command.is_some());
    let github = ("github", !spec.github.is_empty());
    let pairs: [[KeyPresence; 2]; _] = [
        [dir, list_command],
        [dir, github],
        [list_command, github],
        [
            ("interval", spec.interval.is_some()),
            ("cron", spec.cron.is_some()),
        ],
        [
            ("shell", spec.shell.is_some()),
            ("run", !spec.run.is_empty()),
        ],
        [("batch", spec.batch.is_some()), ("worker", spec.worker)],
        [
            ("directories", spec.directories),
            ("recursive", spec.recursive),
        ],
    ];
    for pair in pairs {
        if let [(first, true), (second, true)] = pair {
            let second_name = if second == "run" {
                "a command (run)"
            } else {
                second
            };
            return Err(Conflict {
                removable_keys: vec![first, second],
                message: format!("{first} and {second_name} are mutually exclusive; remove one"),
            });
        }
    }
    Ok(())
}

fn check_dependent_keys(spec: &JobSpec) -> Result<(), Conflict> {
    let has_source = spec.has_source();
    let after = spec.after.unwrap_or_default();
    let done_dir = ("done-dir", spec.done_dir.is_some());
    let failed_dir = ("failed-dir", spec.failed_dir.is_some());
    let retention = ("retention", spec.retention.is_some());
    let version_key = ("version-key", spec.version_key.is_some());
    require(
        ("dir", spec.dir.is_some()),
        &[
            ("include", !spec.include.is_empty()),
            ("exclude", !spec.exclude.is_empty()),
            ("recursive", spec.recursive),
            ("settle", spec.settle.is_some()),
            ("sidecar", !spec.sidecar.is_empty()),
            ("after", spec.after.is_some()),
            ("all-files", spec.all_files),
            ("directories", spec.directories),
            ("marker", spec.marker.is_some()),
            done_dir,
            failed_dir,
            retention,
        ],
    )?;
    require(
        ("after = move", after == After::Move),
        &[done_dir, retention],
    )?;
    require(
        ("after = move or delete", after != After::Keep),
        &[failed_dir],
    )?;
    require(
        ("list-command", spec.list_command.is_some()),
        &[
            ("key", spec.key.is_some()),
            ("list-timeout", spec.list_timeout.is_some()),
            version_key,
        ],
    )?;
    require(("key", spec.key.is_some()), &[version_key])?;
    require(
        ("github", !spec.github.is_empty()),
        &[
            ("label", spec.label.is_some()),
            ("authorized-user", !spec.authorized_user.is_empty()),
        ],
    )?;
    require(
        ("a source (dir, list-command or github)", has_source),
        &[
            ("parallel", spec.parallel.is_some_and(|count| count.0 > 1)),
            ("batch", spec.batch.is_some()),
            ("ordered", spec.ordered),
            ("skip-existing", spec.skip_existing),
        ],
    )?;
    require(
        ("cron", spec.cron.is_some()),
        &[("timezone", spec.timezone.is_some())],
    )?;
    require(
        ("cron", spec.cron.is_some() || !has_source),
        &[("catch-up", spec.catch_up.is_some())],
    )?;
    require(
        (
            "executor = slurm",
            spec.executor == Some(ExecutorKind::Slurm),
        ),
        &[("sbatch-arg", !spec.sbatch_arg.is_empty())],
    )
}

/// Fails if one of `dependent_keys` is given although `requirement` is not met.
fn require(
    (requirement, is_met): KeyPresence,
    dependent_keys: &[KeyPresence],
) -> Result<(), Conflict> {
    match dependent_keys.iter().find(|(_, is_given)| *is_given) {
        Some(&(key, _)) if !is_met => Err(Conflict {
            removable_keys: vec![key],
            message: format!("{key} applies only with {requirement}; add that, or remove {key}"),
        }),
        _ => Ok(()),
    }
}
