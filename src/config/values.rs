//! Value types that have the same syntax in a flag and in a key.

use serde::de::{self, Deserialize, Deserializer, IntoDeserializer, Visitor};
use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

/// Implements serde for a type through its `FromStr` and `Display`. A bare number or boolean is
/// read as its text.
macro_rules! serialize_as_text {
    ($type:ty, $expected:literal) => {
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                from.deserialize_any($crate::config::values::TextVisitor(
                    $expected,
                    Default::default(),
                ))
            }
        }
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                to.collect_str(self)
            }
        }
    };
}
pub(crate) use serialize_as_text;

/// Parses a scalar with `FromStr`. The first field describes the expected value.
pub(super) struct TextVisitor<T>(pub &'static str, pub PhantomData<T>);

impl<T: FromStr<Err = String>> Visitor<'_> for TextVisitor<T> {
    type Value = T;
    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(self.0)
    }
    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse()
            .map_err(|reason| E::custom(format!("invalid value '{text}': {reason}")))
    }
    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
    fn visit_bool<E: de::Error>(self, value: bool) -> Result<T, E> {
        self.visit_str(&value.to_string())
    }
    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

/// A duration as users write it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DurationArg(pub Duration);

impl FromStr for DurationArg {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        const MAX_DURATION: Duration = Duration::from_secs(3660 * 86400);
        let text = text.trim();
        let duration = match text.parse() {
            Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
            // The library would read `5M` as months.
            Err(_) => humantime::parse_duration(&text.to_lowercase()).ok(),
        };
        match duration {
            Some(duration) if duration <= MAX_DURATION => Ok(Self(duration)),
            Some(_) => Err("the maximum duration is ten years".into()),
            None => Err("write a duration such as 500ms, 30s, 2m, 1h30m or 7d".into()),
        }
    }
}

impl std::fmt::Display for DurationArg {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&crate::util::text::format_duration(self.0))
    }
}

serialize_as_text!(DurationArg, "a duration such as \"30s\"");

/// A whole number from 1 to 10,000.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count(pub u32);

impl FromStr for Count {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().parse() {
            Ok(count @ 1..=10_000) => Ok(Self(count)),
            _ => Err("write a whole number from 1 to 10000".into()),
        }
    }
}

impl std::fmt::Display for Count {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

serialize_as_text!(Count, "a whole number");

/// A size in bytes, such as `10MiB`. Units are binary, except for `kB`, `MB` and `GB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ByteSize(pub u64);

impl FromStr for ByteSize {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        const EXPECTED: &str = "write a size such as 500KiB, 10MiB or 1GiB";
        let text = text.trim().to_lowercase();
        let number = text.trim_end_matches(char::is_alphabetic);
        let unit_bytes: u64 = match &text[number.len()..] {
            "" | "b" => 1,
            "k" | "kib" => 1 << 10,
            "m" | "mib" => 1 << 20,
            "g" | "gib" => 1 << 30,
            "kb" => 1_000,
            "mb" => 1_000_000,
            "gb" => 1_000_000_000,
            _ => return Err(EXPECTED.into()),
        };
        let bytes = number.trim().parse::<f64>().or(Err(EXPECTED))? * unit_bytes as f64;
        if !(0.0..u64::MAX as f64).contains(&bytes) {
            return Err(EXPECTED.into());
        }
        Ok(Self(bytes.ceil() as u64))
    }
}

impl std::fmt::Display for ByteSize {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

serialize_as_text!(ByteSize, "a size such as \"10MiB\"");

/// A maximum number of starts per period, such as `5/s` or `100/15m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    count: u32,
    period: Duration,
}

impl Rate {
    /// Returns the time between two evenly spaced starts.
    pub fn get_interval(self) -> Duration {
        self.period / self.count
    }
}

impl FromStr for Rate {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        const EXPECTED: &str =
            "write a positive whole number per period, such as 5/s, 30/m or 100/h";
        let (count, period) = text.split_once('/').ok_or(EXPECTED)?;
        let count = count.trim().parse().or(Err(EXPECTED))?;
        let period = period.trim();
        let DurationArg(period) = if period.starts_with(char::is_alphabetic) {
            format!("1{period}").parse()
        } else {
            period.parse()
        }
        .or(Err(EXPECTED))?;
        if count == 0 || period.is_zero() {
            return Err(EXPECTED.into());
        }
        Ok(Self { count, period })
    }
}

impl std::fmt::Display for Rate {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}/{}", self.count, DurationArg(self.period))
    }
}

serialize_as_text!(Rate, "a rate such as \"5/s\"");

/// Accepts one string where a list is allowed.
pub fn one_or_many<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    from: D,
) -> Result<Vec<T>, D::Error> {
    struct ListVisitor<T>(PhantomData<T>);
    impl<'de, T: Deserialize<'de>> Visitor<'de> for ListVisitor<T> {
        type Value = Vec<T>;
        fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            f.write_str("a string or a list of strings")
        }
        fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
            T::deserialize(text.into_deserializer()).map(|one| vec![one])
        }
        fn visit_seq<A: de::SeqAccess<'de>>(self, list: A) -> Result<Vec<T>, A::Error> {
            Vec::deserialize(de::value::SeqAccessDeserializer::new(list))
        }
    }
    from.deserialize_any(ListVisitor(PhantomData))
}

/// Resolves a path as written: `~/` is the home directory, and a relative one starts at `base`.
pub fn resolve_path(base: &Path, path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), std::env::var_os("HOME")) {
        (Ok(rest), Some(home)) => Path::new(&home).join(rest),
        _ => base.join(path),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_with_binary_and_decimal_units() {
        for (text, bytes) in [
            ("0", 0),
            ("512", 512),
            ("1.5k", 1536),
            ("10 MiB", 10 << 20),
            ("2MB", 2_000_000),
        ] {
            assert_eq!(text.parse(), Ok(ByteSize(bytes)), "{text}");
        }
        for text in ["", "-1", "MiB", "1e30", "5 apples", "inf", "1,5M"] {
            assert!(text.parse::<ByteSize>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_rate_yields_the_interval_between_starts() {
        for (text, millis) in [
            ("5/s", 200),
            ("30/m", 2000),
            ("2 / hour", 1_800_000),
            ("100/15m", 9000),
        ] {
            assert_eq!(
                text.parse().map(Rate::get_interval),
                Ok(Duration::from_millis(millis)),
                "{text}"
            );
        }
        for text in ["5", "0/s", "5/0", "5/", "-1/s", "0.5/s", "5/x"] {
            assert!(text.parse::<Rate>().is_err(), "{text}");
        }
    }

    #[test]
    fn durations_parse_with_units_or_as_seconds() {
        let good = [
            ("500ms", 500),
            ("2m", 120_000),
            ("5M", 300_000),
            ("1h30m", 5_400_000),
            ("7d", 604_800_000),
            ("0", 0),
            ("1.5", 1500),
        ];
        for (text, millis) in good {
            assert_eq!(
                text.parse(),
                Ok(DurationArg(Duration::from_millis(millis))),
                "{text}"
            );
        }
        for text in [
            "",
            "-1",
            "soon",
            "nan",
            "inf",
            "1e30",
            "99999999999999d",
            "11y",
        ] {
            assert!(text.parse::<DurationArg>().is_err(), "{text}");
        }
    }
}
