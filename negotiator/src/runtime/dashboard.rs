//! Samples the pool for the dashboard, and renders each page on its own thread, so that rendering blocks no cycle or
//! connection.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kuntur_client::{Client, PoolDir};
use kuntur_dashboard::{History, PageRequest, PageUrl, PoolSample, get_stylesheet};
use kuntur_protocol::ApiError;
use kuntur_protocol::api::{DashboardPage, DashboardRequest};
use kuntur_protocol::credentials::Role;
use kuntur_server::{Caller, run_on_thread};
use tokio::runtime::Handle;
use tokio::sync::{Mutex, Semaphore};

use super::event_loop::EventLoop;
use super::event_sender::EventSender;
use super::routes::PAGE_SIZE;

const SAMPLE_INTERVAL: Duration = Duration::from_secs(10);
/// A sample is cached for this many times as long as taking it blocked the event loop.
const CACHE_TTL_FACTOR: u32 = 100;
const MAX_CONCURRENT_PAGES: usize = 4;

pub struct DashboardState {
    client: Client,
    render_permits: Arc<Semaphore>,
    cache: Mutex<SampleCache>,
}

#[derive(Default)]
struct SampleCache {
    history: History,
    /// The latest sample and its expiry time.
    latest: Option<(Arc<PoolSample>, Instant)>,
}

impl DashboardState {
    pub fn new(dir: PoolDir) -> DashboardState {
        DashboardState {
            client: Client::new(dir),
            render_permits: Semaphore::new(MAX_CONCURRENT_PAGES).into(),
            cache: Mutex::default(),
        }
    }
}

pub async fn run_sampling_loop(sender: EventSender) -> ! {
    loop {
        tokio::time::sleep(SAMPLE_INTERVAL).await;
        // This fails on a standby, whose history then has a gap.
        _ = get_sample(&sender, false).await;
    }
}

pub async fn render_page(
    sender: EventSender,
    caller: Caller,
    DashboardRequest { path, form_error }: DashboardRequest,
) -> Result<DashboardPage, ApiError> {
    let url = PageUrl::parse(&path);
    if let Some(stylesheet_page) = get_stylesheet(&url) {
        return Ok(stylesheet_page);
    }
    let permit = sender.dashboard.render_permits.clone().acquire_owned().await.map_err(|_| ApiError::stopping())?;
    let (sample, history) = get_sample(&sender, caller.has_role(Role::Admin) && url.is_after_form_submission()).await?;
    let client = sender.dashboard.client.impersonate(caller.credential.clone());
    let runtime = Handle::current();
    let render = move || {
        let _permit = permit;
        let slots_after = &|slot: &str| {
            let slot = slot.to_owned();
            runtime.block_on(
                sender.clone().call(move |event_loop| Ok(event_loop.negotiator.list_slots(&[], &slot, PAGE_SIZE))),
            )
        };
        PageRequest {
            url,
            form_error,
            viewer: &caller,
            client,
            runtime: &runtime,
            sample: &sample,
            history: &history,
            slots_after,
        }
        .render()
    };
    run_on_thread(render).await.map_err(|error| ApiError::Unavailable(format!("cannot render the page: {error}")))
}

async fn get_sample(sender: &EventSender, bypass_cache: bool) -> Result<(Arc<PoolSample>, History), ApiError> {
    let mut cache = sender.dashboard.cache.lock().await;
    if let Some((sample, _)) = cache.latest.as_ref().filter(|(_, expiry)| !bypass_cache && Instant::now() < *expiry) {
        return Ok((sample.clone(), cache.history.clone()));
    }
    let read_pool = |event_loop: &mut EventLoop| {
        let negotiator = &mut event_loop.negotiator;
        let now = event_loop.clock.now();
        let users = negotiator.list_accounts(None, now);
        let groups = negotiator.list_groups(now);
        let machines = negotiator.count_startds();
        let weight = negotiator.matchmaker().usage_tracker().get_pool_weight();
        Ok((
            move || PoolSample::new(now, users, groups, machines, weight),
            event_loop.clock.now().monotonic - now.monotonic,
        ))
    };
    let (build_sample, blocked_time) = sender.clone().call(read_pool).await?;
    let sample = Arc::new(tokio::task::spawn_blocking(build_sample).await.map_err(|_| ApiError::stopping())?);
    cache.history.record(&sample);
    cache.latest = Some((sample.clone(), Instant::now() + blocked_time * CACHE_TTL_FACTOR));
    Ok((sample, cache.history.clone()))
}
