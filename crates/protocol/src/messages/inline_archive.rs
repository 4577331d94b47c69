//! A small archive of a job's files inside a message, which saves a short job an HTTP request.

use std::fmt;
use std::io::{self, Write};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A link keeps a buffer as large as its largest message.
const MAX_BYTES: usize = 64 << 10;

#[derive(Clone, PartialEq)]
pub struct InlineArchive(Arc<[u8]>);

impl InlineArchive {
    /// Returns what `write` writes, and its result. Returns `None` if it fails, as it does beyond `MAX_BYTES`.
    pub fn pack<T, E>(write: impl FnOnce(&mut dyn Write) -> Result<T, E>) -> Option<(InlineArchive, T)> {
        let mut buffer = BoundedBuffer(Vec::new());
        let result = write(&mut buffer).ok()?;
        Some((InlineArchive(buffer.0.into()), result))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

struct BoundedBuffer(Vec<u8>);

impl Write for BoundedBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_BYTES {
            Err(io::ErrorKind::FileTooLarge.into())
        } else {
            self.0.write(bytes)
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for InlineArchive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "InlineArchive({} bytes)", self.0.len())
    }
}

impl Serialize for InlineArchive {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for InlineArchive {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<InlineArchive, D::Error> {
        let bytes = BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(de::Error::custom)?;
        if bytes.len() > MAX_BYTES {
            return Err(de::Error::custom(format!("an inline archive exceeds {MAX_BYTES} bytes")));
        }
        Ok(InlineArchive(bytes.into()))
    }
}
