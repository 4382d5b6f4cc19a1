//! Measures how much of a wait the scenario's processes spent starved of CPU or disk.
//!
//! Each sample lists the scenario's runnable threads. The interval since the previous sample counts
//! as starved, less the CPU time of the runnable thread that received the least. A sleeping daemon
//! therefore uses up its timeout in real time, and a busy one at the rate at which it is scheduled.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::kernel;

const MIN_SAMPLE_INTERVAL: Duration = Duration::from_millis(90);

/// Shared by all stopwatches, so that an outer wait benefits from the samples of an inner one.
struct Sampler {
    sampled_at: Instant,
    starved_total: Duration,
    /// The CPU time, by thread id, of each thread that was runnable at the previous sample.
    cpu_times: HashMap<i32, Duration>,
}

fn lock_sampler() -> MutexGuard<'static, Sampler> {
    static SAMPLER: LazyLock<Mutex<Sampler>> = LazyLock::new(|| {
        Mutex::new(Sampler {
            sampled_at: Instant::now(),
            starved_total: Duration::ZERO,
            cpu_times: HashMap::new(),
        })
    });
    SAMPLER.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Sampler {
    fn record_sample(&mut self, now: Instant, cpu_times: HashMap<i32, Duration>) {
        let get_progress = |(thread_id, cpu_time): (&i32, &Duration)| {
            cpu_time.saturating_sub(*self.cpu_times.get(thread_id).unwrap_or(cpu_time))
        };
        if let Some(min_progress) = cpu_times.iter().map(get_progress).min() {
            self.starved_total += (now - self.sampled_at).saturating_sub(min_progress);
        }
        (self.sampled_at, self.cpu_times) = (now, cpu_times);
    }
}

pub struct Elapsed {
    pub total: Duration,
    /// At most `total`.
    pub starved: Duration,
}

pub struct Stopwatch {
    started_at: Instant,
    starved_at_start: Duration,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self {
            started_at: Instant::now(),
            starved_at_start: lock_sampler().starved_total,
        }
    }

    pub fn read_elapsed(&self) -> Elapsed {
        let mut sampler = lock_sampler();
        let now = Instant::now();
        if now - sampler.sampled_at >= MIN_SAMPLE_INTERVAL {
            let threads = kernel::list_runnable_threads(&kernel::list_scenario_processes());
            sampler.record_sample(now, threads);
        }
        let total = now - self.started_at;
        let starved = (sampler.starved_total - self.starved_at_start).min(total);
        Elapsed { total, starved }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the starved milliseconds after samples of `(thread id, CPU ms)` taken 100 ms apart.
    fn sum_starved_ms(samples: &[&[(i32, u64)]]) -> u128 {
        let mut sampler = Sampler {
            sampled_at: Instant::now(),
            starved_total: Duration::ZERO,
            cpu_times: HashMap::new(),
        };
        for sample in samples {
            let threads = sample
                .iter()
                .map(|&(id, ms)| (id, Duration::from_millis(ms)));
            let now = sampler.sampled_at + Duration::from_millis(100);
            sampler.record_sample(now, threads.collect());
        }
        sampler.starved_total.as_millis()
    }

    #[test]
    fn sleeping_processes_are_not_starved() {
        assert_eq!(sum_starved_ms(&[&[], &[]]), 0);
    }

    #[test]
    fn a_thread_with_a_whole_core_is_starved_only_until_its_first_sample() {
        assert_eq!(sum_starved_ms(&[&[(1, 0)], &[(1, 100)], &[(1, 200)]]), 100);
    }

    #[test]
    fn the_least_scheduled_thread_decides() {
        let samples: [&[_]; 2] = [&[(1, 0), (2, 0)], &[(1, 100), (2, 10)]];
        assert_eq!(sum_starved_ms(&samples), 190);
    }
}
