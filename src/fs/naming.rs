//! Numbered names, which keep a move from overwriting: `report.csv`, `report.1.csv` and so on.

use super::dir::NAME_MAX;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

/// A longer suffix is part of the stem.
const MAX_EXTENSION_BYTES: usize = 32;

/// Returns `name` with `number` before its extension, shortened to fit. Number 0 is `name` itself.
pub fn format_numbered_name(name: &OsStr, number: u64) -> OsString {
    if number == 0 {
        return name.to_owned();
    }
    let name = name.as_bytes();
    let dot_index = name
        .iter()
        .rposition(|&byte| byte == b'.')
        .filter(|&index| index > 0 && name.len() - index <= MAX_EXTENSION_BYTES);
    let (stem, extension) = name.split_at(dot_index.unwrap_or(name.len()));
    let infix = format!(".{number}");
    let mut stem_length = stem.len().min(NAME_MAX - infix.len() - extension.len());
    if let Ok(text) = str::from_utf8(stem) {
        stem_length = text.floor_char_boundary(stem_length);
    }
    OsString::from_vec([&stem[..stem_length], infix.as_bytes(), extension].concat())
}

/// Returns a number for which `is_taken` is false: the lowest, if the taken ones are contiguous
/// from 0. Calls `is_taken` a logarithmic number of times.
pub fn find_free_number(mut is_taken: impl FnMut(u64) -> io::Result<bool>) -> io::Result<u64> {
    if !is_taken(0)? {
        return Ok(0);
    }
    let mut free = 1_u64;
    while is_taken(free)? {
        free = free.checked_mul(2).ok_or(io::ErrorKind::AlreadyExists)?;
    }
    let mut taken = free / 2;
    while free - taken > 1 {
        let middle = taken.midpoint(free);
        if is_taken(middle)? {
            taken = middle;
        } else {
            free = middle;
        }
    }
    Ok(free)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn number_precedes_the_extension_and_the_name_fits() {
        assert_eq!(format_numbered_name("a.csv".as_ref(), 0), "a.csv");
        assert_eq!(format_numbered_name("a.csv".as_ref(), 2), "a.2.csv");
        assert_eq!(format_numbered_name(".profile".as_ref(), 1), ".profile.1");
        let long_name = format!("{}x.csv", "é".repeat(125));
        let expected = format!("{}.10.csv", "é".repeat(124));
        assert_eq!(format_numbered_name(long_name.as_ref(), 10), *expected);
    }

    #[test]
    fn free_number_follows_the_taken_ones() {
        for taken_count in 0..70 {
            let number = find_free_number(|number| Ok(number < taken_count)).unwrap();
            assert_eq!(number, taken_count);
        }
        assert!(find_free_number(|_| Ok(true)).is_err());
    }
}
