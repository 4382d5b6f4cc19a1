//! Tests of the machine as plain calls. Each asserts the exact sequence of effects.

mod cycle;
mod fixture;
mod intake;
mod outage;
mod runs;
mod status;
mod store;
