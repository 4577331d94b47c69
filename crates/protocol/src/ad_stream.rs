//! The line-delimited encoding of a stream of ads, in which ads that share a base send it once.

use std::sync::Arc;

use kuntur_classad::Ad;
use serde::{Deserialize, Serialize};

/// The format that Kuntur's own clients request: one JSON line for each ad, with a shared base ad sent only once.
pub const AD_LINES_MEDIA_TYPE: &str = "application/x-kuntur-ads";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Line {
    Base(Arc<Ad>),
    /// The attributes of an ad that differ from the last `Base`.
    Layer(Ad),
    Failed(String),
    /// Distinguishes a complete response from a truncated one.
    End,
}

impl Line {
    pub fn write(&self, output: &mut Vec<u8>) {
        serde_json::to_writer(&mut *output, self).expect("ads are maps of text");
        output.push(b'\n');
    }
}
