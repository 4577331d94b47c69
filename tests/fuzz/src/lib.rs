//! Code shared by the fuzz targets.

use kuntur_classad::{Ad, Format, read_ads};
use kuntur_config::Config;

/// Changes the root directory to `FUZZ_ROOT`, which `tests/fuzz/run` sets. It contains no program, so an input cannot
/// run a command or modify any other file.
pub fn enter_chroot() {
    // Machine detection reads /proc once, and so must precede the chroot.
    Config::default();
    let root = std::env::var_os("FUZZ_ROOT").expect("start the target with tests/fuzz/run");
    std::os::unix::fs::chroot(root).and_then(|()| std::env::set_current_dir("/")).expect("cannot enter FUZZ_ROOT");
}

/// Checks that `ad` round-trips through every format as one ad with the same attribute names.
pub fn check_format_round_trips(ad: &Ad) {
    let names = |ad: &Ad| ad.iter().map(|(name, _)| name.clone()).collect::<Vec<_>>();
    // A daemon must be able to store and forward any ad that it has accepted.
    let Ok(ad) = serde_json::from_str::<Ad>(&serde_json::to_string(ad).unwrap()) else { return };
    let forwarded: Ad = serde_json::from_str(&serde_json::to_string(&ad).unwrap()).unwrap();
    assert_eq!(forwarded.to_string(), ad.to_string());
    // An empty ad is written as an empty list, and a format adds nesting levels that could exceed the parser's limit.
    if ad.is_empty() || ad.iter().any(|(_, expr)| expr.height() >= kuntur_classad::limits::MAX_NESTING / 2) {
        return;
    }
    for format in [Format::Long, Format::New, Format::Json] {
        let text = format.text(&ad);
        let read: Vec<_> = read_ads(text.as_bytes()).map(|ad| ad.map(|ad| names(&ad)).expect(&text)).collect();
        assert_eq!(read, [names(&ad)], "{text}");
    }
}
