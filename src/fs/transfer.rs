//! Moves a file or tree to any filesystem: whole, without overwriting, and once.
//!
//! Where a rename is impossible, these steps can be interrupted at any point and repeated:
//!
//! 1. Copy the original to `.poll-KEY.partial` in the target directory, and flush it.
//! 2. Write the copy's final name to `.poll-KEY.copy` in a private journal directory.
//! 3. Rename the copy to that name, and flush the target directory.
//! 4. Remove the original; a tree is first renamed to `.poll-KEY.trash`.
//! 5. Remove the journal entry.

use super::attributes::GroupPolicy;
use super::copy::copy_tree;
use super::dir::{Dir, get_file_type, ignore_not_found};
use super::naming::{find_free_number, format_numbered_name};
use crate::util::compute_fingerprint;
use rustix::fs::{self, AtFlags, Mode};
use rustix::io::Errno;
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

/// Returns true if `name` is a temporary entry of a move.
pub fn is_transfer_remnant(name: &OsStr) -> bool {
    let extension = Path::new(name).extension().unwrap_or_default();
    name.as_bytes().starts_with(b".poll-")
        && matches!(extension.as_bytes(), b"partial" | b"copy" | b"trash")
}

/// The result of a move.
pub struct Moved {
    /// The entry's name in the target directory.
    pub name: OsString,
    /// Whether it is a copy, with another inode and possibly a less precise mtime.
    pub is_copy: bool,
}

/// One move. No error implies that the original is missing: ENOENT can be about the target.
pub struct Transfer<'a> {
    /// The directory that holds the original.
    pub source: &'a Dir,
    /// The original's name. It may have several components if all of them are trusted.
    pub name: &'a OsStr,
    /// The directory to move it to.
    pub target: &'a Dir,
    /// A private directory for the journal entry.
    pub journal: &'a Dir,
}

impl Transfer<'_> {
    /// Moves the entry to `new_name` or, if that is taken, to a numbered name.
    pub fn move_entry(&self, new_name: &OsStr) -> io::Result<Moved> {
        match rename_to_free_name(self.source, self.name, self.target, new_name, |_| {}) {
            Ok(name) => Ok(Moved {
                name,
                is_copy: false,
            }),
            Err(error) if error.kind() == ErrorKind::CrossesDevices => {
                self.move_by_copy(new_name, GroupPolicy::Preserve)
            }
            Err(error) => Err(error),
        }
    }

    /// Like `move_entry`, but never renames the original.
    pub fn move_by_copy(&self, new_name: &OsStr, group: GroupPolicy) -> io::Result<Moved> {
        if let Some(moved) = self.resume_move()? {
            return Ok(moved);
        }
        let partial_name = self.get_temporary_name("partial");
        let journal_name = self.get_temporary_name("copy");
        self.journal.remove_tree(&journal_name)?;
        self.target.remove_tree(&partial_name)?;
        // A full source disk must not prevent the move that frees it.
        let record_name =
            |name: &OsStr| _ = self.journal.write_file(&journal_name, name.as_bytes());
        let renamed = copy_tree(self.source, self.name, self.target, &partial_name, group)
            .and_then(|()| {
                rename_to_free_name(
                    self.target,
                    &partial_name,
                    self.target,
                    new_name,
                    record_name,
                )
            });
        match renamed {
            Ok(name) => self.remove_original(name),
            Err(error) => {
                let _ = self.journal.remove_tree(&journal_name);
                let _ = self.target.remove_tree(&partial_name);
                Err(error)
            }
        }
    }

    /// Completes an earlier move that was interrupted after its copy got its final name.
    pub fn resume_move(&self) -> io::Result<Option<Moved>> {
        let Some(name) = self.journal.read_file(&self.get_temporary_name("copy"))? else {
            return Ok(None);
        };
        let name = OsString::from_vec(name);
        let partial_name = self.get_temporary_name("partial");
        if name.is_empty() || self.target.find_entry(&partial_name)?.is_some() {
            return Ok(None);
        }
        let Some(copy) = self.target.find_entry(&name)? else {
            return Ok(None);
        };
        let is_complete = self.source.find_entry(self.name)?.is_none_or(|original| {
            let file_type = get_file_type(&original);
            file_type == get_file_type(&copy)
                && (file_type.is_dir() || original.st_size == copy.st_size)
        });
        is_complete.then(|| self.remove_original(name)).transpose()
    }

    /// Deletes the original, if it exists. A tree leaves its name at once, so that part of it is
    /// never mistaken for the whole.
    pub fn delete_entry(&self) -> io::Result<()> {
        match fs::unlinkat(self.source, self.name, AtFlags::empty()) {
            Ok(()) => return Ok(()),
            Err(Errno::ISDIR | Errno::NOENT) => {}
            Err(errno) => return Err(errno.into()),
        }
        let trash_path = Path::new(self.name).with_file_name(self.get_temporary_name("trash"));
        let trash_name = trash_path.as_os_str();
        self.source.remove_tree(trash_name)?;
        ignore_not_found(self.source.rename_entry(self.name, self.source, trash_name))?;
        self.source.remove_tree(trash_name)
    }

    fn remove_original(&self, copy_name: OsString) -> io::Result<Moved> {
        self.target.sync_entries()?;
        self.delete_entry()?;
        self.journal.remove_tree(&self.get_temporary_name("copy"))?;
        Ok(Moved {
            name: copy_name,
            is_copy: true,
        })
    }

    /// Returns a name that is the same for each repetition of this move.
    fn get_temporary_name(&self, extension: &str) -> OsString {
        let original_path = self.source.path.join(self.name);
        let key = compute_fingerprint(&[
            original_path.as_os_str().as_bytes(),
            self.target.path.as_os_str().as_bytes(),
        ]);
        format!(".poll-{key:016x}.{extension}").into()
    }
}

/// Renames `name` to `new_name` or a numbered name, which `before_rename` is told first.
fn rename_to_free_name(
    source: &Dir,
    name: &OsStr,
    target: &Dir,
    new_name: &OsStr,
    before_rename: impl Fn(&OsStr),
) -> io::Result<OsString> {
    let mut candidate = new_name.to_owned();
    let mut lowest_number = 1;
    loop {
        before_rename(&candidate);
        match rename_writable(source, name, target, &candidate) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            result => return result.map(|()| candidate),
        }
        // The lower bound ensures progress where a cache denies that a taken name exists.
        let number = find_free_number(|number| {
            let numbered_name = format_numbered_name(new_name, number);
            Ok(number < lowest_number || target.find_entry(&numbered_name)?.is_some())
        })?;
        candidate = format_numbered_name(new_name, number);
        lowest_number = number + 1;
    }
}

/// Like `Dir::rename_entry`, also for a read-only directory, whose `..` entry has to change.
pub fn rename_writable(
    source: &Dir,
    name: &OsStr,
    target: &Dir,
    new_name: &OsStr,
) -> io::Result<()> {
    let error = match source.rename_entry(name, target, new_name) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => error,
        result => return result,
    };
    let Ok(directory) = source.open_child(name) else {
        return Err(error);
    };
    let mode = Mode::from_raw_mode(fs::fstat(&directory)?.st_mode);
    if mode.contains(Mode::WUSR) || fs::fchmod(&directory, mode | Mode::WUSR).is_err() {
        return Err(error);
    }
    let result = source.rename_entry(name, target, new_name);
    let _ = fs::fchmod(&directory, mode);
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Fixture {
        source: Dir,
        target: Dir,
        journal: Dir,
        _temp_directory: tempfile::TempDir,
    }

    impl Fixture {
        fn create() -> io::Result<Self> {
            let temp_directory = tempfile::tempdir()?;
            let root = Dir::open(temp_directory.path())?;
            Ok(Self {
                source: root.create_subdirectory("source", 0o700)?,
                target: root.create_subdirectory("target", 0o700)?,
                journal: root.create_subdirectory("journal", 0o700)?,
                _temp_directory: temp_directory,
            })
        }

        fn get_transfer(&self) -> Transfer<'_> {
            Transfer {
                source: &self.source,
                name: "a.csv".as_ref(),
                target: &self.target,
                journal: &self.journal,
            }
        }
    }

    fn list_names(directory: &Dir) -> io::Result<Vec<OsString>> {
        let entries = directory.open_subdirectory("")?.list_entries()?;
        Ok(entries.into_iter().map(|(name, _)| name).collect())
    }

    #[test]
    fn repeated_name_is_numbered_in_order() -> io::Result<()> {
        let fixture = Fixture::create()?;
        for number in 0..20 {
            fixture
                .source
                .write_file("a.csv".as_ref(), &[number as u8])?;
            let moved = fixture.get_transfer().move_entry("a.csv".as_ref())?;
            assert_eq!(moved.name, format_numbered_name("a.csv".as_ref(), number));
        }
        assert_eq!(fixture.target.read_file("a.csv".as_ref())?, Some(vec![0]));
        Ok(())
    }

    #[test]
    fn move_interrupted_after_the_final_rename_makes_no_second_copy() -> io::Result<()> {
        let fixture = Fixture::create()?;
        let transfer = fixture.get_transfer();
        fixture.source.write_file("a.csv".as_ref(), b"data")?;
        fixture.target.write_file("a.csv".as_ref(), b"data")?;
        fixture
            .journal
            .write_file(&transfer.get_temporary_name("copy"), b"a.csv")?;
        let moved = transfer.move_by_copy("a.1.csv".as_ref(), GroupPolicy::Preserve)?;
        assert_eq!(moved.name, "a.csv");
        assert_eq!(list_names(&fixture.target)?, ["a.csv"]);
        assert!(list_names(&fixture.source)?.is_empty());
        assert!(list_names(&fixture.journal)?.is_empty());
        Ok(())
    }

    #[test]
    fn move_interrupted_before_the_final_rename_is_repeated() -> io::Result<()> {
        let fixture = Fixture::create()?;
        let transfer = fixture.get_transfer();
        fixture.source.write_file("a.csv".as_ref(), b"new!")?;
        fixture.target.write_file("a.csv".as_ref(), b"old!")?;
        fixture
            .target
            .write_file(&transfer.get_temporary_name("partial"), b"new!")?;
        fixture
            .journal
            .write_file(&transfer.get_temporary_name("copy"), b"a.csv")?;
        transfer.move_by_copy("a.csv".as_ref(), GroupPolicy::Preserve)?;
        assert_eq!(list_names(&fixture.target)?, ["a.1.csv", "a.csv"]);
        assert_eq!(
            fixture.target.read_file("a.1.csv".as_ref())?.unwrap(),
            b"new!"
        );
        Ok(())
    }
}
