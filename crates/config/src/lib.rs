//! The macro language of configuration and submit files, and the table of knobs.
//!
//! ```
//! let config = kuntur_config::Config::parse("HOURS = 2\nPRIORITY_HALFLIFE = $(HOURS) * 3600")?;
//! assert_eq!(config.get_required::<f64>("priority_halflife")?, 7200.0);
//! assert_eq!(config.get_integer("NEGOTIATOR_INTERVAL")?, Some(60));
//! # Ok::<(), kuntur_config::Error>(())
//! ```

mod address;
mod check;
mod config;
mod detect;
mod diagnostic;
pub mod htcondor;
pub mod knobs;
mod listing;
mod load;
mod local_files;
pub mod macros;
mod policies;
mod predefined;
mod setting;
mod typos;
mod unsatisfiable;
mod user_maps;

pub use address::{find_interface_address, list_interfaces, split_address};
pub use config::{Config, IgnoredSetting};
pub use detect::{get_distribution_name, parse_os_version};
pub use diagnostic::{Error, Origin, Warning, find_closest_name, format_suggestion};
pub use setting::Setting;
