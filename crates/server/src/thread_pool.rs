//! Threads for blocking work. Their number is not limited, because work that blocks on a user's file system would
//! exhaust any limit, such as that of the runtime's blocking pool.

use std::io;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Mutex, MutexGuard};
use std::thread::{self, ThreadId};
use std::time::Duration;

use tokio::sync::oneshot;

/// Starting a thread costs more than most of a short job's file operations, so an idle one is kept for this long.
const IDLE_TIMEOUT: Duration = Duration::from_millis(200);

type Task = Box<dyn FnOnce() + Send>;
type IdleThreads = Vec<(ThreadId, Sender<Task>)>;

static IDLE_THREADS: Mutex<IdleThreads> = Mutex::new(Vec::new());

/// Runs `work` on an idle thread or a new one. The result is an error if no thread can be started or `work` panics.
pub fn run_on_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> impl Future<Output = io::Result<T>> {
    let (sender, receiver) = oneshot::channel();
    let started = start_task(Box::new(move || drop(sender.send(work()))));
    async { started.and(receiver.await.map_err(io::Error::other)) }
}

fn start_task(task: Task) -> io::Result<()> {
    let idle_thread = lock_idle_threads().pop();
    match idle_thread {
        Some((_, sender)) => sender.send(task).map_err(|_| io::Error::other("an idle thread has exited")),
        None => thread::Builder::new().spawn(move || run_tasks(task)).map(drop),
    }
}

fn run_tasks(first_task: Task) {
    let (sender, receiver) = mpsc::channel();
    first_task();
    while let Some(task) = wait_for_task(&sender, &receiver) {
        task();
    }
}

fn wait_for_task(sender: &Sender<Task>, receiver: &Receiver<Task>) -> Option<Task> {
    let own_id = thread::current().id();
    lock_idle_threads().push((own_id, sender.clone()));
    receiver.recv_timeout(IDLE_TIMEOUT).ok().or_else(|| {
        let was_idle = lock_idle_threads().extract_if(.., |(id, _)| *id == own_id).count() > 0;
        // Otherwise `start_task` has just taken this thread.
        if was_idle { None } else { receiver.recv().ok() }
    })
}

fn lock_idle_threads() -> MutexGuard<'static, IdleThreads> {
    IDLE_THREADS.lock().expect("nothing panics while it is held")
}
