//! Reads the files that configure the poller: the config, crontabs and env-files.

use crate::util::text::{PathContext, escape_for_display};
use anyhow::{Result, ensure};
use std::io::Read;
use std::path::Path;

const MAX_FILE_MIB: u64 = 4;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// Returns the content of `path` with LF line endings and without a byte-order mark.
///
/// `description` ("the config") and `hint` complete the message for a file that cannot be read.
/// A file that is too large or contains a NUL byte is refused.
pub fn read_text_file(path: &Path, description: &str, hint: &str) -> Result<Vec<u8>> {
    let max_bytes = MAX_FILE_MIB << 20;
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(max_bytes + 1).read_to_end(&mut bytes))
        .with_path_context(&format!("read {description}"), path, hint)?;
    let path = escape_for_display(path);
    ensure!(
        bytes.len() as u64 <= max_bytes,
        "{description} {path} is larger than {MAX_FILE_MIB} MiB; check the path"
    );
    ensure!(
        !bytes.contains(&0),
        "{description} {path} contains NUL bytes, as UTF-16 does; save it as UTF-8"
    );
    Ok(normalize_line_endings(
        bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes),
    ))
}

/// Converts CRLF to LF. A lone CR ends a line only in a file that has no other line ending.
fn normalize_line_endings(bytes: &[u8]) -> Vec<u8> {
    let has_line_feeds = bytes.trim_ascii_end().contains(&b'\n');
    let terminator = if has_line_feeds { b'\n' } else { b'\r' };
    let mut lines = Vec::new();
    for mut line in bytes.split(|&byte| byte == terminator) {
        while let [rest @ .., b'\r'] = line {
            line = rest;
        }
        lines.push(line);
    }
    lines.join(&b'\n')
}

/// Formats a position for an error message. `line_number` starts at 1.
pub fn format_location(path: &Path, line_number: usize) -> String {
    format!("{} line {line_number}", escape_for_display(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_bytes(bytes: &[u8]) -> Result<Vec<u8>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        read_text_file(file.path(), "the file", "")
    }

    #[test]
    fn line_endings_and_byte_order_mark_are_normalized() {
        for bytes in [
            &b"a\nb\n"[..],
            b"a\r\nb\r\n",
            b"a\r\r\nb\n",
            b"a\rb\r",
            b"\xef\xbb\xbfa\nb\n",
        ] {
            assert_eq!(read_bytes(bytes).unwrap(), b"a\nb\n", "{bytes:?}");
        }
        assert_eq!(read_bytes(b"tr -d '\r'\nb").unwrap(), b"tr -d '\r'\nb");
    }

    #[test]
    fn utf16_and_oversized_files_are_refused() {
        let error = read_bytes(b"\xff\xfea\0").unwrap_err();
        assert!(error.to_string().contains("UTF-16"), "{error}");
        let error = read_text_file(Path::new("/dev/zero"), "the file", "").unwrap_err();
        assert!(error.to_string().contains("4 MiB"), "{error}");
    }
}
