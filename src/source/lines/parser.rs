//! Converts one line of a listing to an item's name, payload and version. Does no I/O.

use crate::config::job::LinesConfig;
use crate::util::compute_fingerprint;
use serde_json::{Map, Value};
use std::borrow::Cow;

pub const MAX_LINE_BYTES: usize = 1 << 20;
/// A name must fit in one argument and one environment variable.
const MAX_NAME_BYTES: usize = 32 * 1024;

#[derive(Debug, PartialEq)]
pub struct Line<'a> {
    pub name: Cow<'a, [u8]>,
    /// The JSON object, with `--key`.
    pub payload: Option<&'a [u8]>,
    /// The fingerprint of the `--version-key` field.
    pub version: Option<u64>,
}

/// Completes the sentence "line N ...". Any user may read it, so it never quotes the line.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum LineError<'a> {
    #[error("is longer than 1 MiB")]
    LineTooLong,
    #[error("has a carriage return in it; end lines with LF or CRLF")]
    CarriageReturn,
    #[error("is not a JSON object; print one on each line, as `jq -c` does")]
    NotAnObject,
    #[error("has no string or whole number in the field '{0}'")]
    MissingKey(&'a str),
    #[error("has no value in the version field '{0}'")]
    MissingVersion(&'a str),
    #[error("has an item longer than 32 KiB")]
    NameTooLong,
    #[error("has a NUL byte, which no argument can hold")]
    NulByte,
}

/// Parses `text`, which has no line ending. Returns `None` for a line that holds no item.
pub fn parse_line<'a, 'b>(
    config: &'b LinesConfig,
    text: &'a [u8],
) -> Result<Option<Line<'a>>, LineError<'b>> {
    if text.len() > MAX_LINE_BYTES {
        return Err(LineError::LineTooLong);
    }
    let trimmed = text.trim_ascii();
    if trimmed.is_empty() {
        return Ok(None);
    }
    if text.contains(&b'\r') {
        return Err(LineError::CarriageReturn);
    }
    let line = match &config.key {
        None => Line {
            name: text.into(),
            payload: None,
            version: None,
        },
        // `rclone lsjson` prints an array with one element on each line.
        Some(_) if matches!(trimmed, b"[" | b"]" | b"[]") => return Ok(None),
        Some(key) => {
            let json = trimmed.strip_suffix(b",").unwrap_or(trimmed);
            parse_object(json, key, config.version_key.as_deref())?
        }
    };
    if line.name.len() > MAX_NAME_BYTES {
        return Err(LineError::NameTooLong);
    }
    Ok(Some(line))
}

fn parse_object<'a, 'b>(
    json: &'a [u8],
    key: &'b str,
    version_key: Option<&'b str>,
) -> Result<Line<'a>, LineError<'b>> {
    let mut object: Map<String, Value> =
        serde_json::from_slice(json).map_err(|_| LineError::NotAnObject)?;
    let version = match version_key {
        None => None,
        Some(field) => match object.get_mut(field) {
            None | Some(Value::Null) => return Err(LineError::MissingVersion(field)),
            Some(value) => {
                value.sort_all_objects();
                Some(compute_fingerprint(&[value.to_string().as_bytes()]))
            }
        },
    };
    let name = match object.remove(key) {
        Some(Value::String(name)) if !name.is_empty() => name,
        // A float, or an integer too large to be exact, could stand for several items.
        Some(Value::Number(number)) if !number.is_f64() => number.to_string(),
        _ => return Err(LineError::MissingKey(key)),
    };
    if name.contains('\0') {
        return Err(LineError::NulByte);
    }
    Ok(Line {
        name: name.into_bytes().into(),
        payload: Some(json),
        version,
    })
}
