//! `pool`, `negotiator`, `schedd` and `startd`.

use anyhow::{Result, ensure};
use clap::Args;
use kuntur_client::PoolDir;
use kuntur_config::Config;
use nix::sys::stat::{Mode, umask};
use tokio_util::sync::CancellationToken;
use tracing::level_filters::LevelFilter;

use super::ConfigFile;
use crate::pool;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    pub(super) config: ConfigFile,
    /// How much to log on stderr: off, error, warn, info, debug or trace
    #[arg(long, env = "KUNTUR_LOG", value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,
}

impl Options {
    pub async fn run(self, serve: impl AsyncFnOnce(PoolDir, Config, CancellationToken) -> Result<()>) -> Result<()> {
        let dir = PoolDir::from_env()?;
        let stop = pool::listen_for_stop_signal()?;
        let config = if dir.is_shared() {
            self.prepare_shared_daemon(&dir, "")?
        } else {
            self.start_logging(self.config.load()?)
        };
        if !dir.is_shared() {
            let hint = "to serve a shared pool, stop it and run the `kuntur join` command from `kuntur invite`";
            tracing::info!("this daemon is part of the personal pool in {}; {hint}", dir.path().display());
        }
        serve(dir, config, stop).await
    }

    pub async fn run_personal_pool(self) -> Result<()> {
        let dir = PoolDir::personal()?;
        let stop = pool::listen_for_stop_signal()?;
        let directory = dir.path().display();
        ensure!(
            !dir.is_shared(),
            "{directory} is part of a shared pool; set KUNTUR_DIR to another directory for a personal pool"
        );
        pool::serve(dir, self.start_logging(self.config.load()?), true, stop).await
    }

    /// Sets the umask, loads the configuration on top of `defaults`, and initialises logging.
    pub(super) fn prepare_shared_daemon(&self, dir: &PoolDir, defaults: &str) -> Result<Config> {
        // Jobs and users' files would otherwise inherit the umask of the administrator's shell.
        umask(Mode::from_bits_truncate(0o022));
        Ok(self.start_logging(self.config.load_shared(dir, defaults)?))
    }

    fn start_logging(&self, config: Config) -> Config {
        pool::init_logging(self.log_level, &config);
        config
    }
}
