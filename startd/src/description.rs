//! The slot attributes that describe the machine's processor, its operating system and the startd.

use std::fs::File;
use std::io::{BufRead, BufReader};

use kuntur_classad::Ad;
use kuntur_model::version;
use nix::sys::sysinfo::sysinfo;
use sysinfo::System;

/// The flags that HTCondor publishes as `has_<flag>`.
const PUBLISHED_FLAGS: [&str; 8] = ["ssse3", "sse4_1", "sse4_2", "avx", "avx2", "avx512f", "avx512dq", "avx512_vnni"];
/// The flags that each x86-64 microarchitecture level adds to the previous one, as `/proc/cpuinfo` names them.
const LEVEL_FLAGS: [&str; 4] = [
    "lm sse2",
    "cx16 lahf_lm pni popcnt sse4_1 sse4_2 ssse3",
    "abm avx avx2 bmi1 bmi2 f16c fma movbe xsave",
    "avx512bw avx512cd avx512dq avx512f avx512vl",
];

pub fn describe_machine() -> Ad {
    let mut ad = version::get_attributes().with("DaemonStartTime", jiff::Timestamp::now().as_second());
    ad.extend(System::kernel_version().ok().map(|release| ("UtsnameRelease", release)));
    let os_name = System::name().ok().zip(System::os_version().ok());
    ad.extend(os_name.map(|(name, version)| ("OpSysLongName", format!("{name} {version}"))));
    if let Ok(memory) = sysinfo() {
        ad.set("TotalVirtualMemory", ((memory.ram_total() + memory.swap_total()) / 1024) as i64);
    }
    if let Ok(cpuinfo) = File::open("/proc/cpuinfo") {
        ad.update(&describe_processor(BufReader::new(cpuinfo)));
    }
    ad
}

/// Reads only the first processor of `cpuinfo`, because the kernel takes long to format hundreds.
fn describe_processor(cpuinfo: impl BufRead) -> Ad {
    let mut ad = Ad::new();
    for line in cpuinfo.lines().map_while(Result::ok).take_while(|line| !line.is_empty()) {
        let Some((key, value)) = line.split_once(':') else { continue };
        let name = match key.trim() {
            "cpu family" => "CpuFamily",
            "model" => "CpuModelNumber",
            "cache size" => "CpuCacheSize",
            "flags" => {
                add_flag_attributes(&mut ad, &value.split_whitespace().collect::<Vec<_>>());
                continue;
            }
            _ => continue,
        };
        ad.extend(value.trim().trim_suffix(" KB").parse::<i64>().ok().map(|number| (name, number)));
    }
    ad
}

fn add_flag_attributes(ad: &mut Ad, flags: &[&str]) {
    for flag in PUBLISHED_FLAGS.iter().filter(|flag| flags.contains(flag)) {
        ad.set(format!("has_{flag}"), true);
    }
    let level = LEVEL_FLAGS.iter().take_while(|required| required.split(' ').all(|flag| flags.contains(&flag))).count();
    if level > 0 {
        ad.set("Microarch", format!("x86_64-v{level}"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_microarchitecture_is_the_highest_level_whose_lower_levels_are_complete() {
        let [v1, v2, v3, v4] = LEVEL_FLAGS;
        let cases = [
            (format!("flags\t\t: {v1}"), Some("x86_64-v1"), false),
            (format!("flags\t\t: {v1} {v2} avx avx2 {v4}"), Some("x86_64-v2"), true),
            (format!("flags\t\t: {v1} {v2} {v3} {v4}\n\nflags : fpu"), Some("x86_64-v4"), true),
            ("Features\t: fp asimd".to_owned(), None, false),
        ];
        for (cpuinfo, expected_level, has_avx2) in cases {
            let ad = describe_processor(format!("model name\t: 7\ncache size\t: 512 KB\n{cpuinfo}").as_bytes());
            assert_eq!(ad.string("Microarch").as_deref(), expected_level);
            assert_eq!(ad.contains("has_avx2"), has_avx2);
            assert_eq!([ad.int("CpuCacheSize"), ad.int("CpuModelNumber")], [Some(512), None]);
        }
    }
}
