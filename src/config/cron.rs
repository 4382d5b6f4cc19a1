//! The five time fields of a crontab line.

use crate::util::clock::truncate_to_seconds;
use crate::util::text::escape_for_display;
use croner::errors::CronError;
use croner::parser::{CronParser, FixedTimeRule};
use jiff::{Timestamp, tz::TimeZone};

const FIELD_NAMES: [&str; 5] = ["minute", "hour", "day of month", "month", "day of week"];
/// The lowest and the highest value of each field.
const FIELD_RANGES: [(u32, u32); 5] = [(0, 59), (0, 23), (1, 31), (1, 12), (0, 7)];
/// The names that each field accepts besides numbers, as a suffix of its range.
const VALUE_NAMES: [&str; 5] = ["", "", "", " or jan to dec", " or sun to sat"];

/// A valid crontab schedule.
///
/// It holds only text and is parsed for each query, because a parsed pattern takes kilobytes and
/// a poller may have thousands of schedules.
#[derive(Clone, Debug, PartialEq)]
pub struct Cron {
    /// The schedule as given.
    text: String,
    /// The five fields in lower case, separated by single spaces.
    fields: String,
    /// Whether the hour field is `*`. Such a schedule follows elapsed time through clock changes.
    pub is_hourly: bool,
}

impl Cron {
    /// Returns the first matching time after `time`, or `None` if the date never occurs.
    pub fn find_next_time(&self, time: Timestamp, zone: TimeZone) -> Option<Timestamp> {
        let time = truncate_to_seconds(time).to_zoned_datetime(zone);
        let next = self
            .parse_pattern(&self.fields)
            .ok()?
            .find_next_occurrence(&time, false);
        next.ok().map(|next| next.timestamp())
    }

    /// Returns false for a date that never occurs, such as 31 February.
    pub fn has_occurrence(&self) -> bool {
        self.find_next_time(Timestamp::UNIX_EPOCH, TimeZone::UTC)
            .is_some()
    }

    /// Returns a text that does not depend on spacing, letter case or the use of a nickname.
    pub fn get_normalized_text(&self) -> &str {
        &self.fields
    }

    fn parse_pattern(&self, pattern: &str) -> Result<croner::Cron, CronError> {
        // Either day field may match, unless one of them starts with `*`.
        let mut day_fields = self.fields.split(' ').skip(2).step_by(2);
        CronParser::builder()
            .dom_and_dow(day_fields.any(|field| field.starts_with('*')))
            // `5/20` means `5-59/20`.
            .sloppy_ranges(true)
            .fixed_time_rule(if self.is_hourly {
                FixedTimeRule::NoWildcard
            } else {
                FixedTimeRule::All
            })
            .build()
            .parse(pattern)
    }
}

impl std::str::FromStr for Cron {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let lowercase = text.trim().to_lowercase();
        let expanded = match lowercase.as_str() {
            "@yearly" | "@annually" => "0 0 1 1 *",
            "@monthly" => "0 0 1 * *",
            "@weekly" => "0 0 * * 0",
            "@daily" | "@midnight" => "0 0 * * *",
            "@hourly" => "0 * * * *",
            other if other.starts_with('@') => {
                return Err(
                    "use @reboot, @hourly, @daily, @weekly, @monthly, @yearly, or five fields"
                        .into(),
                );
            }
            other => other,
        };
        let fields: Vec<_> = expanded.split_whitespace().collect();
        check_separators(&fields)?;
        if fields.len() != FIELD_NAMES.len() {
            return Err(format!(
                "write five fields ({}), not {}",
                FIELD_NAMES.join(", "),
                fields.len()
            ));
        }
        let cron = Self {
            text: text.to_owned(),
            fields: fields.join(" "),
            is_hourly: matches!(fields[1], "*" | "*/1"),
        };
        if cron.parse_pattern(&cron.fields).is_ok() {
            return Ok(cron);
        }
        // The parser's error does not name the field, so parse each field alone.
        for (index, name) in FIELD_NAMES.iter().enumerate() {
            let mut pattern = ["*"; 5];
            pattern[index] = fields[index];
            if cron.parse_pattern(&pattern.join(" ")).is_err() {
                let (field, remedy) = (fields[index], format_remedy(index, fields[index]));
                return Err(format!("the {name} field '{field}' is invalid: {remedy}"));
            }
        }
        Err("the fields cannot be combined; simplify the two day fields".into())
    }
}

/// Refuses a blank inside a list, a range or a step, which has split one of `fields` in two.
pub(super) fn check_separators(fields: &[&str]) -> Result<(), String> {
    const SEPARATORS: [char; 3] = [',', '-', '/'];
    let is_split = |field: &&&str| field.starts_with(',') || field.ends_with(SEPARATORS);
    match fields.iter().find(is_split) {
        Some(field) => Err(format!(
            "the time field '{}' is incomplete; write a list or a range without blanks, such as 0,30",
            escape_for_display(field)
        )),
        None => Ok(()),
    }
}

/// Says how to correct `field`, the invalid text of the field at `index`.
fn format_remedy(index: usize, field: &str) -> String {
    let (min, max) = FIELD_RANGES[index];
    let names = VALUE_NAMES[index];
    for element in field.split(',') {
        if let Some((start, end)) = element.split_once('-')
            && let (Ok(start), Ok(end)) = (start.parse::<u32>(), end.parse::<u32>())
            && min <= end
            && end < start
            && start <= max
        {
            return format!("a range must ascend; write {start}-{max},{min}-{end}");
        }
    }
    let mut words = field.split(|character: char| !character.is_ascii_alphabetic());
    if !names.is_empty() && words.any(|word| word.len() > 3) {
        return format!("a name has three letters; use {min} to {max}{names}");
    }
    format!("use {min} to {max}{names}, in lists, ascending ranges and steps of at least 1")
}

impl std::fmt::Display for Cron {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Clocks go from 02:00 to 03:00 on 2026-03-29, and from 03:00 back to 02:00 on 2026-10-25.
    const BERLIN: &str = "CET-1CEST,M3.5.0,M10.5.0/3";

    /// Formats the next four times after the local midnight that starts `day`.
    fn format_times(text: &str, zone: &str, day: &str, format: &str) -> String {
        let (cron, zone) = (
            text.parse::<Cron>().expect(text),
            TimeZone::posix(zone).unwrap(),
        );
        let midnight = day.parse::<jiff::civil::DateTime>().unwrap();
        let start = zone.to_timestamp(midnight).unwrap();
        let times =
            std::iter::successors(Some(start), |last| cron.find_next_time(*last, zone.clone()))
                .skip(1)
                .take(4);
        times
            .map(|time| {
                time.to_zoned_datetime(zone.clone())
                    .strftime(format)
                    .to_string()
            })
            .collect::<Vec<_>>()
            .join(", ")
    }

    #[test]
    fn lists_ranges_and_steps() {
        for (text, expected) in [
            ("* * * * *", "00:01, 00:02, 00:03, 00:04"),
            ("*/25 * * * *", "00:25, 00:50, 01:00, 01:25"),
            ("10-30/10 9 * * *", "09:10, 09:20, 09:30, 09:10"),
            ("05 08,17-18 * * *", "08:05, 17:05, 18:05, 08:05"),
            ("5/20 * * * *", "00:05, 00:25, 00:45, 01:05"),
            ("*/60 * * * *", "01:00, 02:00, 03:00, 04:00"),
            (" 0\t*/7  * * * ", "07:00, 14:00, 21:00, 00:00"),
            ("@hourly", "01:00, 02:00, 03:00, 04:00"),
        ] {
            assert_eq!(
                format_times(text, "UTC0", "2026-01-01", "%H:%M"),
                expected,
                "{text}"
            );
        }
    }

    #[test]
    fn days_names_and_nicknames() {
        let sundays = "Sun 4 Jan, Sun 11 Jan, Sun 18 Jan, Sun 25 Jan";
        let weekends = "Sat 3 Jan, Sun 4 Jan, Sat 10 Jan, Sun 11 Jan";
        for (text, expected) in [
            ("0 0 * * 0", sundays),
            ("0 0 * * 7", sundays),
            ("0 0 * * Sun", sundays),
            ("@weekly", sundays),
            ("0 0 * * 6-7", weekends),
            ("0 0 * * sat-sun", weekends),
            ("0 0 * * SAT,SUN", weekends),
            (
                "0 0 * * sun-mon",
                "Sun 4 Jan, Mon 5 Jan, Sun 11 Jan, Mon 12 Jan",
            ),
            ("0 0 * * 0-7", "Fri 2 Jan, Sat 3 Jan, Sun 4 Jan, Mon 5 Jan"),
            ("0 0 * * */2", "Sat 3 Jan, Sun 4 Jan, Tue 6 Jan, Thu 8 Jan"),
            (
                "0 0 * * mon-fri",
                "Fri 2 Jan, Mon 5 Jan, Tue 6 Jan, Wed 7 Jan",
            ),
            (
                "0 0 * jul wed",
                "Wed 1 Jul, Wed 8 Jul, Wed 15 Jul, Wed 22 Jul",
            ),
            (
                "0 0 1 feb-mar,Dec *",
                "Sun 1 Feb, Sun 1 Mar, Tue 1 Dec, Mon 1 Feb",
            ),
            ("0 0 1 */3 *", "Wed 1 Apr, Wed 1 Jul, Thu 1 Oct, Fri 1 Jan"),
            (
                "0 0 31 * *",
                "Sat 31 Jan, Tue 31 Mar, Sun 31 May, Fri 31 Jul",
            ),
            (
                "0 0 29 2 *",
                "Tue 29 Feb, Sun 29 Feb, Fri 29 Feb, Wed 29 Feb",
            ),
            ("@daily", "Fri 2 Jan, Sat 3 Jan, Sun 4 Jan, Mon 5 Jan"),
            ("@monthly", "Sun 1 Feb, Sun 1 Mar, Wed 1 Apr, Fri 1 May"),
            ("@yearly", "Fri 1 Jan, Sat 1 Jan, Mon 1 Jan, Tue 1 Jan"),
            (
                "0 0 L * *",
                "Sat 31 Jan, Sat 28 Feb, Tue 31 Mar, Thu 30 Apr",
            ),
            (
                "0 0 * * 5L",
                "Fri 30 Jan, Fri 27 Feb, Fri 27 Mar, Fri 24 Apr",
            ),
            (
                "0 0 * * mon#2",
                "Mon 12 Jan, Mon 9 Feb, Mon 9 Mar, Mon 13 Apr",
            ),
            (
                "0 0 13 * */2",
                "Tue 13 Jan, Sat 13 Jun, Thu 13 Aug, Sun 13 Sep",
            ),
            // Either day field may match, unless one of them starts with a star.
            (
                "0 0 13 * fri",
                "Fri 2 Jan, Fri 9 Jan, Tue 13 Jan, Fri 16 Jan",
            ),
            (
                "0 0 1-31 * fri",
                "Fri 2 Jan, Sat 3 Jan, Sun 4 Jan, Mon 5 Jan",
            ),
            ("0 0 13 * 0-6", "Fri 2 Jan, Sat 3 Jan, Sun 4 Jan, Mon 5 Jan"),
            (
                "0 0 */2 * fri",
                "Fri 9 Jan, Fri 23 Jan, Fri 13 Feb, Fri 27 Feb",
            ),
        ] {
            assert_eq!(
                format_times(text, "UTC0", "2026-01-01", "%a %-d %b"),
                expected,
                "{text}"
            );
        }
    }

    #[test]
    fn a_time_that_daylight_saving_skips_or_repeats_runs_once() {
        for (text, day, expected) in [
            (
                "30 2 * * *",
                "2026-03-28",
                "28 02:30 CET, 29 03:00 CEST, 30 02:30 CEST, 31 02:30 CEST",
            ),
            (
                "0,30 2,3 * * *",
                "2026-03-29",
                "29 03:00 CEST, 29 03:30 CEST, 30 02:00 CEST, 30 02:30 CEST",
            ),
            (
                "30 2 * * *",
                "2026-10-24",
                "24 02:30 CEST, 25 02:30 CEST, 26 02:30 CET, 27 02:30 CET",
            ),
            (
                "*/30 2 * * *",
                "2026-10-25",
                "25 02:00 CEST, 25 02:30 CEST, 26 02:00 CET, 26 02:30 CET",
            ),
            // What runs every hour goes on doing so.
            (
                "30 * * * *",
                "2026-03-29",
                "29 00:30 CET, 29 01:30 CET, 29 03:30 CEST, 29 04:30 CEST",
            ),
            (
                "30 * * * *",
                "2026-10-25",
                "25 00:30 CEST, 25 01:30 CEST, 25 02:30 CEST, 25 02:30 CET",
            ),
            (
                "30 */1 * * *",
                "2026-10-25",
                "25 00:30 CEST, 25 01:30 CEST, 25 02:30 CEST, 25 02:30 CET",
            ),
        ] {
            assert_eq!(
                format_times(text, BERLIN, day, "%d %H:%M %Z"),
                expected,
                "{text}"
            );
        }
        let skips_midnight = "CST5CDT,M3.2.0/0,M11.1.0/1";
        assert_eq!(
            format_times("@daily", skips_midnight, "2026-03-06", "%d %H"),
            "07 00, 08 01, 09 00, 10 00"
        );
        assert_eq!(
            format_times("@daily", skips_midnight, "2026-10-30", "%d %H"),
            "31 00, 01 00, 02 00, 03 00"
        );
    }

    #[test]
    fn a_restart_in_the_repeated_hour_does_not_repeat_its_time() {
        let (cron, second_pass) = (
            "30 2 * * *".parse::<Cron>().unwrap(),
            "2026-10-25T02:10+01:00".parse().unwrap(),
        );
        let next = cron.find_next_time(second_pass, TimeZone::posix(BERLIN).unwrap());
        assert_eq!(next, "2026-10-26T02:30+01:00".parse().ok());
    }

    #[test]
    fn an_error_names_the_field() {
        for (text, expected) in [
            ("60 * * * *", "the minute field '60'"),
            ("*/0 * * * *", "the minute field '*/0'"),
            ("0 24 * * *", "the hour field '24'"),
            (
                "0 22-2 * * *",
                "'22-2' is invalid: a range must ascend; write 22-23,0-2",
            ),
            (
                "0 0 * * monday",
                "a name has three letters; use 0 to 7 or sun to sat",
            ),
            ("0, 30 * * * *", "without blanks"),
            ("0 9 - 17 * * *", "without blanks"),
            ("0 0 0 * *", "the day of month field '0'"),
            ("0 0 * 13 *", "the month field '13'"),
            ("0 0 * mon *", "the month field 'mon'"),
            ("0 0 * * 8", "the day of week field '8'"),
            ("0 0 * * é", "the day of week field 'é'"),
            ("0 0 * *", "five fields"),
            ("0 0 * * * backup.sh", "five fields"),
            ("@fortnightly", "@daily"),
        ] {
            let error = text.parse::<Cron>().expect_err(text);
            assert!(error.contains(expected), "{text}: {error}");
        }
    }
}
