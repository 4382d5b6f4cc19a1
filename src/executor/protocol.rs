//! The worker protocol: one line of JSON for each item, and one line in reply.

use super::RunInput;
use super::arguments::ItemVariables;
use crate::config::Job;
use crate::model::{Failure, Outcome};
use crate::util::text::escape;
use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Returns the request for `input`, with its newline.
pub fn format_request(job: &Job, input: &RunInput, output_directory: &Path) -> Vec<u8> {
    let variables = ItemVariables::from_item(&input.item);
    let mut line = Vec::with_capacity(512);
    let fields: [(_, &OsStr); _] = [
        (r#"{"id":"#, variables.id.as_ref()),
        (r#","item":"#, variables.argument),
        (r#","name":"#, variables.get_file_name()),
        (r#","out":"#, output_directory.as_ref()),
        (r#","event":"#, <&str>::from(variables.event).as_ref()),
    ];
    for (key, value) in fields {
        line.extend_from_slice(key.as_bytes());
        append_json_string(&mut line, value);
    }
    let payload = input.payload.as_deref().unwrap_or("null");
    // Writing to a `Vec` cannot fail.
    let _ = write!(line, r#","attempt":{},"json":{payload}"#, variables.attempt);
    if let Some(relative_path) = variables.get_relative_path(job) {
        line.extend_from_slice(br#","relativePath":"#);
        append_json_string(&mut line, relative_path);
    }
    if let Some(scheduled_at) = variables.get_scheduled_time() {
        let _ = write!(line, r#","scheduledAt":"{scheduled_at}""#);
    }
    line.extend_from_slice(b"}\n");
    line
}

/// A byte that is not UTF-8 becomes the lone surrogate that Python's `surrogateescape` gives it.
fn append_json_string(line: &mut Vec<u8>, text: &OsStr) {
    line.push(b'"');
    for chunk in text.as_bytes().utf8_chunks() {
        let quote_index = line.len();
        let _ = serde_json::to_writer(&mut *line, chunk.valid());
        line.remove(quote_index);
        line.pop();
        for byte in chunk.invalid() {
            let _ = write!(line, "\\udc{byte:02x}");
        }
    }
    line.push(b'"');
}

/// Returns the outcome and the reason that `line` states, or the protocol error.
pub fn parse_reply(line: &[u8]) -> Result<(Outcome, Failure), Failure> {
    let line = escape(line.trim_ascii());
    let keyword = line.split([' ', ':', ',', '\\']).next().unwrap_or_default();
    let outcome = match keyword {
        "ok" => Outcome::Success,
        "retry" => Outcome::Failure,
        "later" => Outcome::Deferred,
        "fail" => Outcome::Rejected,
        _ => {
            let summary = "the worker printed an invalid reply; it must answer ok, retry, later or \
                           fail, and log to stderr";
            return Err(Failure::with_detail(summary, line));
        }
    };
    // The message after the keyword is the worker's output, and so is private.
    if keyword == line {
        return Ok((outcome, Failure::new(format!("the worker said: {keyword}"))));
    }
    Ok((outcome, Failure::with_detail("the worker said", line)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn invalid_utf8_becomes_a_lone_surrogate() {
        let mut line = Vec::new();
        append_json_string(&mut line, OsStr::from_bytes(b"\xffcaf\xe9 \"1\"\n"));
        assert_eq!(line, br#""\udcffcaf\udce9 \"1\"\n""#);
    }

    #[test]
    fn no_summary_holds_the_workers_text() {
        let (outcome, reason) = parse_reply(b"fail: secret\r\n").unwrap();
        assert_eq!(outcome, Outcome::Rejected);
        assert_eq!(reason.to_string(), "the worker said: fail: secret");
        assert!(!reason.summary.contains("secret"));
        let error = parse_reply(b"okay secret\n").unwrap_err();
        assert!(!error.summary.contains("secret"));
    }
}
