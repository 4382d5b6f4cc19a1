//! Loads time zones, and refuses those that would silently mean UTC.

use crate::util::text::escape_for_display;
use anyhow::{Context, Result, bail};
use jiff::tz::TimeZone;
use std::path::Path;

const HINT: &str = "use a name such as Europe/Berlin and check that tzdata is installed, \
                    or write a full rule such as CET-1CEST,M3.5.0,M10.5.0/3";
const SYSTEM_ZONE_FILE: &str = "/etc/localtime";

/// Loads the zone `name`, which is a tzdata name or a POSIX rule.
pub fn load_time_zone(name: &str) -> Result<TimeZone> {
    let name = name.strip_prefix(':').unwrap_or(name);
    TimeZone::get(name)
        .or_else(|_| TimeZone::posix(name))
        .ok()
        .filter(|zone| !zone.is_unknown())
        .with_context(|| {
            format!(
                "cannot load the time zone '{}'; {HINT}",
                escape_for_display(name)
            )
        })
}

/// Fails if the system's zone is configured but cannot be loaded. A system with neither `TZ` nor
/// `/etc/localtime` is on UTC.
pub fn check_system_time_zone() -> Result<()> {
    if TimeZone::try_system().is_ok_and(|zone| !zone.is_unknown()) {
        return Ok(());
    }
    match std::env::var_os("TZ") {
        Some(name) if name == "UTC" => Ok(()),
        Some(name) => bail!(
            "cannot load the time zone TZ='{}'; {HINT}",
            escape_for_display(name)
        ),
        None if Path::new(SYSTEM_ZONE_FILE).symlink_metadata().is_ok() => {
            bail!(
                "cannot load the time zone in {SYSTEM_ZONE_FILE}; install tzdata, or set timezone"
            )
        }
        None => Ok(()),
    }
}
