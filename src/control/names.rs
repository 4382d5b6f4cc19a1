//! Matches items against the names on a command line.

use crate::model::Item;
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::Path;

/// The names that a user gave. Each may be an item's name, title, id, file name or current path.
pub struct ItemNames {
    /// For each spelling, the indexes of the names that have it.
    spellings: HashMap<OsString, Vec<usize>>,
    /// Whether a name may be a title, which is costly to format for each item.
    has_titles: bool,
}

impl ItemNames {
    /// Resolves the relative paths among `names` against the working directory.
    pub fn new(names: &[OsString]) -> Self {
        let mut spellings = HashMap::<_, Vec<_>>::new();
        for (index, name) in names.iter().enumerate() {
            if name.as_encoded_bytes().contains(&b'/')
                && let Ok(path) = std::path::absolute(name)
            {
                spellings.entry(path.into()).or_default().push(index);
            }
            if !name.is_empty() {
                spellings.entry(name.clone()).or_default().push(index);
            }
        }
        let is_title = |name: &OsString| name.to_string_lossy().contains(['\\', '(']);
        Self {
            spellings,
            has_titles: names.iter().any(is_title),
        }
    }

    /// Returns the indexes of the names that match `item`, without duplicates.
    pub fn match_item(&self, item: &Item) -> Vec<usize> {
        let title = self.has_titles.then(|| item.format_title());
        let path = item.get_path();
        let aliases = [
            Some(item.name.as_os_str()),
            Some(OsStr::new(&item.id)),
            path.map(Path::as_os_str),
            path.and_then(Path::file_name),
            title.as_deref().map(OsStr::new),
        ];
        self.match_aliases(aliases.into_iter().flatten())
    }

    /// Returns the indexes of the names that equal one of `aliases`, without duplicates.
    pub fn match_aliases<'a>(&self, aliases: impl IntoIterator<Item = &'a OsStr>) -> Vec<usize> {
        let matches = aliases
            .into_iter()
            .filter_map(|alias| self.spellings.get(alias));
        let mut indexes: Vec<_> = matches.flatten().copied().collect();
        indexes.sort_unstable();
        indexes.dedup();
        indexes
    }
}
