//! A deterministic simulation. It drives the real `JobMachine` against a model ledger, store and
//! executor, with a crash or an I/O error possible at every effect, and with reloads, stops and
//! clock steps. `SIMULATION_SEEDS=FIRST..LAST` selects the schedules.

mod checks;
mod effects;
mod ledger;
mod schedule;
mod world;

pub use ledger::ModelLedger;

use std::ops::Range;

const DEFAULT_SEEDS: Range<u64> = 0..3000;

/// SplitMix64, so that a seed means the same schedule in every build.
pub struct Rng(u64);

impl Rng {
    fn next_number(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    fn choose_index(&mut self, count: usize) -> usize {
        (self.next_number() % count as u64) as usize
    }

    fn choose_value<T: Copy>(&mut self, values: &[T]) -> T {
        values[self.choose_index(values.len())]
    }

    /// Returns true with a probability of `percent` in 100.
    fn is_chosen(&mut self, percent: usize) -> bool {
        self.choose_index(100) < percent
    }
}

fn get_seeds() -> Range<u64> {
    let Ok(text) = std::env::var("SIMULATION_SEEDS") else {
        return DEFAULT_SEEDS;
    };
    let (first, last) = text
        .split_once("..")
        .expect("SIMULATION_SEEDS is FIRST..LAST");
    first.parse().expect("a seed")..last.parse().expect("a seed")
}

#[test]
fn every_schedule_keeps_the_promise() {
    for seed in get_seeds() {
        let result = std::panic::catch_unwind(|| schedule::run_schedule(seed));
        assert!(
            result.is_ok(),
            "trace it with SIMULATION_SEEDS={seed}..{} SIMULATION_TRACE=1",
            seed + 1
        );
    }
}
