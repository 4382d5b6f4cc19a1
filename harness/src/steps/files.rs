//! Files and directories in the scenario's root.

use std::collections::BTreeSet;
use std::fs;

use cucumber::gherkin::Step;
use cucumber::{given, then, when};

use super::{Text, TextAssertion, get_docstring};
use crate::check::{ensure, fail};
use crate::world::World;

#[given(regex = r#"^a directory "([^"]+)"$"#)]
fn create_directory(world: &mut World, path: Text) {
    fs::create_dir_all(world.resolve_path(path.0)).expect("the directory can be created");
}

/// The content is not empty, because many programs treat an empty file specially.
#[given(regex = r#"^a file "([^"]+)"$"#)]
fn create_file(world: &mut World, path: Text) {
    world.write_file(path.0, "content\n");
}

#[given(regex = r#"^a file "([^"]+)" with "(.*)"$"#)]
fn create_file_with_text(world: &mut World, path: Text, content: Text) {
    world.write_file(path.0, content.0);
}

#[given(regex = r#"^a file "([^"]+)" with:$"#)]
fn create_file_with_docstring(world: &mut World, path: Text, step: &Step) {
    world.write_file(path.0, get_docstring(step));
}

/// By rename, so that a running daemon never sees it partly written.
#[when(regex = r#"^a file "([^"]+)" arrives$"#)]
fn create_file_by_rename(world: &mut World, path: Text) {
    let staged = world.bin_directory.with_file_name("arriving");
    world.write_file(&staged, "content\n");
    fs::rename(staged, world.resolve_path(path.0)).expect("its directory exists");
}

#[then(regex = r#"^the (file|directory) "([^"]+)" exists$"#)]
fn assert_exists(world: &mut World, kind: String, path: Text) {
    let expected = format!("a {kind} {:?}", path.0);
    let actual =
        fs::symlink_metadata(world.resolve_path(path.0)).unwrap_or_else(|e| fail(&expected, e));
    ensure(
        actual.is_dir() == (kind == "directory"),
        expected,
        format!("{:?}", actual.file_type()),
    );
}

#[then(regex = r#"^the (?:file|directory) "([^"]+)" does not exist$"#)]
fn assert_does_not_exist(world: &mut World, path: Text) {
    let absent = fs::symlink_metadata(world.resolve_path(&path.0)).is_err();
    ensure(absent, format!("no {:?}", path.0), "that it exists");
}

#[then(regex = r#"^the file "([^"]+)" ((?:contains|does not contain|is|has|matches)\b.*)$"#)]
fn assert_file_content(world: &mut World, path: Text, assertion: String, step: &Step) {
    TextAssertion::parse(&assertion, step).assert_matches(&path.0, &world.read_file(&path.0));
}

#[then(regex = r#"^the directory "([^"]+)" is empty$"#)]
fn assert_directory_is_empty(world: &mut World, path: Text) {
    compare_entries(world, &path.0, std::iter::empty());
}

#[then(regex = r#"^the directory "([^"]+)" holds exactly "(.*)"$"#)]
fn assert_entries_from_list(world: &mut World, path: Text, names: Text) {
    compare_entries(world, &path.0, names.0.split(", "));
}

#[then(regex = r#"^the directory "([^"]+)" holds exactly:$"#)]
fn assert_entries_from_docstring(world: &mut World, path: Text, step: &Step) {
    compare_entries(world, &path.0, get_docstring(step).lines());
}

fn compare_entries<'a>(world: &World, path: &str, names: impl Iterator<Item = &'a str>) {
    let expected_names: BTreeSet<String> = names.map(String::from).collect();
    let description = format!("{path} to hold exactly {expected_names:?}");
    let entries =
        fs::read_dir(world.resolve_path(path)).unwrap_or_else(|error| fail(&description, error));
    let actual: BTreeSet<String> = entries
        .flatten()
        .map(|entry| entry.file_name().to_string_lossy().into())
        .collect();
    ensure(actual == expected_names, description, format!("{actual:?}"));
}
