//! The values that expressions evaluate to.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use crate::{AbsTime, Ad};

/// The result of an evaluation. It has no references, since the members of lists and ads are evaluated too.
///
/// `==` is exact, unlike the language's operator: `1` differs from `1.0`, `"a"` from `"A"` and `0.0` from `-0.0`,
/// while NaN equals itself. `Display` writes text that evaluates to the same value.
///
/// ```
/// # use kuntur_classad::Value;
/// assert!(Value::from(0.5).holds());
/// assert_eq!(Value::Undefined.truth(), None);
/// assert_eq!(Value::from("a\nb").to_string(), r#""a\nb""#);
/// ```
#[derive(Clone, Debug, Default)]
pub enum Value {
    /// The value of a missing attribute.
    #[default]
    Undefined,
    /// The result of an invalid operation.
    Error,
    /// `true` or `false`.
    Bool(bool),
    /// An integer.
    Int(i64),
    /// A real number.
    Real(f64),
    /// A string.
    String(Text),
    /// An instant.
    AbsTime(AbsTime),
    /// A duration in seconds.
    RelTime(f64),
    /// A list.
    List(Arc<[Value]>),
    /// A nested ad.
    Ad(Arc<Ad>),
}

const _: () = assert!(size_of::<Value>() <= 24);

impl Value {
    /// Returns true if this is `true` or a non-zero number, and so satisfies `Requirements`.
    #[inline]
    pub fn holds(&self) -> bool {
        self.truth() == Some(true)
    }

    /// Converts a boolean or a number to a condition. Returns `None` for other types.
    #[inline]
    pub fn truth(&self) -> Option<bool> {
        self.as_number().map(|number| number != 0.0)
    }

    /// Converts an integer, a real or a boolean (0 or 1) to `f64`.
    #[inline]
    pub fn as_number(&self) -> Option<f64> {
        match *self {
            Self::Bool(truth) => Some(truth.into()),
            Self::Int(int) => Some(int as f64),
            Self::Real(real) => Some(real),
            _ => None,
        }
    }

    /// Returns the value if it is an integer, without conversion.
    pub fn as_int(&self) -> Option<i64> {
        if let Self::Int(int) = *self { Some(int) } else { None }
    }

    /// Returns the value if it is a boolean, without conversion.
    pub fn as_bool(&self) -> Option<bool> {
        if let Self::Bool(truth) = *self { Some(truth) } else { None }
    }

    /// Returns the value if it is a valid UTF-8 string.
    pub fn as_str(&self) -> Option<&str> {
        if let Self::String(text) = self { text.as_str() } else { None }
    }

    /// Returns the members if this is a list.
    pub fn as_list(&self) -> Option<&[Value]> {
        if let Self::List(members) = self { Some(members) } else { None }
    }

    /// Returns true if this is neither a list nor an ad.
    pub fn is_scalar(&self) -> bool {
        !matches!(self, Self::List(_) | Self::Ad(_))
    }
}

/// Maps every NaN to one bit pattern, since all NaNs are formatted identically.
fn to_canonical_bits(real: f64) -> u64 {
    if real.is_nan() { f64::NAN } else { real }.to_bits()
}

impl PartialEq for Value {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Undefined, Self::Undefined) | (Self::Error, Self::Error) => true,
            (Self::Bool(a), Self::Bool(b)) => a == b,
            (Self::Int(a), Self::Int(b)) => a == b,
            (Self::Real(a), Self::Real(b)) | (Self::RelTime(a), Self::RelTime(b)) => {
                to_canonical_bits(*a) == to_canonical_bits(*b)
            }
            (Self::String(a), Self::String(b)) => Arc::ptr_eq(&a.0, &b.0) || a == b,
            (Self::AbsTime(a), Self::AbsTime(b)) => a == b,
            (Self::List(a), Self::List(b)) => a == b,
            (Self::Ad(a), Self::Ad(b)) => a == b,
            _ => false,
        }
    }
}

impl Eq for Value {}

impl Hash for Value {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::mem::discriminant(self).hash(state);
        match self {
            Self::Undefined | Self::Error => {}
            Self::Bool(truth) => truth.hash(state),
            Self::Int(int) => int.hash(state),
            Self::Real(real) | Self::RelTime(real) => to_canonical_bits(*real).hash(state),
            Self::String(text) => text.hash(state),
            Self::AbsTime(time) => time.hash(state),
            Self::List(members) => members.hash(state),
            Self::Ad(ad) => ad.hash(state),
        }
    }
}

macro_rules! convert {
    ($($variant:ident: $($source:ty),+;)+) => {$($(
        impl From<$source> for Value {
            fn from(source: $source) -> Self {
                Self::$variant(source.into())
            }
        }
    )+)+};
}

convert! {
    Bool: bool;
    Int: i64, i32, u32;
    Real: f64;
    String: &str, String, &String, Text;
    AbsTime: AbsTime;
    List: Vec<Value>;
    Ad: Ad;
}

/// A reference-counted byte string. It need not be UTF-8, since `substr` can split a character.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Text(Arc<[u8]>);

impl Text {
    /// Returns the bytes.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Returns the string if it is valid UTF-8.
    pub fn as_str(&self) -> Option<&str> {
        str::from_utf8(&self.0).ok()
    }
}

impl<T: AsRef<[u8]>> From<T> for Text {
    fn from(bytes: T) -> Self {
        Self(bytes.as_ref().into())
    }
}

/// Writes the text without quotes, with invalid UTF-8 replaced by U+FFFD.
impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&String::from_utf8_lossy(&self.0))
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.0.escape_ascii())
    }
}
