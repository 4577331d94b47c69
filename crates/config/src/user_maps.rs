//! Loads the user maps that a daemon's configuration names.

use std::path::Path;

use kuntur_classad::UserMaps;

use crate::macros::read_file;
use crate::{Config, Error};

impl Config {
    /// Reads the maps in `<daemon>_CLASSAD_USER_MAP_NAMES`. A relative path is resolved against the directory of the
    /// configuration file.
    pub fn load_user_maps(&self, daemon: &str) -> Result<UserMaps, Error> {
        let config = self.for_daemon(daemon);
        let names_knob = format!("{daemon}_CLASSAD_USER_MAP_NAMES");
        let mut maps = UserMaps::default();
        for name in config.get_list(&names_knob) {
            let file_knob = format!("CLASSAD_USER_MAPFILE_{name}");
            let data_knob = format!("CLASSAD_USER_MAPDATA_{name}");
            if let Some(file) = config.get_text(&file_knob) {
                let path = config.get_base_directory().join(file);
                add_map_file(&mut maps, &name, &path).map_err(|error| config.error(&file_knob, error))?;
            } else if config.is_set(&data_knob) {
                let text = config.get_text(&data_knob).unwrap_or_default();
                maps.add_map(&name, &text).map_err(|error| config.error(&data_knob, error))?;
            } else {
                return Err(config.error(&names_knob, format!("neither {file_knob} nor {data_knob} is set")));
            }
        }
        Ok(maps)
    }
}

fn add_map_file(maps: &mut UserMaps, name: &str, path: &Path) -> Result<(), String> {
    maps.add_map(name, &read_file(path)?).map_err(|error| format!("{}, {error}", path.display()))
}
