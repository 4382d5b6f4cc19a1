//! The selection of jobs by `--job`.

use crate::ledger::StoredJob;
use crate::model::JobId;
use crate::util::text::escape_for_display;
use std::collections::HashMap;

/// Describes a job of the config that `start --job` left out.
pub const UNSELECTED_JOB: &str = "configured but not running, because `start --job` left it out";

/// A name given with `--job` that no job has.
#[derive(Debug, thiserror::Error)]
#[error("no job is called '{name}'; {hint}")]
pub struct UnknownJob {
    name: String,
    hint: String,
}

/// Fails for the first of `names` that is not among `known_names`.
pub fn check_job_names<'a>(
    names: &[String],
    known_names: impl Iterator<Item = &'a str>,
) -> Result<(), UnknownJob> {
    let mut known_names: Vec<_> = known_names.collect();
    let Some(name) = names
        .iter()
        .find(|name| !known_names.contains(&name.as_str()))
    else {
        return Ok(());
    };
    known_names.sort_unstable();
    known_names.dedup();
    let hint = match known_names[..] {
        [] => "no poller has run in this state root".to_owned(),
        _ => format!("the jobs are: {}", known_names.join(", ")),
    };
    Err(UnknownJob {
        name: escape_for_display(name),
        hint: escape_for_display(hint),
    })
}

/// Returns, by id, the `jobs` that have one of `names`, or all of them if `names` is empty.
pub fn select_stored_jobs<'a>(
    jobs: &'a [StoredJob],
    names: &[String],
) -> Result<HashMap<JobId, &'a StoredJob>, UnknownJob> {
    check_job_names(names, jobs.iter().map(|job| job.name.as_str()))?;
    let selected = jobs
        .iter()
        .filter(|job| names.is_empty() || names.contains(&job.name));
    Ok(selected.map(|job| (job.id, job)).collect())
}
