//! The dashboard of a personal pool, in a browser and by plain HTTP.

use std::net::TcpListener;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::browser::Browser;
use crate::harness::{AWAIT_GO, Process, TestDirectory, UNMATCHABLE, assert_contains, find_free_port, wait_until};

const MARKUP: &str = "<img/src=x><b>&amp;";

pub struct Dashboard<'a> {
    directory: &'a TestDirectory,
    process: Process,
    address: String,
}

impl Dashboard<'_> {
    /// `prefix` is prepended to the command line.
    pub fn start<'a>(directory: &'a TestDirectory, prefix: &str) -> Dashboard<'a> {
        Dashboard::start_with_command(directory, &format!("{prefix} kuntur dashboard"))
    }

    fn start_with_command<'a>(directory: &'a TestDirectory, command: &str) -> Dashboard<'a> {
        let file = format!("address-{}", fastrand::u64(..));
        let process = directory.start(&format!("{command} > {file} 2> /dev/null"));
        wait_until(|| directory.read(&file).ends_with('\n'), true);
        Dashboard { directory, process, address: directory.read(&file).trim().into() }
    }

    /// Returns the whole response, with its status line and headers.
    pub fn get(&self, page: &str) -> String {
        self.run_curl("", &format!("{}{page}", self.address))
    }

    pub fn post(&self, page: &str, form: &str) -> String {
        self.run_curl(&format!("-H 'Origin: {}' -d '{form}'", self.get_origin()), &format!("{}{page}", self.address))
    }

    fn get_origin(&self) -> &str {
        self.address.rsplitn(3, '/').last().unwrap()
    }

    fn run_curl(&self, flags: &str, address: &str) -> String {
        self.directory.run_ok(&format!("curl -sSi --noproxy '*' {flags} '{address}'"))
    }
}

#[test]
#[ignore = "needs Chromium and curl"]
fn a_browser_follows_links_and_sets_a_factor() {
    let directory = TestDirectory::new();
    let mut browser = Browser::start(&directory);
    directory.configure("GROUP_NAMES = lab\nGROUP_QUOTA_lab = 2\nSTARTD_NAME = node");
    let _pool = directory.start_pool();
    let names = format!("accounting_group = lab\naccounting_group_user = ana\nbatch_name = {MARKUP}");
    directory.write_submit_file(AWAIT_GO, &format!("{names}\nqueue\nrequest_memory = 64G\nqueue 2"));
    directory.run_ok(&format!("kuntur submit job.sub && kuntur hold 1.2 -reason '{MARKUP}'"));
    directory.run_ok(&format!("kuntur userprio -setfactor '{MARKUP}' 3"));
    directory.wait_until("kuntur q 1.0 1.1 -af JobStatus WaitingCode", "2 undefined\n1 no-match\n");
    directory.wait_until("kuntur status -af Cpus", "1\n1\n");

    directory.write("bin/xdg-open", "#!/bin/sh\necho \"$@\" > opening && mv opening opened");
    directory.run_ok("chmod +x bin/xdg-open");
    let dashboard = Dashboard::start(&directory, "env DISPLAY=:0");
    wait_until(|| directory.read("opened").is_empty(), false);
    // The cached sample may predate the job's start.
    dashboard.get("?changed=yes");
    let redirect_file = directory.read("opened");
    assert_eq!(directory.run_ok(&format!("stat -c %a {redirect_file}")), "600\n");
    assert_contains(&browser.open(&format!("file://{}", redirect_file.trim())), "Cores in use\n1\nof 2");
    assert_eq!(browser.eval("document.querySelector('path.area.c1').textContent"), "lab.ana@pool");

    assert_contains(&browser.click("Queue"), MARKUP);
    assert_contains(&browser.click("1.1"), directory.run_ok("kuntur why 1.1").lines().next().unwrap());
    assert_contains(&browser.click("Its cluster"), "\tHeld\t");
    assert_contains(&browser.click("slot1_1@node"), "lab.ana@pool");
    assert_contains(&browser.click("Machines"), "slot1@node\tUnclaimed\t1 of 2");
    assert_contains(&browser.click("Groups"), "lab\t1\t1");
    browser.click("Users");
    browser.fill("find", "ANA");
    assert!(!browser.click("Filter").contains(MARKUP));
    assert_contains(&browser.click("lab.ana@pool"), "Lower is better");
    browser.fill("factor", "2.5");
    assert_contains(&browser.click("Set factor"), "The factor is now 2.5.");
    assert_contains(&directory.run_ok("kuntur userprio -af Name PriorityFactor"), "lab.ana@pool 2.5\n");

    browser.call(
        "Emulation.setDeviceMetricsOverride",
        json!({"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": false}),
    );
    let escaped_user_page = "user?name=%3Cimg/src%3Dx%3E%3Cb%3E%26amp;@pool";
    for page in ["", "users", escaped_user_page, "queue", "queue?cluster=1", "job?id=1.2"] {
        assert_contains(&browser.open(&format!("{}{page}", dashboard.address)), MARKUP);
        assert_eq!(browser.eval("document.images.length"), 0, "{page}");
        assert_eq!(browser.eval("document.documentElement.scrollWidth <= innerWidth"), true, "{page} is too wide");
    }
    for (scheme, text_colour) in [("light", "rgb(28, 33, 40)"), ("dark", "rgb(228, 232, 236)")] {
        browser.call(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]}),
        );
        assert_eq!(browser.eval("getComputedStyle(document.body).color"), text_colour);
    }
    assert_eq!(browser.console_messages, [""; 0]);
    assert_eq!(dashboard.process.stop(Signal::SIGINT), Some(0));
    directory.run_ok(&format!("touch go && test ! -e {redirect_file}"));
    wait_until(|| directory.count_live_jobs(), 0);
}

#[test]
#[ignore = "needs curl"]
fn requests_need_the_secret_and_the_same_origin() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    let dashboard = Dashboard::start(&directory, "");
    let origin = dashboard.get_origin();
    let address = &dashboard.address;
    let form = "-d 'submitter=ana&factor=9'";
    let rejected_requests = [
        (String::new(), format!("{origin}/")),
        (String::new(), format!("{origin}/style.css")),
        (String::new(), format!("{origin}//users")),
        (String::new(), format!("{origin}/{}/", "0".repeat(32))),
        ("-H 'Host: rebound.invalid'".into(), address.clone()),
        (form.into(), address.clone()),
        (format!("{form} -H 'Origin: http://127.0.0.1:1'"), address.clone()),
        (format!("{form} -H 'Origin: {origin}'"), format!("{origin}/user")),
    ];
    for (flags, address) in rejected_requests {
        assert_contains(&dashboard.run_curl(&flags, &address), "HTTP/1.1 403");
    }
    let forwarded = dashboard.run_curl("-H 'Host: localhost:8080'", address);
    assert_contains(&forwarded, "HTTP/1.1 200");
    assert_contains(&forwarded, "content-security-policy: default-src 'none';");
    assert_contains(&dashboard.post("user?name=ana", "submitter=ana&factor=0.5"), "must be from 1 to 1e12, not 0.5");
    assert_contains(&dashboard.post("user?name=ana", "submitter=ana&factor=nan"), "is not a number");
    assert_eq!(directory.run_ok("kuntur userprio -allusers -af Name"), "");

    directory.wait_until("kuntur status -schedd -af true", "true\n");
    let invalid_pages = [
        ("nowhere", "there is no page"),
        ("job?id=9.9", "no job 9.9"),
        ("job?id=x", "is not a job id"),
        ("queue?cluster=-1", "cluster must be a non-negative integer"),
        ("queue?schedd=other", "schedd &quot;other&quot; is not connected"),
        ("slot?name=none", "no slot or machine"),
        ("group", "has no parameter name"),
    ];
    for (page, expected) in invalid_pages {
        let response = dashboard.get(page);
        assert_contains(&response, "HTTP/1.1 404");
        assert_contains(&response, expected);
    }
}

#[test]
#[ignore = "needs curl"]
fn long_lists_are_paginated() {
    let directory = TestDirectory::new();
    directory.configure("NUM_CPUS = 60\nMEMORY = 6000\nSTARTD_NAME = node\nuse feature : StaticSlots");
    let _pool = directory.start_pool();
    directory.write_submit_file("", &format!("{UNMATCHABLE}\nqueue $(jobs)"));
    directory.run_ok("kuntur submit job.sub jobs=5000 && for n in $(seq 51); do kuntur submit job.sub jobs=1; done");
    directory.run_ok("kuntur hold 1.4999 52.0 && kuntur rm 1.1");
    let dashboard = Dashboard::start(&directory, "");
    // Each case is a page, its row count, its first row, and its link to the next page.
    let cases = [
        ("queue", 50, "1", Some("queue?from=51")),
        ("queue?from=51", 2, "51", None),
        ("queue?status=Held", 2, "1", None),
        ("queue?cluster=1", 50, "1.0", Some("queue?cluster=1&amp;from=51")),
        ("queue?cluster=1&from=4950", 50, "1.4950", None),
        ("queue?cluster=1&status=Held", 1, "1.4999", None),
        ("queue?owner=nobody-at-all", 0, "", None),
        ("queue?owner=nobody-at-all&cluster=1", 0, "", None),
        ("machines", 50, "slot10@node", Some("machines?from=slot56%40node")),
        ("machines?from=slot56@node", 10, "slot56@node", None),
        ("machines?find=SLOT6", 2, "slot60@node", None),
        ("machines?state=Claimed", 0, "", None),
    ];
    for (page, count, first, next) in cases {
        let response = dashboard.get(page);
        assert_contains(&response, "HTTP/1.1 200");
        let rows: Vec<_> = response.split("<tr><td>").skip(1).filter_map(|row| row.split(['>', '<']).nth(2)).collect();
        let link = response.split("rel=\"next\" href=\"./").nth(1).and_then(|rest| rest.split('"').next());
        assert_eq!((rows.len(), rows.first().copied().unwrap_or(""), link), (count, first, next), "{page}");
    }
    assert_contains(&dashboard.get("queue"), "Idle<b>5,048</b>");
    assert_contains(&dashboard.get("queue?cluster=1"), "Idle<b>4,998</b>");
}

#[test]
#[ignore = "needs curl"]
fn a_row_describes_a_job_that_matches_the_filter_and_has_valid_links() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    let rest = "hold = true\nqueue";
    for lines in [format!("{UNMATCHABLE}\nqueue\n{rest}"), format!("universe = local\nqueue\n{rest}")] {
        directory.write_submit_file(AWAIT_GO, &lines);
        directory.run_ok("kuntur submit job.sub");
    }
    directory.wait_until("kuntur q -af JobStatus WaitingCode", "1 no-match\n5 undefined\n2 undefined\n5 undefined\n");
    directory.run_ok("kuntur userprio -setfactor 'é/\"50%+x&y#?' 2");
    let dashboard = Dashboard::start(&directory, "");
    let user = "user?name=%C3%A9%2F%2250%25%2Bx%26y%23%3F%40pool";
    for (page, expected) in [
        ("users?changed=yes", user),
        (user, "<h1>é/&quot;50%+x&amp;y#?@pool</h1>"),
        ("queue", ">1.0</a>: no machine"),
        ("queue", ">2.1</a>: submitted on hold"),
        ("queue?status=Held", ">1.1</a>: submitted on hold"),
        ("queue?cluster=2", ">on the schedd's host<"),
    ] {
        assert_contains(&dashboard.get(page), expected);
    }
    directory.run_ok("touch go");
    wait_until(|| directory.count_live_jobs(), 0);
}

#[test]
#[ignore = "needs curl"]
fn the_example_shows_its_users_until_it_is_stopped() {
    let directory = TestDirectory::new();
    let dashboard = Dashboard::start_with_command(
        &directory,
        concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/dashboard/run.sh"),
    );
    wait_until(|| dashboard.get("groups").contains("physics"), true);
    wait_until(|| dashboard.get("users").matches("@example</a>").count(), 3);
    dashboard.process.stop(Signal::SIGTERM);
    assert_eq!(directory.run_ok("ls tmp"), "");
}

#[test]
fn each_run_on_a_fixed_port_has_a_new_origin() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    let port = find_free_port();
    let command = format!("kuntur dashboard -port {port}");
    let origins = [(); 2].map(|()| Dashboard::start_with_command(&directory, &command).get_origin().to_owned());
    assert_ne!(origins[0], origins[1]);
    assert!(origins[0].ends_with(&format!(".localhost:{port}")), "{origins:?}");
}

#[test]
#[ignore = "needs IPv6"]
fn a_port_that_is_in_use_on_ipv6_is_rejected() {
    let directory = TestDirectory::new();
    let _pool = directory.start_pool();
    let port = find_free_port();
    let _other = TcpListener::bind(("::1", port)).unwrap();
    let output = directory.run_expecting_failure(&format!("kuntur dashboard -port {port}"));
    assert_contains(&output, &format!("cannot listen on port {port}"));
}
