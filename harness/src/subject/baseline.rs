//! The `[expected-failures]` table of a subject.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;

use anyhow::{Context, bail};
use serde::Deserialize;
use toml_edit::DocumentMut;

use super::Subject;

const TABLE_NAME: &str = "expected-failures";

/// Why a scenario is known to fail.
#[derive(Clone, Debug, Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "expected a reason as a string, or { reason = \"...\", intermittent = true }"
)]
pub enum ExpectedFailure {
    Reason(String),
    Detailed {
        reason: String,
        /// The daemon has a race that it sometimes wins, so a pass does not fail the run.
        #[serde(default)]
        intermittent: bool,
    },
}

impl ExpectedFailure {
    pub fn get_reason(&self) -> &str {
        let (Self::Reason(reason) | Self::Detailed { reason, .. }) = self;
        reason
    }

    pub fn is_intermittent(&self) -> bool {
        matches!(
            self,
            Self::Detailed {
                intermittent: true,
                ..
            }
        )
    }
}

/// Fails if a key of the subject's table is not in `titles`.
pub fn validate_titles(subject: &Subject, titles: &BTreeSet<&str>) -> anyhow::Result<()> {
    let mut keys = subject.expected_failures.keys();
    let Some(unknown) = keys.find(|key| !titles.contains(key.as_str())) else {
        return Ok(());
    };
    let get_distance = |title: &str| strsim::levenshtein(title, unknown);
    let hint = match titles.iter().min_by_key(|title| get_distance(title)) {
        Some(title) if get_distance(title) <= title.len() / 3 => format!("did you mean {title:?}?"),
        _ => "correct or delete the entry, or pass the --features directory that defines it".into(),
    };
    let (path, mode) = (subject.path.display(), subject.mode);
    bail!(
        "{path}: [{TABLE_NAME}] names {unknown:?}, which is not a scenario of mode {mode}; {hint}"
    )
}

/// Changes to the table. Entries that it does not name are kept, with their comments.
#[derive(Default)]
pub struct BaselineUpdate {
    /// Titles with their reasons.
    pub added: Vec<(String, String)>,
    pub removed: Vec<String>,
}

impl BaselineUpdate {
    /// Replaces the subject file atomically.
    pub fn write_to(&self, subject: &Subject) -> anyhow::Result<()> {
        let replace_file = || {
            let path = subject.path.canonicalize()?;
            let text = self.apply_to_text(&fs::read_to_string(&path)?)?;
            let mut file = tempfile::NamedTempFile::new_in(&subject.directory)?;
            file.write_all(text.as_bytes())?;
            file.as_file()
                .set_permissions(path.metadata()?.permissions())?;
            file.as_file().sync_all()?;
            anyhow::Ok(file.persist(path).map(drop)?)
        };
        replace_file().with_context(|| format!("cannot update {}", subject.path.display()))
    }

    fn apply_to_text(&self, text: &str) -> anyhow::Result<String> {
        let mut document: DocumentMut = text.parse()?;
        if !document.contains_key(TABLE_NAME) {
            // Comments at the end of the file must stay above the new table's header.
            document = format!("{}\n\n[{TABLE_NAME}]\n", text.trim_end()).parse()?;
        }
        let table = document[TABLE_NAME]
            .as_table_like_mut()
            .with_context(|| format!("`{TABLE_NAME}` is not a table"))?;
        for title in &self.removed {
            table.remove(title);
        }
        for (title, reason) in &self.added {
            table.insert(title, toml_edit::value(reason));
        }
        let updated = document.to_string();
        if text.contains("\r\n") {
            return Ok(updated.replace("\r\n", "\n").replace('\n', "\r\n"));
        }
        Ok(updated)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_update() -> BaselineUpdate {
        BaselineUpdate {
            added: vec![("New one".into(), "why".into())],
            removed: vec!["Old one".into()],
        }
    }

    #[test]
    fn other_entries_and_comments_are_kept() {
        let text =
            "# top\n[expected-failures]\n'Old one' = 'a'\n# note\nKept = 'b'\n\n[env]\nA = 'b'\n";
        let expected = "# top\n[expected-failures]\n# note\nKept = 'b'\n\"New one\" = \"why\"\n\n[env]\nA = 'b'\n";
        assert_eq!(create_update().apply_to_text(text).unwrap(), expected);
    }

    #[test]
    fn a_new_table_follows_trailing_comments_and_keeps_crlf() {
        let expected = "a = 1\r\n# b = 2\r\n\r\n[expected-failures]\r\n\"New one\" = \"why\"\r\n";
        assert_eq!(
            create_update().apply_to_text("a = 1\r\n# b = 2").unwrap(),
            expected
        );
    }
}
