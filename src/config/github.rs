//! The settings of a job that reads GitHub. Names are case-insensitive.

use super::spec::JobSpec;
use crate::util::text::escape_for_display;
use anyhow::{Context, Result, bail, ensure};
use std::fmt;

const PUBLIC_HOST: &str = "github.com";

/// The settings of a job that reads GitHub.
#[derive(Clone, Debug, PartialEq)]
pub struct GitHubConfig {
    /// The repositories, without duplicates.
    pub repos: Vec<Repo>,
    /// The label that marks an issue or pull request.
    pub label: String,
    /// The logins whose issues and comments count.
    pub authorized_users: Vec<String>,
}

/// A repository. Both fields can be put into a URL without escaping.
#[derive(Clone, Debug, PartialEq)]
pub struct Repo {
    /// The host name, in lower case.
    pub host: String,
    /// `OWNER/REPO`, as the user spelled it.
    pub name: String,
}

impl GitHubConfig {
    /// Validates the GitHub keys of `spec`.
    pub fn new(spec: &JobSpec) -> Result<Self> {
        let mut repos = Vec::<Repo>::new();
        for text in &spec.github {
            let repo = Repo::parse(text)?;
            if !repos.iter().any(|other| other.get_key() == repo.get_key()) {
                repos.push(repo);
            }
        }
        let label = spec.label.clone().filter(|label| !label.trim().is_empty());
        let label = label.context("github needs a label; add --label LABEL")?;
        ensure!(
            !label.contains(','),
            "GitHub would read '{}' as several labels; use one without a comma",
            escape_for_display(&label)
        );
        ensure!(
            !spec.authorized_user.is_empty(),
            "--github {} requires at least one --authorized-user LOGIN",
            escape_for_display(spec.github.join(", "))
        );
        for login in &spec.authorized_user {
            let is_login = is_valid_name(login.strip_suffix("[bot]").unwrap_or(login));
            ensure!(
                is_login,
                "'{}' is not a login; give --authorized-user once for each, without @",
                escape_for_display(login)
            );
            ensure!(
                !login.eq_ignore_ascii_case("ghost"),
                "'ghost' stands for every deleted account; remove it"
            );
        }
        Ok(Self {
            repos,
            label,
            authorized_users: spec.authorized_user.clone(),
        })
    }

    /// Returns true if `full_name` (`OWNER/REPO`) is one of `repos`, on any host.
    pub fn reads_repository(&self, full_name: &str) -> bool {
        self.repos
            .iter()
            .any(|repo| repo.name.eq_ignore_ascii_case(full_name))
    }

    /// Returns true if `login` is one of `authorized_users`.
    pub fn is_authorized(&self, login: &str) -> bool {
        self.authorized_users
            .iter()
            .any(|user| user.eq_ignore_ascii_case(login))
    }
}

impl Repo {
    fn parse(text: &str) -> Result<Self> {
        let parts: Vec<_> = text.split('/').collect();
        let (host, owner, name) = match parts[..] {
            // No owner has a dot, so `github.com/OWNER` lacks its repo.
            [owner, name]
                if !owner.contains('.') && parts.iter().all(|part| is_valid_name(part)) =>
            {
                (PUBLIC_HOST, owner, name)
            }
            [host, owner, name] if parts.iter().all(|part| is_valid_name(part)) => {
                (host, owner, name)
            }
            _ => bail!(
                "'{}' is not a repo; write OWNER/REPO or HOST/OWNER/REPO",
                escape_for_display(text)
            ),
        };
        Ok(Self {
            host: host.to_ascii_lowercase(),
            name: format!("{owner}/{name}"),
        })
    }

    /// Returns a text that is equal for every spelling of one repository.
    pub fn get_key(&self) -> String {
        format!("{}/{}", self.host, self.name.to_ascii_lowercase())
    }
}

impl fmt::Display for Repo {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.host == PUBLIC_HOST {
            f.write_str(&self.name)
        } else {
            write!(f, "{}/{}", self.host, self.name)
        }
    }
}

fn is_valid_name(text: &str) -> bool {
    !matches!(text, "" | "." | "..")
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_config(repos: &[&str], login: &str) -> Result<GitHubConfig> {
        let (github, authorized_user) = (
            repos.iter().map(|repo| repo.to_string()).collect(),
            vec![login.into()],
        );
        GitHubConfig::new(&JobSpec {
            github,
            authorized_user,
            label: Some("agent".into()),
            ..JobSpec::default()
        })
    }

    #[test]
    fn spellings_of_one_repo_are_read_once() {
        let github = create_config(
            &[
                "Acme/App",
                "GitHub.com/acme/app",
                "git.example/acme/.github",
            ],
            "maintainer",
        )
        .unwrap();
        let shown: Vec<_> = github.repos.iter().map(Repo::to_string).collect();
        assert_eq!(shown, ["Acme/App", "git.example/acme/.github"]);
        assert!(
            github.reads_repository("ACME/app")
                && github.reads_repository("acme/.github")
                && !github.reads_repository("acme/other")
        );
    }

    #[test]
    fn what_could_change_a_url_is_not_a_repo() {
        for text in [
            "app",
            "acme/",
            "acme/..",
            "acme/app?x",
            "{owner}/app",
            "github.com/acme",
            "https://h/acme/app",
        ] {
            assert!(create_config(&[text], "maintainer").is_err(), "{text}");
        }
    }

    #[test]
    fn a_bot_is_not_the_user_of_the_same_name() {
        let github = create_config(&["acme/app"], "Builder[bot]").unwrap();
        assert!(github.is_authorized("builder[bot]") && !github.is_authorized("builder"));
    }
}
