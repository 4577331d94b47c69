//! Serde support. Names, expressions and values are serialised as text, and an ad as a map from name to expression.
//!
//! Any ad or expression that deserialises also round-trips, so a program that has accepted one can always read it back
//! from its store or send it to a peer.

use std::fmt::{self, Write};

use serde::de::{self, MapAccess, Visitor};
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::limits::{MAX_ATTRIBUTES, MAX_NAME_BYTES, MAX_NESTING, MAX_SOURCE_BYTES};
use crate::parse::{check_attribute_count, check_name, format_size_error};
use crate::{Ad, Context, Expr, Name, Value};

/// The maximum factor by which printing lengthens the source text; `1e15` grows the most.
const MAX_GROWTH: usize = 8;

impl Serialize for Name {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl Serialize for Expr {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl Serialize for Ad {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(Some(self.len()))?;
        self.iter().try_for_each(|(name, expr)| map.serialize_entry(name, expr))?;
        map.end()
    }
}

struct TextVisitor<T>(fn(&str) -> Result<T, String>);

impl<T> Visitor<'_> for TextVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ClassAd text in a string")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        self.0(text).map_err(E::custom)
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(TextVisitor(check_name))
    }
}

/// An expression and the length of its source text.
struct SizedExpr(Expr, usize);

impl SizedExpr {
    #[inline]
    fn parse(text: &str) -> Result<Self, String> {
        let expr = Expr::parse(text).map_err(|error| error.to_string())?;
        // Printing adds spaces and parentheses, so an expression near a limit could exceed it when parsed again.
        if text.len() > MAX_SOURCE_BYTES / MAX_GROWTH || expr.height() >= MAX_NESTING / 2 {
            Expr::parse(&expr.to_string())
                .map_err(|error| format!("the expression exceeds a limit when printed: {}", error.message()))?;
        }
        Ok(Self(expr, text.len()))
    }
}

impl<'de> Deserialize<'de> for SizedExpr {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(TextVisitor(Self::parse))
    }
}

impl<'de> Deserialize<'de> for Expr {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        SizedExpr::deserialize(deserializer).map(|sized| sized.0)
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Context::new(&Ad::new()).evaluate_alone(&Expr::deserialize(deserializer)?);
        value.ok_or_else(|| de::Error::custom("expected a constant ClassAd value"))
    }
}

impl<'de> Deserialize<'de> for Ad {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(AdVisitor)
    }
}

struct AdVisitor;

impl<'de> Visitor<'de> for AdVisitor {
    type Value = Ad;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map from attribute names to expressions")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Ad, A::Error> {
        let mut attributes = Vec::new();
        let mut bytes = 0;
        while let Some((name, SizedExpr(expr, length))) = map.next_entry::<Name, SizedExpr>()? {
            bytes += name.as_str().len() + length;
            attributes.push((name, expr));
            check_attribute_count(attributes.len()).and_then(|()| check_bytes(bytes)).map_err(de::Error::custom)?;
        }
        let ad: Ad = attributes.into_iter().collect();
        if bytes > MAX_SOURCE_BYTES / MAX_GROWTH {
            check_bytes(count_text_bytes(&ad)).map_err(de::Error::custom)?;
        }
        Ok(ad)
    }
}

fn check_bytes(bytes: usize) -> Result<(), String> {
    if bytes > MAX_SOURCE_BYTES { Err(format!("the ad is {}", format_size_error())) } else { Ok(()) }
}

impl Ad {
    /// Checks that the top layer uses at most a quarter of the attribute and size limits. A program that merges layers
    /// and adds attributes calls this on its input, so that the ads that it writes can be deserialised.
    pub fn check_headroom(&self) -> Result<(), String> {
        const NAME_BYTES: usize = MAX_NAME_BYTES - 24;
        let max_attributes = MAX_ATTRIBUTES / 4;
        let max_bytes = MAX_SOURCE_BYTES / 4;
        // No node prints longer than a name with every byte escaped, so this bound avoids printing most ads.
        let upper_bound = self.own().map(|(_, expr)| (1 + expr.size()) * 5 * MAX_NAME_BYTES).sum::<usize>();
        if self.own().len() > max_attributes {
            Err(format!("it has more than {max_attributes} attributes"))
        } else if self.own().any(|(name, _)| name.as_str().len() > NAME_BYTES) {
            Err(format!("an attribute's name is longer than {NAME_BYTES} bytes"))
        } else if upper_bound > max_bytes && count_text_bytes(self) > max_bytes {
            Err(format!("its attributes take more than {} MiB; put long lists in a file", max_bytes >> 20))
        } else {
            Ok(())
        }
    }
}

/// Returns the total length of the top layer's names and printed expressions.
fn count_text_bytes(ad: &Ad) -> usize {
    let mut counter = ByteCounter(0);
    for (name, expr) in ad.own() {
        _ = write!(counter, "{name}{expr}");
    }
    counter.0
}

struct ByteCounter(usize);

impl Write for ByteCounter {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0 += text.len();
        Ok(())
    }
}
