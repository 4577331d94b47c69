//! C's `printf` for one ClassAd value.

use crate::Value;
use crate::limits::MAX_FIELD_WIDTH;

/// An invalid pattern.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PatternError {
    /// An unknown conversion: the text after a `%`, up to and including the unknown letter.
    #[error("`%{0}` is not a conversion; use d, i, u, x, o, f, e, g, s, c, v or V, or `%%` for a per cent sign")]
    Unknown(String),
    /// The pattern has more than one conversion.
    #[error("a pattern can have only one conversion")]
    Several,
    /// A width or precision exceeds [`MAX_FIELD_WIDTH`].
    #[error("a width or precision can be {MAX_FIELD_WIDTH} at most")]
    TooWide,
}

/// Text with at most one conversion, which has C's flags, width and precision.
///
/// `%d %i %u %x %X %o %c` and `%f %e %E %g %G` take a number or a boolean. `%s` takes any value but `undefined` and
/// `error`. `%v` and `%V` take all; `%V` puts strings in quotes.
///
/// ```
/// # use kuntur_classad::{Value, printf::Pattern};
/// let pattern = Pattern::parse("part%03d.dat")?;
/// assert_eq!(pattern.format(&Value::Int(7)).as_deref(), Some("part007.dat"));
/// assert_eq!(pattern.format(&Value::Undefined), None);
/// # Ok::<(), kuntur_classad::printf::PatternError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern {
    before: String,
    field: Option<Field>,
    after: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Field {
    flags: String,
    width: usize,
    precision: Option<usize>,
    conversion: char,
}

impl Pattern {
    /// Parses a pattern. Backslashes are not escape characters.
    pub fn parse(mut text: &str) -> Result<Self, PatternError> {
        let mut pattern = Self { before: String::new(), field: None, after: String::new() };
        loop {
            let plain = if pattern.field.is_none() { &mut pattern.before } else { &mut pattern.after };
            plain.push_str(take_while(&mut text, |c| c != '%'));
            if let Some(rest) = text.strip_prefix("%%") {
                plain.push('%');
                text = rest;
            } else if let Some(rest) = text.strip_prefix('%') {
                text = rest;
                if pattern.field.replace(Field::take(&mut text)?).is_some() {
                    return Err(PatternError::Several);
                }
            } else {
                return Ok(pattern);
            }
        }
    }

    /// Returns the conversion letter, if the pattern has one.
    pub fn conversion(&self) -> Option<char> {
        self.field.as_ref().map(|field| field.conversion)
    }

    /// Formats `value`, or returns `None` if the conversion does not accept its type.
    pub fn format(&self, value: &Value) -> Option<String> {
        let field = self.field.as_ref().map_or(Some(String::new()), |field| field.format(value))?;
        Some(format!("{}{field}{}", self.before, self.after))
    }
}

fn take_while<'t>(text: &mut &'t str, predicate: impl Fn(char) -> bool) -> &'t str {
    let taken;
    (taken, *text) = text.split_at(text.find(|c| !predicate(c)).unwrap_or(text.len()));
    taken
}

fn take_count(text: &mut &str) -> Result<usize, PatternError> {
    match take_while(text, |c| c.is_ascii_digit()) {
        "" => Ok(0),
        digits => digits.parse().ok().filter(|&count| count <= MAX_FIELD_WIDTH).ok_or(PatternError::TooWide),
    }
}

impl Field {
    fn take(text: &mut &str) -> Result<Self, PatternError> {
        let start = *text;
        let flags = take_while(text, |c| "-+ #0".contains(c)).to_owned();
        let width = take_count(text)?;
        let mut precision = None;
        if let Some(rest) = text.strip_prefix('.') {
            *text = rest;
            precision = Some(take_count(text)?);
        }
        let mut rest = text.trim_start_matches(['l', 'h']).chars();
        let conversion = rest.next().filter(|&c| "diuxXocfFeEgGsvV".contains(c));
        *text = rest.as_str();
        let conversion = conversion.ok_or_else(|| PatternError::Unknown(start[..start.len() - text.len()].into()))?;
        Ok(Self { flags, width, precision, conversion })
    }

    fn has_flag(&self, flag: char) -> bool {
        self.flags.contains(flag)
    }

    fn format(&self, value: &Value) -> Option<String> {
        let int = || value.as_int().or_else(|| value.as_number().filter(|n| n.is_finite()).map(|n| n as i64));
        Some(match (self.conversion, value) {
            ('s', Value::Undefined | Value::Error) => return None,
            ('s' | 'v', Value::String(text)) => self.text(&text.to_string()),
            ('s' | 'v' | 'V', _) => self.text(&value.to_string()),
            ('c', _) => self.text(&char::from_u32(int()?.try_into().ok()?)?.to_string()),
            ('d' | 'i' | 'u' | 'x' | 'X' | 'o', _) => self.format_integer(int()?),
            _ => self.real(value.as_number()?),
        })
    }

    fn text(&self, text: &str) -> String {
        self.pad("", &text.chars().take(self.precision.unwrap_or(usize::MAX)).collect::<String>(), false)
    }

    fn format_integer(&self, int: i64) -> String {
        let min_digits = self.precision.unwrap_or(1);
        let get_prefix = |mark| if self.has_flag('#') && int != 0 { mark } else { "" };
        let (prefix, digits) = match self.conversion {
            'x' => (get_prefix("0x"), format!("{int:0min_digits$x}")),
            'X' => (get_prefix("0X"), format!("{int:0min_digits$X}")),
            'o' => (get_prefix("0"), format!("{int:0min_digits$o}")),
            'u' => ("", format!("{:0min_digits$}", int.cast_unsigned())),
            _ => (self.get_sign(int < 0), format!("{:0min_digits$}", int.unsigned_abs())),
        };
        self.pad(prefix, if min_digits == 0 && int == 0 { "" } else { &digits }, self.precision.is_none())
    }

    fn real(&self, real: f64) -> String {
        let magnitude = real.abs();
        let precision = self.precision.unwrap_or(6);
        let mut digits = match self.conversion {
            _ if !real.is_finite() => magnitude.to_string().to_lowercase(),
            'f' | 'F' => format!("{magnitude:.precision$}"),
            'e' | 'E' => format_scientific(magnitude, precision),
            _ => format_general(magnitude, precision.max(1), self.has_flag('#')),
        };
        if self.has_flag('#') && real.is_finite() && !digits.contains('.') {
            digits.insert(digits.find('e').unwrap_or(digits.len()), '.');
        }
        if self.conversion.is_ascii_uppercase() {
            digits.make_ascii_uppercase();
        }
        self.pad(self.get_sign(real.is_sign_negative() && !real.is_nan()), &digits, real.is_finite())
    }

    fn get_sign(&self, negative: bool) -> &'static str {
        [(negative, "-"), (self.has_flag('+'), "+"), (self.has_flag(' '), " ")]
            .iter()
            .find(|(is_selected, _)| *is_selected)
            .map_or("", |sign| sign.1)
    }

    fn pad(&self, prefix: &str, body: &str, zeros_allowed: bool) -> String {
        let padding = self.width.saturating_sub(prefix.len() + body.chars().count());
        if self.has_flag('-') {
            format!("{prefix}{body}{:padding$}", "")
        } else if self.has_flag('0') && zeros_allowed {
            format!("{prefix}{:0<padding$}{body}", "")
        } else {
            format!("{:padding$}{prefix}{body}", "")
        }
    }
}

fn split_scientific(finite: f64, precision: usize) -> (String, i32) {
    let text = format!("{finite:.precision$e}");
    let (mantissa, exponent) = text.split_once('e').unwrap_or((&text, "0"));
    (mantissa.into(), exponent.parse().unwrap_or(0))
}

/// Formats `finite` like `%e`.
pub(crate) fn format_scientific(finite: f64, precision: usize) -> String {
    let (mantissa, exponent) = split_scientific(finite, precision);
    format!("{mantissa}e{exponent:+03}")
}

/// Formats `finite` like `%g`.
fn format_general(finite: f64, significant: usize, keep_zeros: bool) -> String {
    let (mantissa, exponent) = split_scientific(finite, significant - 1);
    let (digits, suffix) = match usize::try_from(significant as i32 - 1 - exponent) {
        Ok(decimals) if exponent >= -4 => (format!("{finite:.decimals$}"), String::new()),
        _ => (mantissa, format!("e{exponent:+03}")),
    };
    let trim = !keep_zeros && digits.contains('.');
    format!("{}{suffix}", if trim { digits.trim_end_matches('0').trim_end_matches('.') } else { &digits })
}
