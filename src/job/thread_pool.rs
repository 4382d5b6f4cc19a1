//! Threads that start on demand and exit when they are idle. A task never waits for another, so
//! one that hangs delays nothing else.

use crate::util::lock_mutex;
use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

/// How long a thread waits for another task before it exits.
const IDLE_TIMEOUT: Duration = Duration::from_millis(100);

pub type Task = Box<dyn FnOnce() + Send>;

struct Pool {
    tasks: VecDeque<Task>,
    /// The threads that will look at `tasks` before they exit.
    idle_count: usize,
}

static POOL: Mutex<Pool> = Mutex::new(Pool {
    tasks: VecDeque::new(),
    idle_count: 0,
});
static TASK_ADDED: Condvar = Condvar::new();

/// Runs `task` on another thread. Returns it if no thread can be created.
pub fn spawn_task(task: Task) -> Result<(), Task> {
    let mut pool = lock_mutex(&POOL);
    if pool.idle_count <= pool.tasks.len() {
        let builder = std::thread::Builder::new().name("job".into());
        if builder.spawn(run_tasks).is_err() {
            return Err(task);
        }
        pool.idle_count += 1;
    }
    pool.tasks.push_back(task);
    drop(pool);
    TASK_ADDED.notify_one();
    Ok(())
}

fn run_tasks() {
    let mut pool = lock_mutex(&POOL);
    loop {
        let waited =
            TASK_ADDED.wait_timeout_while(pool, IDLE_TIMEOUT, |pool| pool.tasks.is_empty());
        pool = waited.unwrap_or_else(PoisonError::into_inner).0;
        pool.idle_count -= 1;
        let Some(task) = pool.tasks.pop_front() else {
            return;
        };
        drop(pool);
        task();
        pool = lock_mutex(&POOL);
        pool.idle_count += 1;
    }
}
