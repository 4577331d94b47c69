//! Headless Chromium, driven over the pipes of its DevTools protocol.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};

use crate::harness::{TestDirectory, wait_until};

/// Disables background networking, and name resolution outside `.localhost`.
const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
    --disable-component-update --disable-sync --no-proxy-server --disable-dev-shm-usage --remote-debugging-pipe \
    --host-resolver-rules='MAP * ~NOTFOUND, EXCLUDE *.localhost' --user-data-dir=\"$HOME/browser\"";

pub struct Browser {
    process: Child,
    responses: BufReader<ChildStdout>,
    session: Option<Value>,
    call_count: u64,
    /// The console's entries, such as Content-Security-Policy violations.
    pub console_messages: Vec<String>,
}

impl Browser {
    pub fn start(directory: &TestDirectory) -> Browser {
        directory.run_ok("command -v chromium");
        let sandbox_flag = if nix::unistd::geteuid().is_root() { "--no-sandbox" } else { "" };
        let mut command = Command::new("/bin/sh");
        // The timeout ends a test whose browser hangs.
        command.args(["-c", &format!("exec timeout 300 chromium {FLAGS} {sandbox_flag} 3<&0 4>&1 > browser.log 2>&1")]);
        command.current_dir(directory.path("")).env("HOME", directory.path("")).env("TMPDIR", directory.path("tmp"));
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let responses = BufReader::new(process.stdout.take().unwrap());
        let mut browser = Browser { process, responses, session: None, call_count: 0, console_messages: Vec::new() };
        let tab = browser.call("Target.createTarget", json!({ "url": "about:blank" }))["targetId"].take();
        let mut attached = browser.call("Target.attachToTarget", json!({ "targetId": tab, "flatten": true }));
        browser.session = Some(attached["sessionId"].take());
        browser.call("Log.enable", json!({}));
        browser
    }

    pub fn call(&mut self, method: &str, params: Value) -> Value {
        self.call_count += 1;
        let mut request = json!({ "id": self.call_count, "method": method, "params": params });
        if let Some(session) = &self.session {
            request["sessionId"] = session.clone();
        }
        write!(self.process.stdin.as_ref().unwrap(), "{request}\0").unwrap();
        loop {
            let mut message = Vec::new();
            self.responses.read_until(0, &mut message).unwrap();
            assert_eq!(message.pop(), Some(0), "the browser has ended");
            let mut message: Value = serde_json::from_slice(&message).unwrap();
            self.console_messages.extend(message["params"]["entry"]["text"].as_str().map(String::from));
            if message["id"] == self.call_count {
                return message["result"].take();
            }
        }
    }

    pub fn eval(&mut self, script: &str) -> Value {
        self.call("Runtime.evaluate", json!({ "expression": script, "returnByValue": true }))["result"]["value"].take()
    }

    /// Navigates to `address` and returns the page's text.
    pub fn open(&mut self, address: &str) -> String {
        self.eval("window.isOld = true");
        self.call("Page.navigate", json!({ "url": address }));
        self.wait_for_page()
    }

    /// Clicks the link or button whose text starts with `label`, and returns the next page's text.
    pub fn click(&mut self, label: &str) -> String {
        let find =
            format!("[...document.querySelectorAll('a, button')].find(it => it.innerText.startsWith({label:?}))");
        assert_eq!(self.eval(&format!("{find}.click(), window.isOld = true")), true, "nothing says {label}");
        self.wait_for_page()
    }

    pub fn fill(&mut self, field: &str, text: &str) {
        assert_eq!(self.eval(&format!("document.querySelector('[name={field}]').value = {text:?}")), text);
    }

    fn wait_for_page(&mut self) -> String {
        let is_loaded = "!window.isOld && document.readyState == 'complete' && !!document.querySelector('main')";
        wait_until(|| self.eval(is_loaded), json!(true));
        self.eval("document.body.innerText").as_str().unwrap().to_owned()
    }
}

impl Drop for Browser {
    /// Chromium exits when its stdin is closed, which `wait` does.
    fn drop(&mut self) {
        drop(self.process.wait());
    }
}
