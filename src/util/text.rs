//! Formatting for display: escaping of untrusted bytes, durations, and one-line errors.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

/// Returns `bytes` as one line, with control characters, bidirectional overrides and invalid
/// UTF-8 escaped. The function is idempotent.
pub fn escape(bytes: &[u8]) -> String {
    let mut escaped = Vec::with_capacity(bytes.len());
    append_escaped(&mut escaped, bytes);
    String::from_utf8_lossy_owned(escaped)
}

/// Appends the result of [`escape`] to `buffer`.
pub fn append_escaped(buffer: &mut Vec<u8>, bytes: &[u8]) {
    let (printable, rest) = bytes.split_at(count_printable_prefix(bytes));
    buffer.extend_from_slice(printable);
    for chunk in rest.utf8_chunks() {
        let text = chunk.valid();
        let mut copied_length = 0;
        for (index, character) in text.char_indices() {
            let is_layout_control =
                matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            if character.is_control() || is_layout_control {
                buffer.extend_from_slice(&text.as_bytes()[copied_length..index]);
                buffer.extend(character.escape_default().map(|ascii| ascii as u8));
                copied_length = index + character.len_utf8();
            }
        }
        buffer.extend_from_slice(&text.as_bytes()[copied_length..]);
        for byte in chunk.invalid() {
            let _ = write!(buffer, "\\x{byte:02x}");
        }
    }
}

/// Returns the number of leading bytes in `0x20..=0x7e`, testing eight bytes at a time.
pub fn count_printable_prefix(bytes: &[u8]) -> usize {
    const LOW_BITS: u64 = u64::from_ne_bytes([0x01; 8]);
    const HIGH_BITS: u64 = u64::from_ne_bytes([0x80; 8]);
    let (words, tail) = bytes.as_chunks::<8>();
    for (index, word) in words.iter().enumerate() {
        let word = u64::from_le_bytes(*word);
        // The subtraction sets the high bit of a byte below 0x20 or equal to 0xff, and the
        // addition that of a byte in 0x7f..=0xfe. Carries only affect bytes after the first match.
        let matches =
            (word.wrapping_sub(LOW_BITS * 0x20) | word.wrapping_add(LOW_BITS)) & HIGH_BITS;
        if matches != 0 {
            return index * 8 + matches.trailing_zeros() as usize / 8;
        }
    }
    let tail_length = tail.iter().take_while(|byte| matches!(byte, 0x20..=0x7e));
    words.len() * 8 + tail_length.count()
}

/// Applies [`escape`] to a name or path.
pub fn escape_for_display(name: impl AsRef<OsStr>) -> String {
    escape(name.as_ref().as_bytes())
}

/// Formats `error` and its causes as one escaped line.
pub fn format_error_chain(error: &anyhow::Error) -> String {
    escape_for_display(format!("{error:#}"))
}

/// Formats `duration` in its largest whole unit: `2m`.
pub fn format_duration_short(duration: Duration) -> String {
    match duration.as_secs() {
        s @ ..60 => format!("{s}s"),
        s @ ..3600 => format!("{}m", s / 60),
        s @ ..86400 => format!("{}h", s / 3600),
        s => format!("{}d", s / 86400),
    }
}

/// Formats `duration` in the syntax of the flags: `60s`, `500ms`, `1h30m`.
pub fn format_duration(duration: Duration) -> String {
    if duration.subsec_nanos() == 0 && duration.as_secs() < 120 {
        return format!("{}s", duration.as_secs());
    }
    humantime::format_duration(duration)
        .to_string()
        .replace(' ', "")
}

/// Formats `error` without the `(os error N)` that the standard library appends.
pub fn format_os_error(error: &dyn Display) -> String {
    let text = error.to_string();
    match text.rsplit_once(" (os error ") {
        Some((message, _)) => message.to_owned(),
        None => text,
    }
}

/// Formats an error as `cannot ACTION PATH: CAUSE; HINT`.
pub trait PathContext<T> {
    /// Converts the error. `action` is a verb phrase, and `hint` says what the user can do.
    fn with_path_context(
        self,
        action: &str,
        path: impl AsRef<OsStr>,
        hint: &str,
    ) -> anyhow::Result<T>;
}

impl<T, E: Display> PathContext<T> for Result<T, E> {
    fn with_path_context(
        self,
        action: &str,
        path: impl AsRef<OsStr>,
        hint: &str,
    ) -> anyhow::Result<T> {
        self.map_err(|error| {
            anyhow::anyhow!(
                "cannot {action} {}: {}; {hint}",
                escape_for_display(path),
                format_os_error(&error)
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_and_invalid_utf8_are_escaped() {
        let escaped = escape(b"a\nb\x1b[2J\xff caf\xc3\xa9\xe2\x80\xae");
        assert_eq!(escaped, r"a\nb\u{1b}[2J\xff café\u{202e}");
        assert_eq!(escape_for_display(&escaped), escaped);
    }

    #[test]
    fn printable_prefix_ends_at_the_first_other_byte() {
        for filler in *b" ~" {
            for byte in 0..=u8::MAX {
                for index in 0..19 {
                    let mut bytes = [filler; 19];
                    bytes[index] = byte;
                    let is_printable = byte == b' ' || byte.is_ascii_graphic();
                    let expected = if is_printable { bytes.len() } else { index };
                    assert_eq!(
                        count_printable_prefix(&bytes),
                        expected,
                        "{byte} at {index}"
                    );
                }
            }
        }
    }

    #[test]
    fn durations_use_the_flag_syntax() {
        assert_eq!(format_duration(Duration::from_secs(60)), "60s");
        assert_eq!(format_duration(Duration::from_millis(500)), "500ms");
        assert_eq!(format_duration(Duration::from_secs(5400)), "1h30m");
        assert_eq!(format_duration_short(Duration::from_secs(179)), "2m");
    }
}
