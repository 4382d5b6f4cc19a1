//! Opens and creates the done, failed and output directories.

use crate::config::directory::Destination;
use crate::fs::attributes::{Inheritance, create_directory_like};
use crate::fs::dir::{Dir, ignore_not_found};
use crate::fs::naming::format_numbered_name;
use crate::util::text::{escape_for_display, format_os_error};
use std::cell::OnceCell;
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::rc::Rc;

const MAX_OPEN_DESTINATIONS: usize = 8;

/// A destination, or a subdirectory of one.
pub struct OpenDestination {
    /// The directory.
    pub dir: Dir,
    inheritance: OnceCell<Inheritance>,
}

impl OpenDestination {
    /// Wraps `dir`.
    pub fn new(dir: Dir) -> Self {
        Self {
            dir,
            inheritance: OnceCell::new(),
        }
    }

    /// Returns what the directory passes on to new entries.
    pub fn get_inheritance(&self) -> io::Result<&Inheritance> {
        if let Some(inheritance) = self.inheritance.get() {
            return Ok(inheritance);
        }
        let inheritance = Inheritance::read(&self.dir)?;
        Ok(self.inheritance.get_or_init(|| inheritance))
    }
}

/// The destinations of one group of moves. No descriptor outlives the group, so a destination that
/// is renamed or unmounted later is not used again.
pub struct Destinations<'a> {
    /// The job's directory, if it has one.
    root: Option<&'a Dir>,
    /// By destination and subdirectory.
    opened: Vec<(&'a Path, PathBuf, Rc<OpenDestination>)>,
}

impl<'a> Destinations<'a> {
    /// Creates an empty set for a job whose directory is `root`.
    pub fn new(root: Option<&'a Dir>) -> Self {
        Self {
            root,
            opened: Vec::new(),
        }
    }

    /// Opens `subdirectory` of `destination`, creating both if necessary. A new directory is no
    /// more accessible than its counterpart in the job's directory.
    pub fn open_destination(
        &mut self,
        destination: &'a Destination,
        subdirectory: &Path,
    ) -> io::Result<Rc<OpenDestination>> {
        let cached = self.opened.iter().find(|(path, opened_subdirectory, _)| {
            path.as_os_str() == destination.path.as_os_str()
                && opened_subdirectory.as_os_str() == subdirectory.as_os_str()
        });
        if let Some((_, _, opened)) = cached {
            return Ok(opened.clone());
        }
        let dir = self
            .create_destination(destination)
            .and_then(|dir| self.create_mirror(dir, subdirectory))
            .map_err(|error| add_path(&destination.path, &error))?;
        if self.opened.len() == MAX_OPEN_DESTINATIONS {
            self.opened.remove(0);
        }
        let opened = Rc::new(OpenDestination::new(dir));
        self.opened
            .push((&destination.path, subdirectory.to_owned(), opened.clone()));
        Ok(opened)
    }

    fn create_destination(&self, destination: &Destination) -> io::Result<Dir> {
        if let Some(dir) = ignore_not_found(open_existing(self.root, destination))? {
            return Ok(dir);
        }
        match (self.root, &destination.relative_path) {
            (Some(root), Some(relative_path)) => {
                let mut dir = root.open_subdirectory("")?;
                for name in relative_path {
                    create_directory_like(&dir, name, Some(root))?;
                    dir = dir.open_child(name)?;
                }
                return Ok(dir);
            }
            (Some(root), None)
                if let path = std::path::absolute(&destination.path)?
                    && let (Some(parent), Some(name)) = (path.parent(), path.file_name()) =>
            {
                std::fs::create_dir_all(parent)?;
                create_directory_like(&Dir::open(parent)?, name, Some(root))?;
            }
            _ => std::fs::create_dir_all(&destination.path)?,
        }
        Dir::open(&destination.path)
    }

    fn create_mirror(&self, mut dir: Dir, subdirectory: &Path) -> io::Result<Dir> {
        if !subdirectory.as_os_str().is_empty()
            && let Ok(mirror) = dir.open_subdirectory(subdirectory)
        {
            return Ok(mirror);
        }
        let mut source_path = PathBuf::new();
        for name in subdirectory {
            source_path.push(name);
            dir = open_numbered_directory(&dir, name, |numbered_name| {
                let model = self
                    .root
                    .and_then(|root| root.open_subdirectory(&source_path).ok());
                create_directory_like(&dir, numbered_name, model.as_ref())
            })?;
        }
        Ok(dir)
    }
}

/// Opens `destination` without creating it. Inside the job's directory, `root`, senders can
/// create symlinks, so none is followed there.
pub fn open_existing(root: Option<&Dir>, destination: &Destination) -> io::Result<Dir> {
    match (root, &destination.relative_path) {
        (Some(root), Some(relative_path)) => root.open_subdirectory(relative_path),
        _ => Dir::open(&destination.path),
    }
}

/// Opens the directory `name`, which `create` creates if necessary. If the name belongs to an
/// entry of another type, uses the first numbered name that does not.
fn open_numbered_directory(
    parent: &Dir,
    name: &OsStr,
    create: impl Fn(&OsStr) -> io::Result<()>,
) -> io::Result<Dir> {
    let mut number = 0;
    loop {
        let numbered_name = format_numbered_name(name, number);
        match parent.open_child(&numbered_name) {
            Err(error) if error.kind() == ErrorKind::NotADirectory => number += 1,
            Err(error) if error.kind() == ErrorKind::NotFound => {
                create(&numbered_name)?;
                return parent.open_child(&numbered_name);
            }
            result => return result,
        }
    }
}

/// Prefixes the message of `error` with `path`.
pub fn add_path(path: &Path, error: &io::Error) -> io::Error {
    let path = escape_for_display(path);
    io::Error::other(format!("{path}: {}", format_os_error(error)))
}
