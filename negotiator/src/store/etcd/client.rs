//! A minimal client for etcd's JSON gateway, which encodes bytes as base64 and 64-bit numbers as strings, and omits
//! fields that are zero, false or empty.

use std::time::Duration;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use kuntur_config::Config;
use serde_json::{Value, json};

use super::gateway::Gateway;

/// etcd's defaults allow 128 operations and 1.5 MiB.
const MAX_TRANSACTION_WRITES: usize = 120;
const MAX_TRANSACTION_BYTES: usize = 1 << 20;
const PAGE_SIZE: usize = 1000;
/// The key ranges below and above `/kuntur/`. As the end of a range, `\0` means that it has no end.
const FOREIGN_RANGES: [(&str, &str); 2] = [("\0", "/kuntur/"), ("/kuntur0", "\0")];

pub enum Write {
    /// A key, a value, and a lease id or 0 for none.
    Put(String, Vec<u8>, i64),
    Delete(String),
}

/// Keys in arguments and results exclude `prefix`.
#[derive(Clone)]
pub struct Client {
    gateway: Gateway,
    prefix: String,
}

impl Client {
    /// Returns `None` unless `ETCD_ENDPOINTS` is set. `pool_id` is part of the key prefix, so pools can share an etcd.
    pub fn from_config(config: &Config, pool_id: &str) -> Result<Option<Client>> {
        Ok(Gateway::from_config(config)?.map(|gateway| Client { gateway, prefix: format!("/kuntur/{pool_id}/") }))
    }

    pub async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let reply = self.gateway.call("kv/range", json!({ "key": self.key(key) })).await?;
        reply["kvs"].get(0).map(|pair| decode_bytes(&pair["value"])).transpose()
    }

    /// Returns all key-value pairs of the pool, in key order.
    pub async fn get_all(&self) -> Result<Vec<(String, Vec<u8>)>> {
        let mut pairs = Vec::new();
        let mut start_key = String::new();
        loop {
            let range = json!({ "key": self.key(&start_key), "range_end": self.key("~"), "limit": PAGE_SIZE });
            let page = self.gateway.call("kv/range", range).await?;
            for pair in page["kvs"].as_array().into_iter().flatten() {
                let key = String::from_utf8(decode_bytes(&pair["key"])?)?.split_off(self.prefix.len());
                start_key = format!("{key}\0");
                pairs.push((key, decode_bytes(&pair["value"])?));
            }
            if page["more"] != true {
                return Ok(pairs);
            }
        }
    }

    /// Applies `writes` if the key `guard` was created at `revision`, where 0 means that it does not exist. Returns the
    /// new revision, or `None` if the condition failed.
    pub async fn write_if(&self, guard: &str, revision: i64, writes: &[Write]) -> Result<Option<i64>> {
        let to_request = |write: &Write| match write {
            Write::Put(key, value, lease) => {
                json!({ "request_put": { "key": self.key(key), "value": BASE64_STANDARD.encode(value), "lease": lease.to_string() } })
            }
            Write::Delete(key) => json!({ "request_delete_range": { "key": self.key(key) } }),
        };
        let condition = json!({ "key": self.key(guard), "target": "CREATE", "result": "EQUAL", "create_revision": revision.to_string() });
        let reply = self
            .gateway
            .call(
                "kv/txn",
                json!({ "compare": [condition], "success": Value::from_iter(writes.iter().map(to_request)) }),
            )
            .await?;
        Ok((reply["succeeded"] == true).then(|| parse_number(&reply["header"]["revision"])))
    }

    /// Discards etcd's history, unless a key outside `/kuntur/` shows that another client may need it. Returns whether
    /// it did. Compaction cannot be limited to a prefix.
    pub async fn compact_unless_shared(&self) -> Result<bool> {
        let count_keys = |(start, end): (&str, &str)| {
            let [start, end] = [start, end].map(|key| BASE64_STANDARD.encode(key));
            json!({ "request_range": { "key": start, "range_end": end, "count_only": true } })
        };
        let reply = self.gateway.call("kv/txn", json!({ "success": FOREIGN_RANGES.map(count_keys) })).await?;
        let is_empty = |index: usize| parse_number(&reply["responses"][index]["response_range"]["count"]) == 0;
        if !(0..FOREIGN_RANGES.len()).all(is_empty) {
            return Ok(false);
        }
        // This fails if etcd is already compacted up to this revision.
        _ = self.gateway.call("kv/compaction", json!({ "revision": reply["header"]["revision"] })).await;
        Ok(true)
    }

    pub async fn grant_lease(&self, ttl: Duration) -> Result<i64> {
        Ok(parse_number(&self.gateway.call("lease/grant", json!({ "TTL": ttl.as_secs() })).await?["ID"]))
    }

    /// Returns false if `lease` has expired.
    pub async fn renew_lease(&self, lease: i64) -> Result<bool> {
        let reply = self.gateway.call("lease/keepalive", json!({ "ID": lease.to_string() })).await?;
        Ok(parse_number(&reply["result"]["TTL"]) > 0)
    }

    pub async fn revoke_lease(&self, lease: i64) -> Result<()> {
        self.gateway.call("lease/revoke", json!({ "ID": lease.to_string() })).await.map(drop)
    }

    fn key(&self, key: &str) -> String {
        BASE64_STANDARD.encode(format!("{}{key}", self.prefix))
    }
}

/// Splits `writes` into chunks that fit in one transaction each.
pub fn split_into_transactions(writes: &[Write]) -> impl Iterator<Item = &[Write]> {
    let get_size = |write: &Write| if let Write::Put(key, value, _) = write { key.len() + value.len() } else { 0 };
    writes.chunks(
        (MAX_TRANSACTION_BYTES / writes.iter().map(get_size).fold(1, usize::max)).clamp(1, MAX_TRANSACTION_WRITES),
    )
}

fn decode_bytes(field: &Value) -> Result<Vec<u8>> {
    Ok(BASE64_STANDARD.decode(field.as_str().unwrap_or_default())?)
}

fn parse_number(field: &Value) -> i64 {
    field.as_str().and_then(|text| text.parse().ok()).unwrap_or(0)
}
