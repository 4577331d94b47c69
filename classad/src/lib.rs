//! The ClassAd language, in which HTCondor and Kuntur describe jobs, machines and policy.
//!
//! An [`Ad`] maps [`Name`]s to [`Expr`]essions. A [`Context`] evaluates an expression in one ad, or between two,
//! to a [`Value`].
//!
//! ```
//! use kuntur_classad::{Ad, Context, Value};
//!
//! let job: Ad = "RequestMemory = 2048\nRequirements = TARGET.Memory >= RequestMemory".parse()?;
//! let slot = Ad::new().with("Memory", 4096);
//!
//! assert!(Context::new(&job).target(&slot).attribute("Requirements").holds());
//! assert_eq!(job.value("Requirements"), Value::Undefined); // there is no slot to look at
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`read_ads`] reads the long, new and JSON forms and [`Format`] writes them. Parsing and evaluation stay within
//! [`limits`], so both can be given text from anyone.

#![warn(missing_docs)]

mod ad;
mod cache;
mod clauses;
mod eval;
mod expr;
mod format;
mod functions;
pub mod limits;
mod name;
mod names;
mod operator;
mod parse;
mod print;
pub mod printf;
mod reads;
mod serialize;
mod time;
mod value;
pub mod words;

pub use ad::Ad;
pub use clauses::Comparison;
pub use eval::{AdTable, AttributeColumn, Context, Meter};
pub use expr::{Expr, Node, Scope, Side, Tree};
pub use format::{Format, ReadError, read_ads};
pub use functions::{Function, Nature, UserMaps};
pub use name::Name;
pub use names::Key;
pub use operator::{BinaryOp, UnaryOp};
pub use parse::ParseError;
pub use reads::{Mentions, Reads};
pub use time::AbsTime;
pub use value::{Text, Value};
