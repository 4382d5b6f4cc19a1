//! Extracts `repository.full_name` from a webhook body as it streams past.
//!
//! The body is unauthenticated until its last byte, so memory must not depend on its content.
//! `serde_json` buffers each key and one byte per nesting level, hence this scanner. It tracks
//! strings and nesting only, and does not validate the rest of the JSON grammar.

/// A form-encoded delivery has the JSON in this field.
const FORM_PREFIX: &[u8] = b"payload=";
/// Strings are truncated to this length, which exceeds that of any `OWNER/REPO`.
const MAX_STRING_BYTES: usize = 1024;

/// The body is not one JSON object.
#[derive(Debug, PartialEq)]
pub struct InvalidPayload;

/// Accepts both content types that GitHub sends: JSON, and a form with one `payload` field.
#[derive(Default)]
pub struct PayloadScanner {
    decoder: DecoderState,
    json: JsonScanner,
}

#[derive(Clone, Copy, Default)]
enum DecoderState {
    #[default]
    Start,
    Json,
    /// This many bytes of [`FORM_PREFIX`] have matched.
    FormPrefix(usize),
    FormValue,
    AfterPercent,
    AfterFirstDigit(u8),
    /// In a later field of the form.
    Finished,
    Invalid,
}

impl PayloadScanner {
    /// Consumes the next piece of the body.
    pub fn scan_bytes(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            let decoded;
            (self.decoder, decoded) = decode_byte(self.decoder, byte);
            if let Some(decoded) = decoded {
                self.json.scan_byte(decoded);
            }
        }
    }

    /// Returns the `OWNER/REPO` of the whole body, or `None` if it names no repository.
    pub fn into_repository(self) -> Result<Option<String>, InvalidPayload> {
        match self.json.state {
            JsonState::AfterRoot => Ok(self.json.full_name),
            _ => Err(InvalidPayload),
        }
    }
}

/// Returns the next state, and the JSON byte that `byte` completes.
fn decode_byte(state: DecoderState, byte: u8) -> (DecoderState, Option<u8>) {
    use DecoderState::*;
    match state {
        Start if byte == FORM_PREFIX[0] => (FormPrefix(1), None),
        Start | Json => (Json, Some(byte)),
        FormPrefix(length) if byte != FORM_PREFIX[length] => (Invalid, None),
        FormPrefix(length) if length + 1 == FORM_PREFIX.len() => (FormValue, None),
        FormPrefix(length) => (FormPrefix(length + 1), None),
        FormValue => match byte {
            b'%' => (AfterPercent, None),
            b'&' => (Finished, None),
            b'+' => (FormValue, Some(b' ')),
            _ => (FormValue, Some(byte)),
        },
        AfterPercent if let Some(digit) = char::from(byte).to_digit(16) => {
            (AfterFirstDigit(digit as u8), None)
        }
        AfterFirstDigit(high) if let Some(low) = char::from(byte).to_digit(16) => {
            (FormValue, Some(high << 4 | low as u8))
        }
        AfterPercent | AfterFirstDigit(_) | Invalid => (Invalid, None),
        Finished => (Finished, None),
    }
}

#[derive(Clone, Copy, Default)]
enum JsonState {
    #[default]
    BeforeRoot,
    BetweenStrings,
    InString,
    AfterBackslash,
    AfterRoot,
    Invalid,
}

#[derive(Default)]
struct JsonScanner {
    state: JsonState,
    depth: usize,
    /// The latest string, undecoded and without its quotes.
    string: Vec<u8>,
    /// The current member of the root object is `repository`.
    is_in_repository: bool,
    /// The next value is that of `repository.full_name`.
    expects_full_name: bool,
    full_name: Option<String>,
}

impl JsonScanner {
    fn scan_byte(&mut self, byte: u8) {
        use JsonState::*;
        self.state = match (self.state, byte) {
            (InString, b'"') => {
                if self.expects_full_name {
                    let literal = [b"\"", &self.string[..], b"\""].concat();
                    self.full_name = serde_json::from_slice(&literal).ok();
                }
                BetweenStrings
            }
            (InString | AfterBackslash, _) => {
                if self.string.len() < MAX_STRING_BYTES {
                    self.string.push(byte);
                }
                match (self.state, byte) {
                    (InString, b'\\') => AfterBackslash,
                    _ => InString,
                }
            }
            (state, b' ' | b'\t' | b'\r' | b'\n') => state,
            (BeforeRoot, b'{') | (BetweenStrings, _) => self.scan_structure(byte),
            (BeforeRoot | AfterRoot | Invalid, _) => Invalid,
        };
    }

    fn scan_structure(&mut self, byte: u8) -> JsonState {
        if byte == b'"' {
            self.string.clear();
            return JsonState::InString;
        }
        self.expects_full_name = false;
        match (byte, self.depth) {
            (b'{' | b'[', _) => self.depth += 1,
            (b'}' | b']', 1) => return JsonState::AfterRoot,
            (b'}' | b']', _) => self.depth -= 1,
            (b':', 1) => self.is_in_repository = self.string == b"repository",
            (b':', 2) => {
                self.expects_full_name = self.is_in_repository && self.string == b"full_name"
            }
            _ => {}
        }
        JsonState::BetweenStrings
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn scan_body(body: &str) -> Result<Option<String>, InvalidPayload> {
        let mut scanner = PayloadScanner::default();
        for piece in body.as_bytes().chunks(3) {
            scanner.scan_bytes(piece);
        }
        assert!(scanner.json.string.len() <= MAX_STRING_BYTES);
        scanner.into_repository()
    }

    #[test]
    fn only_the_top_level_repository_counts_in_either_encoding() {
        let other = json!({"full_name": "other/repo"});
        let payload = json!({
            "a": {"repository": other, "full_name": "other/repo"},
            "body": "\\\" } \"repository\": {\"full_name\": \"x/y\"} é + % & \\".repeat(100),
            "repository": {"a": other, "full_name": "acme/app", "name": "app", "parent": other},
            "z": other,
        });
        for body in [payload.to_string(), format!("{payload:#}\n")] {
            assert_eq!(scan_body(&body), Ok(Some("acme/app".into())));
            let mut form = form_urlencoded::Serializer::new(String::new());
            let form = form
                .append_pair("payload", &body)
                .append_pair("a", "b")
                .finish();
            assert_eq!(scan_body(&form), Ok(Some("acme/app".into())));
        }
    }

    #[test]
    fn name_is_unescaped_and_optional() {
        let escaped = r#"{"repository": {"full_name": "acme\/app"}}"#;
        assert_eq!(scan_body(escaped), Ok(Some("acme/app".into())));
        for body in ["{}", r#"{"repository": {"full_name": null, "a": "b"}}"#] {
            assert_eq!(scan_body(body), Ok(None), "{body}");
        }
    }

    #[test]
    fn anything_but_one_object_is_invalid() {
        for body in [
            "",
            "[]",
            "}",
            "{",
            "{}{}",
            r#"{"a": "}"#,
            "payload=%zz",
            "page={}",
        ] {
            assert_eq!(scan_body(body), Err(InvalidPayload), "{body}");
        }
    }
}
