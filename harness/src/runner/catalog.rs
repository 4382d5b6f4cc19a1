//! Parses feature files, built-in or on disk, into a flat list of scenarios.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, anyhow, ensure};
use clap::ValueEnum;
use cucumber::feature::Ext;
use cucumber::gherkin::{Feature, GherkinEnv, Step};

use super::lint;
use super::tags::{Level, SOURCES};
use crate::project::resolve_in_project;
use crate::subject::{CommandKey, Mode};

macro_rules! embed_features {
    ($($name:literal),* $(,)?) => {
        [$((
            concat!("features/1-daemon/", $name, ".feature"),
            include_str!(concat!("../../../features/1-daemon/", $name, ".feature")),
        )),*]
    };
}

/// The path and text of each built-in feature file.
const BUILT_IN_FEATURES: &[(&str, &str)] = &embed_features![
    "1-detaching",
    "2-inheritance",
    "3-starting",
    "4-single-instance",
    "5-stale-files",
    "6-status",
    "7-stopping",
    "8-logs",
    "foreground",
    "notify",
    "pid1",
];

/// One scenario, or one example of an outline.
pub struct Scenario {
    /// `directory::file`.
    pub feature: String,
    /// Unique within the feature.
    pub title: String,
    /// The prose under the title: why an operator would care.
    pub rationale: Option<String>,
    pub file: PathBuf,
    /// Without the `@`, including those of the feature and the rule.
    pub tags: Vec<String>,
    /// Including the backgrounds.
    pub steps: Vec<Step>,
}

impl Scenario {
    pub fn has_tag(&self, tag: &str) -> bool {
        self.tags.iter().any(|own_tag| own_tag == tag)
    }

    pub fn get_level(&self) -> Option<Level> {
        self.tags.iter().filter_map(|tag| tag.parse().ok()).min()
    }

    pub fn get_source(&self) -> Option<&'static str> {
        SOURCES
            .iter()
            .find(|(tag, _)| self.has_tag(tag))
            .map(|(_, name)| *name)
    }

    /// Returns the command that this scenario shows to work, from its `@control-KEY` tag.
    pub fn get_controlled_command(&self) -> Option<CommandKey> {
        self.tags
            .iter()
            .find_map(|tag| tag.strip_prefix("control-")?.parse().ok())
    }

    /// Returns true if the scenario is tagged with `mode`, or with no mode at all.
    pub fn applies_to_mode(&self, mode: Mode) -> bool {
        let is_tagged = |mode: &Mode| self.has_tag(&mode.to_string());
        is_tagged(&mode) || !Mode::value_variants().iter().any(is_tagged)
    }

    /// Returns true if the scenario runs the subject's commands.
    pub fn uses_subject(&self) -> bool {
        self.steps
            .iter()
            .any(|step| step.value == "the daemon is installed")
    }
}

/// Lists the files with `extension` at any depth of `directory`, sorted by path.
pub fn list_files(directory: &Path, extension: &str) -> anyhow::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    let entries = directory.read_dir();
    for entry in entries.with_context(|| format!("cannot read {}", directory.display()))? {
        let entry = entry?;
        let path = entry.path();
        if entry.file_type()?.is_dir() {
            files.extend(list_files(&path, extension)?);
        } else if path.extension().is_some_and(|actual| actual == extension) {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}

pub fn load_built_in() -> anyhow::Result<Vec<Rc<Scenario>>> {
    let mut scenarios = Vec::new();
    for (path, text) in BUILT_IN_FEATURES {
        scenarios.extend(parse_feature(Path::new(path), text)?);
    }
    Ok(scenarios)
}

/// Appends the scenarios below `directory`, except those that `scenarios` has under the same name
/// and with the same steps.
pub fn add_directory(scenarios: &mut Vec<Rc<Scenario>>, directory: &Path) -> anyhow::Result<()> {
    let files = list_files(directory, "feature")?;
    ensure!(
        !files.is_empty(),
        "{} contains no .feature file",
        directory.display()
    );
    let previous_count = scenarios.len();
    for file in files {
        let text = std::fs::read_to_string(&file)
            .with_context(|| format!("cannot read {}", file.display()))?;
        for new in parse_feature(&file, &text)? {
            let is_duplicate = |old: &Rc<Scenario>| {
                (&old.title, &old.feature, &old.steps) == (&new.title, &new.feature, &new.steps)
            };
            if !scenarios[..previous_count].iter().any(is_duplicate) {
                scenarios.push(new);
            }
        }
    }
    Ok(())
}

fn parse_feature(file: &Path, text: &str) -> anyhow::Result<Vec<Rc<Scenario>>> {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n") + "\n";
    let parsed = Feature::parse(&text, GherkinEnv::default())
        .map_err(|error| anyhow!("{}: invalid Gherkin: {error}", file.display()))?;
    lint::validate_feature(file, &text, &parsed)?;
    let parsed = parsed
        .expand_examples()
        .map_err(|error| anyhow!("{}: {error}", file.display()))?;
    let absolute_path = std::path::absolute(file)?;
    let directory_name = absolute_path
        .parent()
        .and_then(Path::file_name)
        .unwrap_or_default();
    let file_stem = file.file_stem().unwrap_or_default();
    let feature = format!("{}::{}", directory_name.display(), file_stem.display());

    let mut definitions: Vec<_> = parsed
        .scenarios
        .iter()
        .map(|scenario| (None, scenario))
        .collect();
    for rule in &parsed.rules {
        definitions.extend(rule.scenarios.iter().map(|scenario| (Some(rule), scenario)));
    }
    let mut scenarios = Vec::new();
    for (index, (rule, scenario)) in definitions.iter().enumerate() {
        let same_titles = definitions[..index]
            .iter()
            .filter(|(_, other)| other.name == scenario.name);
        let title = match same_titles.count() {
            0 => scenario.name.clone(),
            count => format!("{} #{}", scenario.name, count + 1),
        };
        let backgrounds = parsed
            .background
            .iter()
            .chain(rule.and_then(|rule| rule.background.as_ref()));
        let steps = backgrounds
            .flat_map(|background| &background.steps)
            .chain(&scenario.steps);
        let rule_tags = rule.iter().flat_map(|rule| &rule.tags);
        let join_lines = |prose: &String| prose.split_whitespace().collect::<Vec<_>>().join(" ");
        scenarios.push(Rc::new(Scenario {
            feature: feature.clone(),
            title,
            rationale: scenario.description.as_ref().map(join_lines),
            file: file
                .strip_prefix(resolve_in_project(""))
                .unwrap_or(file)
                .into(),
            tags: parsed
                .tags
                .iter()
                .chain(rule_tags)
                .chain(&scenario.tags)
                .cloned()
                .collect(),
            steps: steps.cloned().collect(),
        }));
    }
    Ok(scenarios)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_feature_file_is_embedded() {
        let mut scenarios = load_built_in().unwrap();
        let embedded_count = scenarios.len();
        let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../features/1-daemon");
        add_directory(&mut scenarios, &directory).unwrap();
        assert_eq!(scenarios.len(), embedded_count);
    }

    #[test]
    fn every_feature_file_in_the_repository_loads() {
        for directory in ["../features", "../tests"] {
            let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join(directory);
            add_directory(&mut Vec::new(), &directory).unwrap();
        }
    }

    #[test]
    fn built_in_scenarios_have_a_unique_title_a_level_a_source_and_a_fault() {
        let mut titles = HashSet::new();
        for scenario in load_built_in().unwrap() {
            let title = &scenario.title;
            assert!(titles.insert(title.clone()), "{title}");
            assert!(scenario.get_level().is_some(), "{title}");
            assert!(scenario.get_source().is_some(), "{title}");
            assert!(scenario.rationale.is_some(), "{title}");
            assert!(
                scenario.tags.iter().any(|tag| tag.starts_with("catches-")),
                "{title}"
            );
        }
    }

    #[test]
    fn a_byte_order_mark_crlf_and_no_final_newline_are_accepted() {
        let text = "\u{feff}Feature: F\r\n  Scenario: S\r\n    Given a\r\n    Then b";
        let scenarios = parse_feature(Path::new("d/f.feature"), text).unwrap();
        let steps: Vec<_> = scenarios[0].steps.iter().map(|step| &step.value).collect();
        assert_eq!(steps, ["a", "b"]);
    }
}
