//! The checkout that a `cargo test` binary runs in.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

/// A project whose own test binary runs the scenarios.
#[derive(Debug)]
pub struct Project {
    /// The checkout, exported to commands as `$REPO`. It contains `features/` and `tests/subjects/`.
    pub directory: PathBuf,
    /// The subject files to use without `--subject`, relative to `directory`. The first runs
    /// everything in `features/`; the others run only the built-in scenarios.
    pub subjects: Vec<PathBuf>,
    /// Executables to put first on the `PATH` of every scenario.
    pub programs: Vec<PathBuf>,
}

static PROJECT: OnceLock<Project> = OnceLock::new();

pub(crate) fn set_project(project: Project) {
    PROJECT.get_or_init(|| project);
}

/// Returns `None` in the stand-alone command.
pub(crate) fn get_project() -> Option<&'static Project> {
    PROJECT.get()
}

pub(crate) fn get_programs() -> &'static [PathBuf] {
    get_project().map_or(&[], |project| &project.programs)
}

/// Resolves `relative_path` in the checkout, or in the working directory if there is no project.
pub(crate) fn resolve_in_project(relative_path: impl AsRef<Path>) -> PathBuf {
    get_project()
        .map_or(Path::new(""), |project| &project.directory)
        .join(relative_path)
}
