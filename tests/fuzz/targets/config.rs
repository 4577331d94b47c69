//! Parses the input as a configuration, which can also include it as the file `/i`.

#![no_main]

use kuntur_config::Config;

libfuzzer_sys::fuzz_target!(init: kuntur_fuzz::enter_chroot(), |text: &str| {
    std::fs::write("/i", text).unwrap();
    let Ok(config) = Config::parse(text) else { return };
    // The daemons rely on parsing to reject every value that cannot be expanded.
    for name in config.get_names().iter().filter(|name| text.contains(*name)) {
        config.for_daemon("STARTD").get::<String>(name).unwrap();
    }
});
