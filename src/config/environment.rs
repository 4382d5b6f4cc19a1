//! Variables for a job's commands. Values are secret: no type or error here prints or serializes
//! one.

use anyhow::{Result, ensure};
use serde::{Deserialize, Deserializer, de::Error};
use std::ffi::OsString;
use std::sync::Arc;

/// A variable's name and value.
pub type Variable = (OsString, OsString);

/// A list of variables, to be applied in order: a later one overrides an earlier one of the same
/// name. Clones share their storage.
#[derive(Clone, Default)]
pub struct Environment {
    variables: Arc<[Variable]>,
    /// The length of the prefix of `variables` that this list consists of.
    length: usize,
}

impl Environment {
    /// Returns the list without its last `count` variables, sharing the storage.
    pub(super) fn drop_last(&self, count: usize) -> Self {
        Self {
            variables: Arc::clone(&self.variables),
            length: self.length.saturating_sub(count),
        }
    }
}

impl std::ops::Deref for Environment {
    type Target = [Variable];
    fn deref(&self) -> &[Variable] {
        &self.variables[..self.length]
    }
}

impl<'a> IntoIterator for &'a Environment {
    type Item = &'a Variable;
    type IntoIter = std::slice::Iter<'a, Variable>;
    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl FromIterator<Variable> for Environment {
    fn from_iter<I: IntoIterator<Item = Variable>>(variables: I) -> Self {
        let variables: Arc<[_]> = variables.into_iter().collect();
        Self {
            length: variables.len(),
            variables,
        }
    }
}

impl PartialEq for Environment {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl std::fmt::Debug for Environment {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_list()
            .entries(self.iter().map(|(name, _)| name))
            .finish()
    }
}

/// Returns true if `name` can be the name of a variable in `env` or an env-file.
pub(super) fn is_variable_name(name: &[u8]) -> bool {
    name.first().is_some_and(|first| !first.is_ascii_digit())
        && name
            .iter()
            .all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(byte))
}

/// One `--env NAME=VALUE`, or one entry of the `env` table. It is validated only by
/// [`Assignment::to_variable`], because a parser's error would quote it.
#[derive(Clone, PartialEq)]
pub struct Assignment(String);

impl Assignment {
    /// Returns the name and the value, or an error if either is invalid.
    pub fn to_variable(&self) -> Result<Variable> {
        let (name, value) = self.0.split_once('=').unwrap_or_default();
        ensure!(
            is_variable_name(name.as_bytes()),
            "each env entry must be NAME=VALUE, with a name of letters, digits and underscores"
        );
        ensure!(
            !value.contains('\0'),
            "the value of {name} in env contains a NUL byte; remove it"
        );
        Ok((name.into(), value.into()))
    }
}

impl From<String> for Assignment {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl std::fmt::Debug for Assignment {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(self.0.split_once('=').unwrap_or_default().0)
    }
}

/// Deserializes the key `env`: a table, or one or more strings in the flag's form.
pub(super) fn deserialize_assignments<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<Assignment>, D::Error> {
    use toml::Value;
    let create_error = || D::Error::custom("env must be a table such as { NAME = \"value\" }");
    let convert_string = |value| match value {
        Value::String(text) => Ok(Assignment(text)),
        _ => Err(create_error()),
    };
    let convert_entry = |(name, value): (String, Value)| match value {
        _ if name.contains('=') => Err(create_error()),
        Value::String(text) => Ok(Assignment(format!("{name}={text}"))),
        Value::Integer(number) => Ok(Assignment(format!("{name}={number}"))),
        Value::Boolean(flag) => Ok(Assignment(format!("{name}={flag}"))),
        _ => Err(D::Error::custom(format!(
            "the value of {name} in env must be in quotes"
        ))),
    };
    match Value::deserialize(deserializer).map_err(|_| create_error())? {
        Value::Table(table) => table.into_iter().map(convert_entry).collect(),
        Value::Array(entries) => entries.into_iter().map(convert_string).collect(),
        value => Ok(vec![convert_string(value)?]),
    }
}
