//! The real binary, used as its users use it.

mod browser;
mod command_line;
mod confinement;
mod dashboard;
mod devices;
mod etcd;
mod evictions;
mod examples;
mod gangs;
mod harness;
mod jobs;
mod monitoring;
mod overwrites;
mod pilots;
mod pools;
mod queries;
mod rebalancing;
mod released_stores;
mod run;
mod sharing;
mod store_loss;
mod submit;
mod tools;
mod transfer;
mod what_if;
mod why;
