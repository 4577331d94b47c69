//! `dashboard`.

mod proxy;

use std::io::{self, ErrorKind, Write, stdout};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use clap::Args;
use kuntur_protocol::api;
use maud::html;
use tempfile::NamedTempFile;
use tokio::net::TcpListener;

use self::proxy::Proxy;
use super::create_client;
use crate::output::print_notice;
use crate::pool::listen_for_stop_or_hangup;

#[derive(Args)]
pub struct Dashboard {
    /// The loopback port to listen on; by default, any free port
    #[arg(long, default_value_t = 0, hide_default_value = true)]
    port: u16,
    /// Only print the address
    #[arg(long)]
    no_open: bool,
}

impl Dashboard {
    pub async fn run(self) -> Result<()> {
        let client = create_client()?;
        let stop = listen_for_stop_or_hangup()?;
        // Report an unreachable pool or an expired token on the terminal instead of in the browser.
        let Some(first_response) = stop.run_until_cancelled(client.call(&api::DashboardRequest::default())).await
        else {
            return Ok(());
        };
        first_response?;
        let listeners = bind_loopback(self.port).await;
        let listeners = listeners.with_context(|| format!("cannot listen on port {}", self.port))?;
        let proxy = Proxy::new(client)?;
        let port = listeners[0].local_addr()?.port();
        let url = proxy.format_url(port);
        writeln!(stdout(), "{url}")?;
        print_notice(
            "The dashboard is at that address until Ctrl-C. Anyone who has the address can use it with your permissions.",
        );
        let has_desktop = ["DISPLAY", "WAYLAND_DISPLAY"].iter().any(|name| std::env::var_os(name).is_some());
        if !has_desktop {
            print_notice(format_args!(
                "To open it on another computer, run there: ssh -L {port}:127.0.0.1:{port} THIS_HOST"
            ));
        }
        let _redirect_file = (has_desktop && !self.no_open).then(|| {
            open_browser(&url)
                .inspect_err(|error| print_notice(format_args!("warning: cannot open a browser: {error:#}")))
        });
        Ok(stop.run_until_cancelled(proxy.serve(listeners)).await.unwrap_or(Ok(()))?)
    }
}

/// A browser tries both loopback addresses for a name in `.localhost`, so no other user may hold the port on either.
async fn bind_loopback(port: u16) -> io::Result<Vec<TcpListener>> {
    let ipv4 = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
    match TcpListener::bind((Ipv6Addr::LOCALHOST, ipv4.local_addr()?.port())).await {
        Ok(ipv6) => Ok(vec![ipv4, ipv6]),
        Err(error) if error.kind() == ErrorKind::AddrInUse => Err(error),
        // The host has no IPv6.
        Err(_) => Ok(vec![ipv4]),
    }
}

/// Opens `url` through a private redirect file, because every user can read a process's arguments.
fn open_browser(url: &str) -> Result<NamedTempFile> {
    let mut file = tempfile::Builder::new().prefix("kuntur-dashboard-").suffix(".html").tempfile()?;
    let page = html! { (maud::DOCTYPE) meta http-equiv="refresh" content={ "0; url=" (url) }; };
    file.write_all(page.into_string().as_bytes())?;
    let mut opener = Command::new("xdg-open");
    // A separate process group keeps Ctrl-C from killing the browser.
    opener.process_group(0);
    opener.arg(file.path()).stdin(Stdio::null()).stdout(Stdio::null()).spawn().context("cannot run xdg-open")?;
    Ok(file)
}
