//! Adapters between blocking I/O and streamed HTTP bodies of any length, in constant memory.

use std::io::{self, BufWriter, Read, Write};
use std::pin::pin;
use std::time::Duration;

use axum::body::Bytes;
use futures_util::{Stream, StreamExt};
use tokio::sync::mpsc;

use crate::run_on_thread;

const CHUNK_BYTES: usize = 256 << 10;
const MAX_CHUNKS_IN_FLIGHT: usize = 4;
/// A stream that makes no progress for this long is treated as broken.
const STALL_TIMEOUT: Duration = Duration::from_secs(300);

/// Runs `write` on another thread, and returns its output as a stream and its result as a future. Its writes fail once
/// the stream is dropped.
pub fn produce_stream<T: Send + 'static>(
    write: impl FnOnce(&mut dyn Write) -> T + Send + 'static,
) -> (impl Stream<Item = Result<Bytes, !>> + Send + 'static, impl Future<Output = io::Result<T>>) {
    let (chunks, mut receiver) = mpsc::channel(MAX_CHUNKS_IN_FLIGHT);
    let result = run_on_thread(move || write(&mut BufWriter::with_capacity(CHUNK_BYTES, ChunkWriter(chunks))));
    (futures_util::stream::poll_fn(move |task| receiver.poll_recv(task).map(|next| next.map(Ok))), result)
}

/// Runs `read` on another thread with `stream` as its input. It sees end-of-file if the stream fails or this future is
/// dropped.
pub async fn consume_stream<T: Send + 'static, E>(
    stream: impl Stream<Item = Result<Bytes, E>>,
    read: impl FnOnce(&mut dyn Read) -> T + Send + 'static,
) -> io::Result<T> {
    let (chunks, receiver) = mpsc::channel(MAX_CHUNKS_IN_FLIGHT);
    let result = run_on_thread(move || read(&mut ChunkReader { chunks: receiver, current: Bytes::new() }));
    let mut stream = pin!(stream);
    while let Ok(Some(Ok(chunk))) = tokio::time::timeout(STALL_TIMEOUT, stream.next()).await
        && chunks.send(chunk).await.is_ok()
    {}
    drop(chunks);
    result.await
}

struct ChunkWriter(mpsc::Sender<Bytes>);

impl Write for ChunkWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.blocking_send(Bytes::copy_from_slice(bytes)).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct ChunkReader {
    chunks: mpsc::Receiver<Bytes>,
    current: Bytes,
}

impl Read for ChunkReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.is_empty() {
            let Some(chunk) = self.chunks.blocking_recv() else { return Ok(0) };
            self.current = chunk;
        }
        self.current.split_to(buffer.len().min(self.current.len())).as_ref().read(buffer)
    }
}
