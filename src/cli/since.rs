//! The value of `--since`.

use crate::config::values::DurationArg;
use jiff::civil::{DateTime, Time};
use jiff::{Timestamp, ZonedDateTime};

/// Parses a duration before the present, or a time.
pub fn parse_since(text: &str) -> Result<Timestamp, String> {
    resolve_time(text.trim(), &ZonedDateTime::now()).ok_or_else(|| {
        "write a duration such as 12h, or a time such as 22:00, 2027-01-04 or 2027-01-04T22:00:00Z"
            .to_owned()
    })
}

/// A time without an offset is in the zone of `now`. A time of day is its latest occurrence.
fn resolve_time(text: &str, now: &ZonedDateTime) -> Option<Timestamp> {
    if let Ok(DurationArg(duration)) = text.parse() {
        return now.timestamp().checked_sub(duration).ok();
    }
    if let Ok(timestamp) = text.parse() {
        return Some(timestamp);
    }
    let date_time = match text.parse::<DateTime>() {
        Ok(date_time) => date_time,
        Err(_) => match Time::strptime("%H:%M", text)
            .or_else(|_| Time::strptime("%T", text))
            .ok()?
        {
            time if time <= now.time() => now.date().to_datetime(time),
            time => now.date().yesterday().ok()?.to_datetime(time),
        },
    };
    now.time_zone().to_timestamp(date_time).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_and_times_resolve_against_the_present() {
        let now: ZonedDateTime = "2027-01-05T08:00:00+01:00[+01:00]".parse().unwrap();
        for (text, expected) in [
            ("12h", Some("2027-01-04T19:00:00Z")),
            ("2027-01-04T22:00:00Z", Some("2027-01-04T22:00:00Z")),
            ("2027-01-04 22:00", Some("2027-01-04T21:00:00Z")),
            ("2027-01-04", Some("2027-01-03T23:00:00Z")),
            ("22:00", Some("2027-01-04T21:00:00Z")),
            ("7:30:15", Some("2027-01-05T06:30:15Z")),
            ("2027-13-01", None),
            ("", None),
        ] {
            let actual = resolve_time(text, &now).map(|time| time.to_string());
            assert_eq!(actual.as_deref(), expected, "{text}");
        }
    }
}
