//! The conversions between the model's types and the rows of `schema.sql`.

use super::execute_cached;
use crate::model::claim::ClaimedInput;
use crate::model::version::InPlaceInput;
use crate::model::{
    AttemptCounters, CacheEpoch, Failure, Input, Item, ItemState, JobId, Outcome, RunHandle, RunId,
    RunRecord, RunResult, StateKind,
};
use jiff::Timestamp;
use rusqlite::types::{FromSqlError, Type};
use rusqlite::{Connection, Row, params};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::error::Error;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;
use strum::{EnumString, IntoStaticStr};

/// Builds a query whose rows `read_item` reads. `job` and `changed_at` have the indexes below.
macro_rules! select_items {
    ($clauses:literal) => {
        concat!(
            "SELECT seq, state, last_run, retry_at, state_data, attempt_count, deferral_count,
             crash_count, started_at, scheduled_at, id, name, event, ordering_key, input_kind,
             input_data, path, output_directory, reason, reason_detail, job, changed_at
             FROM items ",
            $clauses
        )
    };
}
pub(super) use select_items;
pub(super) const JOB_COLUMN: usize = 20;
pub(super) const CHANGED_AT_COLUMN: usize = 21;

#[derive(EnumString, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
enum InputKind {
    Name,
    Payload,
    Claimed,
    InPlace,
}

fn to_conversion_error(
    column: usize,
    error: impl Into<Box<dyn Error + Send + Sync>>,
) -> rusqlite::Error {
    rusqlite::Error::FromSqlConversionFailure(column, Type::Text, error.into())
}

pub(super) fn to_timestamp(milliseconds: i64) -> Timestamp {
    Timestamp::from_millisecond(milliseconds).unwrap_or_default()
}

pub(super) fn to_bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

pub(super) fn to_json(value: &impl Serialize) -> rusqlite::Result<String> {
    serde_json::to_string(value)
        .map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))
}

pub(super) fn read_json<T: DeserializeOwned>(row: &Row, column: usize) -> rusqlite::Result<T> {
    serde_json::from_str(row.get_ref(column)?.as_str()?)
        .map_err(|error| to_conversion_error(column, error))
}

pub(super) fn read_enum<T: FromStr>(row: &Row, column: usize) -> rusqlite::Result<T> {
    let text = row.get_ref(column)?.as_str()?;
    text.parse()
        .map_err(|_| to_conversion_error(column, format!("unknown value '{text}'")))
}

pub(super) fn read_path(row: &Row, column: usize) -> rusqlite::Result<Option<PathBuf>> {
    let bytes: Option<Vec<u8>> = row.get(column)?;
    Ok(bytes.map(|bytes| OsString::from_vec(bytes).into()))
}

fn read_state(row: &Row) -> rusqlite::Result<ItemState> {
    Ok(match read_enum(row, 1)? {
        StateKind::Waiting => ItemState::Waiting,
        StateKind::Running => ItemState::Running {
            run: RunId(row.get(2)?),
        },
        StateKind::Retrying => ItemState::Retrying {
            retry_at: to_timestamp(row.get(3)?),
            delay: Duration::from_millis(row.get::<_, i64>(4)?.cast_unsigned()),
        },
        StateKind::Succeeded => ItemState::Succeeded {
            run: RunId(row.get(2)?),
            unsynced: row
                .get::<_, Option<i64>>(4)?
                .map(|epoch| CacheEpoch(epoch.cast_unsigned())),
        },
        StateKind::Failing => ItemState::Failing,
        StateKind::Done => ItemState::Done,
        StateKind::Failed => ItemState::Failed,
        StateKind::Dismissed => ItemState::Dismissed,
        StateKind::Skipped => ItemState::Skipped,
    })
}

fn read_input(row: &Row) -> rusqlite::Result<Input> {
    let data = row.get_ref(15)?.as_str_or_null()?.unwrap_or_default();
    let path = read_path(row, 16)?;
    Ok(match read_enum(row, 14)? {
        InputKind::Name => Input::Inline { has_payload: false },
        InputKind::Payload => Input::Inline { has_payload: true },
        InputKind::Claimed => Input::Claimed(
            ClaimedInput::decode(path, data).map_err(|error| to_conversion_error(15, error))?,
        ),
        InputKind::InPlace => Input::InPlace(
            InPlaceInput::decode(path.ok_or(FromSqlError::InvalidType)?, data)
                .map_err(|error| to_conversion_error(15, error))?,
        ),
    })
}

/// Reads a row of `select_items!`.
pub(super) fn read_item(row: &Row) -> rusqlite::Result<Item> {
    let (summary, detail): (Option<String>, _) = (row.get(18)?, row.get(19)?);
    Ok(Item {
        seq: row.get(0)?,
        state: read_state(row)?,
        counters: AttemptCounters {
            attempt_count: row.get(5)?,
            deferral_count: row.get(6)?,
            crash_count: row.get(7)?,
        },
        attempts_started_at: to_timestamp(row.get(8)?),
        scheduled_at: row.get::<_, Option<_>>(9)?.map(to_timestamp),
        id: row.get(10)?,
        name: OsString::from_vec(row.get(11)?),
        event: read_enum(row, 12)?,
        ordering_key: row.get(13)?,
        input: read_input(row)?,
        output_directory: read_path(row, 17)?,
        reason: summary.map(|summary| Failure { summary, detail }),
    })
}

/// Inserts or updates `items`. An update keeps the row's job and payload.
pub(super) fn write_items(
    db: &Connection,
    job: JobId,
    items: &[Item],
    changed_at: Timestamp,
) -> rusqlite::Result<()> {
    let mut upsert = db.prepare_cached(
        "INSERT INTO items VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14,
             ?15, ?16, ?17, ?18, ?19, ?20, ?21, ?22, ?23)
         ON CONFLICT (seq) DO UPDATE SET is_open = ?3, state = ?4, changed_at = ?5,
             first_run = coalesce(first_run, ?6), last_run = coalesce(?6, last_run), retry_at = ?7,
             state_data = ?8, attempt_count = ?9, deferral_count = ?10, crash_count = ?11,
             started_at = ?12, scheduled_at = ?13, id = ?14, name = ?15, ordering_key = ?17,
             input_kind = ?18, input_data = ?19, path = ?20, output_directory = ?21, reason = ?22,
             reason_detail = ?23",
    )?;
    let changed_at = changed_at.as_millisecond();
    for item in items {
        let (run, retry_at, state_data) = match item.state {
            ItemState::Running { run } => (Some(run.0), None, None),
            ItemState::Retrying { retry_at, delay } => {
                let delay = i64::try_from(delay.as_millis()).unwrap_or(i64::MAX);
                (None, Some(retry_at.as_millisecond()), Some(delay))
            }
            ItemState::Succeeded { run, unsynced } => {
                let epoch = unsynced.map(|epoch| epoch.0.cast_signed());
                (Some(run.0), None, epoch)
            }
            _ => (None, None, None),
        };
        let (input_kind, input_data) = match &item.input {
            Input::Inline { has_payload: false } => (InputKind::Name, None),
            Input::Inline { has_payload: true } => (InputKind::Payload, None),
            Input::Claimed(input) => (InputKind::Claimed, Some(input.encode())),
            Input::InPlace(input) => (InputKind::InPlace, Some(input.encode())),
        };
        let reason = item.reason.as_ref();
        upsert.execute(params![
            item.seq,
            job.0,
            !item.state.is_closed(),
            <&str>::from(item.state.get_kind()),
            changed_at,
            run,
            retry_at,
            state_data,
            item.counters.attempt_count,
            item.counters.deferral_count,
            item.counters.crash_count,
            item.attempts_started_at.as_millisecond(),
            item.scheduled_at.map(Timestamp::as_millisecond),
            item.id,
            item.name.as_bytes(),
            <&str>::from(item.event),
            item.ordering_key,
            <&str>::from(input_kind),
            input_data,
            item.get_path().map(to_bytes),
            item.output_directory.as_deref().map(to_bytes),
            reason.map(|reason| &reason.summary),
            reason.and_then(|reason| reason.detail.as_ref()),
        ])?;
    }
    Ok(())
}

/// Inserts or updates `run`.
pub(super) fn write_run(db: &Connection, job: JobId, run: &RunRecord) -> rusqlite::Result<()> {
    let result = run.result.as_ref();
    let handle: Option<&RunHandle> = match result {
        Some(_) => None,
        None => run.handle.as_ref(),
    };
    let outcome: Option<Outcome> = result.map(|result| result.outcome);
    execute_cached(
        db,
        "INSERT INTO runs VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?12, ?10, ?11)
         ON CONFLICT (id) DO UPDATE SET started_at = ?3, is_crash_exempt = ?4, handle = ?5,
             outcome = ?6, exit_code = ?7, microseconds = ?8, summary = ?9, items = ?10,
             output = ?11, detail = ?12",
        params![
            run.id.0,
            job.0,
            run.started_at.as_millisecond(),
            run.is_crash_exempt,
            handle.map(to_json).transpose()?,
            outcome.map(<&str>::from),
            result.and_then(|result| result.exit_code),
            result.map(|result| result.duration.as_micros() as i64),
            result.map(|result| &result.reason.summary),
            to_json(&run.items)?,
            result.map(|result| &result.output),
            result.and_then(get_distinct_detail),
        ],
    )?;
    Ok(())
}

/// Returns the detail of the reason, unless it only repeats the last line of the output.
fn get_distinct_detail(result: &RunResult) -> Option<&str> {
    let last_line = result.output.lines().next_back().unwrap_or_default();
    let detail = result.reason.detail.as_deref();
    detail.filter(|detail| !last_line.starts_with(detail))
}
