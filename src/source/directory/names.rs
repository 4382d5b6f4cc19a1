//! The names that are skipped unless `--all-files` is given. Arguments are in lower case, except
//! where stated.

/// The suffix of the control file that aria2 keeps beside an unfinished download.
pub const ARIA2_SUFFIX: &str = ".aria2";

const IN_TRANSIT_SUFFIXES: [&str; 14] = [
    ".tmp",
    ".part",
    ".partial",
    ".filepart",
    ".crdownload",
    ".download",
    ".incomplete",
    ".!qb",
    ".!ut",
    ".!bt",
    ".opdownload",
    ".ytdl",
    "._copying_",
    ARIA2_SUFFIX,
];

const SYSTEM_NAMES: [&str; 7] = [
    "@eadir",
    "#recycle",
    "$recycle.bin",
    "system volume information",
    "lost+found",
    "thumbs.db",
    "desktop.ini",
];

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Matches `a.mp4.part-frag7`, and `a.f137.mp4` and `a.temp.mp4`, which are merged or renamed.
fn is_yt_dlp_intermediate(name: &str) -> bool {
    const MEDIA_EXTENSIONS: [&str; 7] = ["mp4", "webm", "mkv", "m4a", "mp3", "opus", "ogg"];
    let Some((stem, extension)) = name.rsplit_once('.') else {
        return false;
    };
    if extension.strip_prefix("part-frag").is_some_and(is_number) {
        return true;
    }
    let is_format_id = |tag: &str| tag.len() == 4 && tag.strip_prefix('f').is_some_and(is_number);
    let is_intermediate = |(_, tag)| tag == "temp" || is_format_id(tag);
    MEDIA_EXTENSIONS.contains(&extension) && stem.rsplit_once('.').is_some_and(is_intermediate)
}

fn is_in_transit(name: &str) -> bool {
    IN_TRANSIT_SUFFIXES
        .iter()
        .any(|suffix| name.ends_with(suffix))
        || name == "_temporary"
        || name.starts_with("~utorrentpartfile_")
        || is_yt_dlp_intermediate(name)
}

/// Returns true for the name of a hidden file, an editor's or system's file, or a transfer.
pub fn is_skipped_name(name: &str) -> bool {
    name.starts_with('.')
        || name.starts_with("~$")
        || name.ends_with('~')
        || name.len() > 1 && name.starts_with('#') && name.ends_with('#')
        || SYSTEM_NAMES.contains(&name)
        || is_in_transit(name)
}

/// Returns true if `name`, in its original case, shows that a tree is incomplete. Hidden and
/// system files do not, because they stay.
pub fn is_temporary_in_tree(name: &str) -> bool {
    // rsync writes to `.NAME.XXXXXX`. A word such as `.env.sample` is not a random suffix.
    let is_random = |suffix: &str| {
        suffix.len() == 6
            && suffix.bytes().all(|byte| byte.is_ascii_alphanumeric())
            && !suffix.bytes().all(|byte| byte.is_ascii_lowercase())
    };
    let hidden_parts = name
        .strip_prefix('.')
        .and_then(|rest| rest.rsplit_once('.'));
    hidden_parts.is_some_and(|(_, suffix)| is_random(suffix))
        || name == ".~tmp~"
        || is_in_transit(&name.to_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn similar_names_are_not_skipped() {
        for name in [
            "a.f1.mp4",
            "a.f137.csv",
            "temp.mp4",
            "a.part-frag",
            "#",
            "party",
        ] {
            assert!(!is_skipped_name(name), "{name}");
        }
    }

    #[test]
    fn only_transfers_make_a_tree_incomplete() {
        for name in [
            ".a.dcm.Xk3pQz",
            "a.PART",
            "a.f251.webm",
            "_temporary",
            ".~tmp~",
        ] {
            assert!(is_temporary_in_tree(name), "{name}");
        }
        for name in [".DS_Store", "Thumbs.db", ".env.sample", "notes~", ".git"] {
            assert!(!is_temporary_in_tree(name), "{name}");
        }
    }
}
