//! Compares the output of `poll status` with the snapshots in `tests/snapshots`.

use cucumber::then;
use regex::Regex;

use daemon_check::World;
use daemon_check::check::ensure;

#[then(regex = r#"^status exits (\d+) and matches the snapshot "([\w-]+)"$"#)]
fn assert_status_snapshots(world: &mut World, exit_code: i32, name: String) {
    let mut settings = insta::Settings::clone_current();
    settings.set_snapshot_path("../../snapshots");
    settings.set_prepend_module_to_snapshot(false);
    settings.set_omit_expression(true);
    let _settings_guard = settings.bind_to_scope();
    for format in ["text", "json"] {
        let result = world.run_command(&format!("poll status --format {format}"));
        ensure(
            result.get_exit_code() == exit_code,
            format!("exit code {exit_code}"),
            result,
        );
        let output = result.get_stdout();
        insta::assert_snapshot!(
            format!("status-{name}-{format}"),
            mask_variable_text(world, output)
        );
    }
}

/// Replaces times, durations, pids and the root. Pids are matched by value, so a wrong pid is still
/// a difference.
fn mask_variable_text(world: &World, mut text: String) -> String {
    let mut replace_pattern = |pattern: &str, replacement: &str| {
        text = Regex::new(pattern)
            .expect("a valid pattern")
            .replace_all(&text, replacement)
            .into();
    };
    replace_pattern("[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9:.]+Z", "[TIME]");
    replace_pattern(r"(?-u)\b[0-9]+s\b", "[AGE]");
    replace_pattern(r#""counts": \[[0-9, \n]+\]"#, r#""counts": [COUNTS]"#);
    replace_pattern(r#""seconds": [0-9.e-]+"#, r#""seconds": [SUM]"#);
    for name in ["PID", "BYSTANDER"] {
        if let Some(pid) = world.env.get(name) {
            replace_pattern(&format!(r"(?-u)\b{pid}\b"), &format!("[{name}]"));
        }
    }
    text.replace(&world.env["ROOT"], "[ROOT]")
}
