//! The input of an item whose file stays in its directory.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

/// Identifies the content of a file or tree. The text form is stored in the ledger.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileVersion {
    /// As release 0.1.0 stored it.
    Legacy {
        /// Covers the name, size, mtime and ctime of the file and of its sidecars.
        stamp: u64,
    },
    /// The content has not been read, so the size and the mtime stand for it.
    Unhashed {
        /// Covers the size, the mtime and the ctime.
        fingerprint: u64,
        /// Covers the size and the mtime.
        mtime_fingerprint: u64,
    },
    /// The content has been read.
    Hashed {
        /// Covers the size, the mtime and the ctime. While it matches, nothing is read again.
        fingerprint: u64,
        /// The size modulo 2^32. If it differs, so does the content.
        wrapped_size: u32,
        /// The XXH3 hash of the content.
        content_hash: u64,
    },
}

impl fmt::Display for FileVersion {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Legacy { stamp } => write!(formatter, "{stamp:x}"),
            Self::Unhashed {
                fingerprint,
                mtime_fingerprint,
            } => write!(formatter, "{fingerprint:x}:{mtime_fingerprint:x}"),
            Self::Hashed {
                fingerprint,
                wrapped_size,
                content_hash,
            } => write!(
                formatter,
                "{fingerprint:x}:{wrapped_size:x}:{content_hash:x}"
            ),
        }
    }
}

/// The error for text that is not a [`FileVersion`].
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("invalid file version '{0}'")]
pub struct InvalidVersion(String);

impl FromStr for FileVersion {
    type Err = InvalidVersion;

    fn from_str(text: &str) -> Result<Self, InvalidVersion> {
        let fields = text.split(':').map(|field| u64::from_str_radix(field, 16));
        match fields.collect::<Result<Vec<_>, _>>().as_deref() {
            Ok(&[stamp]) => Ok(Self::Legacy { stamp }),
            Ok(&[fingerprint, mtime_fingerprint]) => Ok(Self::Unhashed {
                fingerprint,
                mtime_fingerprint,
            }),
            Ok(&[fingerprint, size, content_hash]) => Ok(Self::Hashed {
                fingerprint,
                wrapped_size: size as u32,
                content_hash,
            }),
            _ => Err(InvalidVersion(text.to_owned())),
        }
    }
}

/// One version of a kept file or directory. Only the in-place store interprets it.
#[derive(Clone, Debug, PartialEq)]
pub struct InPlaceInput {
    /// The absolute path of the input.
    pub path: PathBuf,
    /// The content that the item stands for.
    pub version: FileVersion,
    /// For each sidecar at the last attempt, the fingerprint of its name and that of its size and
    /// mtime. A failed file runs again when one of its sidecars is replaced.
    pub sidecars: Vec<(u64, u64)>,
    /// The inode number at the last attempt.
    pub inode: Option<u64>,
    /// Whether the last attempt removed or damaged it. Its failure then lasts until it is restored.
    pub is_lost: bool,
}

impl InPlaceInput {
    /// Creates an input that has had no attempt.
    pub fn new(path: PathBuf, version: FileVersion) -> Self {
        Self {
            path,
            version,
            sidecars: Vec::new(),
            inode: None,
            is_lost: false,
        }
    }

    /// Converts a row of ledger format 1, whose `id` begins with 16 hex digits of the stamp.
    pub fn from_format_1(path: PathBuf, id: &str) -> Self {
        let digits = id.get(..16).unwrap_or_default();
        let stamp = u64::from_str_radix(digits, 16).unwrap_or_default();
        Self::new(path, FileVersion::Legacy { stamp })
    }

    /// Returns everything but `path` as ASCII text.
    pub fn encode(&self) -> String {
        let mut text = self.version.to_string();
        for (name, fingerprint) in &self.sidecars {
            text += &format!(" {name:x}={fingerprint:x}");
        }
        if let Some(inode) = self.inode {
            text += &format!(" inode={inode:x}");
        }
        if self.is_lost {
            text += " lost";
        }
        text
    }

    /// Reverses [`Self::encode`].
    pub fn decode(path: PathBuf, text: &str) -> Result<Self, InvalidVersion> {
        let create_error = || InvalidVersion(text.to_owned());
        let parse_hex = |digits| u64::from_str_radix(digits, 16).map_err(|_| create_error());
        let mut fields = text.split(' ');
        let mut input = Self::new(path, fields.next().unwrap_or_default().parse()?);
        for field in fields {
            match field.split_once('=') {
                Some(("inode", inode)) => input.inode = Some(parse_hex(inode)?),
                Some((name, value)) => input.sidecars.push((parse_hex(name)?, parse_hex(value)?)),
                None if field == "lost" => input.is_lost = true,
                None => return Err(create_error()),
            }
        }
        Ok(input)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decode_reverses_encode() {
        let versions = [
            FileVersion::Legacy { stamp: 0 },
            FileVersion::Unhashed {
                fingerprint: u64::MAX,
                mtime_fingerprint: 1,
            },
            FileVersion::Hashed {
                fingerprint: 2,
                wrapped_size: u32::MAX,
                content_hash: 3,
            },
        ];
        for (index, version) in versions.into_iter().enumerate() {
            let input = InPlaceInput {
                path: "/inbox/a".into(),
                version,
                sidecars: vec![(10, u64::MAX); index],
                inode: (index > 0).then_some(u64::MAX),
                is_lost: index == 1,
            };
            let decoded = InPlaceInput::decode(input.path.clone(), &input.encode());
            assert_eq!(decoded, Ok(input));
        }
    }

    #[test]
    fn decode_rejects_malformed_text() {
        for text in ["", "x", "1:2:3:4", "1 2", "1 2=x"] {
            assert!(InPlaceInput::decode("a".into(), text).is_err(), "{text}");
        }
    }

    #[test]
    fn format_1_id_begins_with_the_stamp() {
        let input = InPlaceInput::from_format_1("a".into(), "00000000000000ff12345678");
        assert_eq!(input.version, FileVersion::Legacy { stamp: 255 });
    }
}
