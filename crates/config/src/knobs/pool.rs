//! Knobs that every daemon reads.

use super::ValueType::*;
use super::{Knob, reloadable_knob, startup_knob};

#[rustfmt::skip]
pub(super) const KNOBS: &[Knob] = &[
    startup_knob("UID_DOMAIN", Text, "$(FULL_HOSTNAME)",
        "The part of a submitter's name after the `@`."),
    startup_knob("FILESYSTEM_DOMAIN", Text, "$(FULL_HOSTNAME)",
        "Machines with the same value share a file system. A job without file transfer runs only where the value equals its own."),
    startup_knob("CONDOR_HOST", List, "",
        "A shared pool's managers, each as `host` or `host:port`. By default those in the join token or, on a manager, only that manager."),
    startup_knob("COLLECTOR_HOST", List, "$(CONDOR_HOST:)",
        "Overrides `CONDOR_HOST`. A `?sock=` suffix has no effect. The port of a single entry is the default of `COLLECTOR_PORT`."),
    startup_knob("COLLECTOR_PORT", Integer(1, 65535), "9618",
        "The port of a manager that is listed without one, and a shared pool's default `NEGOTIATOR_PORT`."),
    startup_knob("NETWORK_INTERFACE", List, "",
        "The interface whose address a shared pool's daemons advertise: names or addresses, each with at most one `*`."),
    startup_knob("BIND_ALL_INTERFACES", Boolean, "true",
        "If false, a shared pool's daemons listen only on the address of `NETWORK_INTERFACE`, by default the host's first."),
    startup_knob("TCP_FORWARDING_HOST", Text, "",
        "The default of `NETWORK_HOSTNAME` in a shared pool, for a host behind a port forwarder."),
    startup_knob("NETWORK_HOSTNAME", Text, "",
        "The address that other hosts connect to. By default that of `NETWORK_INTERFACE`, else the host name if it resolves to a non-loopback address, and otherwise the host's first address."),
    startup_knob("TLS_CERTIFICATE_FILE", Text, "",
        "This host's certificate in PEM format, followed by its chain up to the root, which join tokens pin. By default the pool issues its own."),
    startup_knob("TLS_KEY_FILE", Text, "",
        "The private key of `TLS_CERTIFICATE_FILE`, if it is not in that file."),
    reloadable_knob("LOCAL_CONFIG_DIR", List, "",
        "Directories whose files are read after the main file, in order of name. A missing directory, hidden files, backups and `.sh`, `.py` and `.pl` files are skipped."),
    reloadable_knob("LOCAL_CONFIG_DIR_EXCLUDE_REGEXP", Arguments, "",
        "A regular expression for further file names to skip in a directory."),
    reloadable_knob("LOCAL_CONFIG_FILE", List, "",
        "Files that are read after those of `LOCAL_CONFIG_DIR`, or a command followed by `|`."),
    reloadable_knob("REQUIRE_LOCAL_CONFIG_FILE", Boolean, "true",
        "Whether a missing `LOCAL_CONFIG_FILE` is an error."),
];
