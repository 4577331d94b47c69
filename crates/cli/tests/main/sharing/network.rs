//! HTCondor's network knobs.

use std::net::TcpStream;

use super::fixture::SharedPoolFixture;
use crate::harness::{assert_contains, find_free_port};

#[test]
#[ignore = "needs root"]
fn the_daemons_listen_on_the_collector_port_and_the_selected_interface() {
    let pool = SharedPoolFixture::new();
    let [manager_port, schedd_port] = [find_free_port(), find_free_port()];
    let format_config = |interface: &str| {
        format!(
            "FULL_HOSTNAME = pool\nSCHEDD_PORT = {schedd_port}\nCOLLECTOR_HOST = 127.0.0.1:{manager_port}?sock=collector\n\
             NETWORK_INTERFACE = {interface}\nBIND_ALL_INTERFACES = false\n"
        )
    };
    pool.write("pool.conf", &format_config("absent*"));
    let error = pool.run_expecting_failure("on pool kuntur manager");
    assert_contains(&error, "pool.conf:4: NETWORK_INTERFACE: `absent*` matches none of ");

    pool.write("pool.conf", &format_config("127.*"));
    let _manager = pool.start_manager();
    let _worker = pool.start_worker("w1", "");
    for port in [manager_port, schedd_port] {
        assert!(TcpStream::connect(("127.0.0.1", port)).is_ok());
        assert!(TcpStream::connect(("127.0.0.2", port)).is_err());
    }
    for universe in ["vanilla", "local"] {
        pool.write("quick.sub", &format!("universe = {universe}\nexecutable = /bin/true\nrequest_disk = 1M\nqueue"));
        pool.run_ok("as ana timeout 60 kuntur run ../quick.sub");
    }
}
