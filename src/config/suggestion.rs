//! Spelling suggestions for unknown names.

/// Returns the candidate nearest to `word`, if it differs by at most one edit per four characters.
/// Letter case is ignored, and `_` equals `-`.
pub fn find_close_match<'a>(
    word: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let word = word.to_lowercase().replace('_', "-");
    let max_distance = (word.chars().count() / 4).clamp(1, 3);
    candidates
        .into_iter()
        .map(|candidate| (strsim::osa_distance(&word, candidate), candidate))
        .filter(|(distance, _)| *distance <= max_distance)
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, candidate)| candidate)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_close_spelling_is_suggested() {
        let keys = ["interval", "settle", "dir", "item-timeout", "name", "label"];
        for (word, expected) in [
            ("intervall", Some("interval")),
            ("setle", Some("settle")),
            ("dri", Some("dir")),
            ("Item_Timeout", Some("item-timeout")),
            ("nice", None),
            ("level", None),
            ("internal-id", None),
            ("", None),
        ] {
            assert_eq!(find_close_match(word, keys), expected, "{word}");
        }
    }
}
