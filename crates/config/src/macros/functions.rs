//! The `$FUNCTION(...)` macros.

use kuntur_classad::printf::Pattern;
use kuntur_classad::{Ad, Context, Expr, Meter, Value};

use super::expand::Expansion;
use super::syntax::{split_arguments, split_name_and_default};
use crate::setting::{Setting, format_type_error};

const STEPS_TO_PARSE_BYTE: usize = 8;

#[derive(Clone, Copy)]
pub(super) enum Function<'a> {
    Env,
    Int,
    Real,
    String,
    Eval,
    Substr,
    Choice,
    RandomChoice,
    RandomInteger,
    /// `$F` with its option letters.
    Path(&'a str),
}

impl<'a> Function<'a> {
    pub fn from_name(name: &'a str) -> Option<Self> {
        Some(match name {
            "ENV" => Self::Env,
            "INT" => Self::Int,
            "REAL" => Self::Real,
            "STRING" => Self::String,
            "EVAL" => Self::Eval,
            "SUBSTR" => Self::Substr,
            "CHOICE" => Self::Choice,
            "RANDOM_CHOICE" => Self::RandomChoice,
            "RANDOM_INTEGER" => Self::RandomInteger,
            "BASENAME" => Self::Path("nx"),
            "DIRNAME" => Self::Path("p"),
            _ => {
                Self::Path(name.strip_prefix('F').filter(|options| options.chars().all(|c| "fpduwnxbqa".contains(c)))?)
            }
        })
    }

    /// Evaluates the function. `text` is its argument list, with macros already expanded.
    pub fn call(self, text: &str, expansion: &mut Expansion<'_>) -> Result<String, String> {
        expansion.scope.get_budget().charge_steps(text.len())?;
        match (self, split_arguments(text).as_slice()) {
            (Self::Env, _) => {
                let (name, default) = split_name_and_default(text);
                Ok(expansion.scope.get_env_var(name).unwrap_or_else(|| default.unwrap_or("UNDEFINED").to_owned()))
            }
            (Self::Int, [argument]) => Ok(evaluate_integer(argument, expansion)?.to_string()),
            (Self::Int, [argument, pattern]) => format_value(pattern, evaluate_integer(argument, expansion)?.into()),
            (Self::Real, [argument]) => format_value("%.16G", evaluate_real(argument, expansion)?.into()),
            (Self::Real, [argument, pattern]) => format_value(pattern, evaluate_real(argument, expansion)?.into()),
            (Self::String, [argument]) => evaluate_string(argument, expansion),
            (Self::String, [argument, pattern]) => {
                format_value(pattern, evaluate_string(argument, expansion)?.as_str().into())
            }
            (Self::Eval, [argument]) => {
                let value = evaluate_text(&expansion.expand_name_or_literal(argument)?, expansion)??;
                Ok(value.as_str().map_or_else(|| value.to_string(), str::to_owned))
            }
            (Self::Substr, [name, start]) => {
                Ok(get_substring(&expansion.expand_reference(name)?, evaluate_integer(start, expansion)?, i64::MAX))
            }
            (Self::Substr, [name, start, length]) => Ok(get_substring(
                &expansion.expand_reference(name)?,
                evaluate_integer(start, expansion)?,
                evaluate_integer(length, expansion)?,
            )),
            (Self::Choice, [index, list @ ..]) if !list.is_empty() => {
                let index = evaluate_integer(index, expansion)?;
                let mut items = get_choices(list, expansion)?;
                let position = usize::try_from(index).ok().filter(|position| *position < items.len());
                let position =
                    position.ok_or_else(|| format!("the index {index} is not between 0 and {}", items.len() - 1))?;
                Ok(items.swap_remove(position))
            }
            (Self::RandomChoice, list) => {
                let mut items = get_choices(list, expansion)?;
                Ok(items.swap_remove(expansion.scope.draw_random(items.len() as u64) as usize))
            }
            (Self::RandomInteger, [min, max]) => draw_random_integer(min, max, "1", expansion),
            (Self::RandomInteger, [min, max, step]) => draw_random_integer(min, max, step, expansion),
            (Self::Path(options), [name]) => Ok(format_path(&expansion.expand_reference(name)?, options, expansion)),
            _ => Err("wrong number of arguments".into()),
        }
    }
}

/// The outer error means that the budget is exhausted; the inner is a parse error.
fn evaluate_text(text: &str, expansion: &Expansion<'_>) -> Result<Result<Value, String>, String> {
    expansion.scope.get_budget().charge_steps(STEPS_TO_PARSE_BYTE * text.len())?;
    let meter = Meter::new(usize::MAX);
    let value = <Expr as Setting>::parse(text).map(|expr| Context::new(&Ad::new()).metered(&meter).evaluate(&expr));
    expansion.scope.get_budget().charge_steps(meter.used()).map(|()| value)
}

/// Evaluates `argument` to a number. Returns it as a float and as a truncated integer, which may be more exact.
fn evaluate_numeric(argument: &str, expansion: &mut Expansion<'_>) -> Result<(f64, i64), String> {
    let text = expansion.expand_name_or_literal(argument)?;
    let value = match text.parse().map(Value::Int).or_else(|_| text.parse().map(Value::Real)) {
        Ok(literal) => literal,
        Err(_) => evaluate_text(&text, expansion)?.unwrap_or_default(),
    };
    let number =
        value.as_number().filter(|number| number.is_finite()).ok_or_else(|| format_type_error("a number", &text))?;
    Ok((number, value.as_int().unwrap_or(number as i64)))
}

fn evaluate_integer(argument: &str, expansion: &mut Expansion<'_>) -> Result<i64, String> {
    evaluate_numeric(argument, expansion).map(|(_, truncated)| truncated)
}

fn evaluate_real(argument: &str, expansion: &mut Expansion<'_>) -> Result<f64, String> {
    evaluate_numeric(argument, expansion).map(|(number, _)| number)
}

/// Returns the string that `argument` evaluates to, or else its text.
fn evaluate_string(argument: &str, expansion: &mut Expansion<'_>) -> Result<String, String> {
    let text = expansion.expand_name_or_literal(argument)?;
    Ok(evaluate_text(&text, expansion)?.ok().and_then(|value| value.as_str().map(str::to_owned)).unwrap_or(text))
}

fn format_value(pattern: &str, value: Value) -> Result<String, String> {
    let text = Pattern::parse(pattern).map_err(|error| error.to_string())?.format(&value);
    text.ok_or_else(|| format!("the format {pattern} cannot format {value}"))
}

/// A negative `start` counts from the end, and a negative `length` omits that many characters from the end.
fn get_substring(text: &str, start: i64, length: i64) -> String {
    let count = text.chars().count() as i64;
    let start = if start < 0 { (count + start).max(0) } else { start.min(count) };
    let length = if length < 0 { (count - start + length).max(0) } else { length };
    text.chars().skip(start as usize).take(length as usize).collect()
}

/// Returns the items of `list` or, if it is one macro name, the items of that macro. Never empty.
fn get_choices(list: &[&str], expansion: &mut Expansion<'_>) -> Result<Vec<String>, String> {
    Ok(match list {
        [name] => {
            let text = expansion.expand_name_or_literal(name)?;
            expansion.scope.get_budget().charge_steps(text.len() / 4)?;
            split_arguments(&text).into_iter().map(str::to_owned).collect()
        }
        _ => list.iter().map(|argument| (*argument).to_owned()).collect(),
    })
}

fn draw_random_integer(min: &str, max: &str, step: &str, expansion: &mut Expansion<'_>) -> Result<String, String> {
    let min = evaluate_integer(min, expansion)?;
    let max = evaluate_integer(max, expansion)?;
    let step = evaluate_integer(step, expansion)?;
    if min > max || step < 1 {
        return Err("expected min, max and step, with min <= max and step >= 1".into());
    }
    let value_count = (max.abs_diff(min) / step.unsigned_abs()).saturating_add(1);
    Ok(min.saturating_add_unsigned(expansion.scope.draw_random(value_count) * step.unsigned_abs()).to_string())
}

fn format_path(path: &str, options: &str, expansion: &Expansion<'_>) -> String {
    let has_option = |option| options.contains(option);
    let strip_quotes = |quote| path.strip_circumfix(quote, quote);
    let mut path = strip_quotes('"').or_else(|| strip_quotes('\'')).unwrap_or(path).to_owned();
    if has_option('u') {
        path = path.replace('\\', "/");
    }
    if has_option('f') {
        path = expansion.scope.get_base_directory().join(path).display().to_string();
    }
    if options.contains(['p', 'd', 'n', 'x']) {
        path = select_parts(&path, options);
    }
    if has_option('w') {
        path = path.replace('/', "\\");
    }
    match (has_option('q'), has_option('a')) {
        (true, true) => format!("'{path}'"),
        (true, false) => format!("\"{path}\""),
        (false, _) => path,
    }
}

/// Option `p` selects the whole directory, each `d` one more trailing component of it, `n` the file stem and `x` the
/// extension. `b` drops the trailing slash or the leading dot.
fn select_parts(path: &str, options: &str) -> String {
    let has_option = |option| options.contains(option);
    let (directory, file) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
    let (name, extension) = file.split_at(file.rfind('.').unwrap_or(file.len()));
    let level_count = if has_option('p') { usize::MAX } else { options.matches('d').count() };
    let kept_length: usize = directory.split_inclusive('/').rev().take(level_count).map(str::len).sum();
    let directory = &directory[directory.len() - kept_length..];
    match (has_option('n'), has_option('x')) {
        (true, true) => [directory, file].concat(),
        (true, false) => [directory, name].concat(),
        (false, true) if has_option('b') => [directory, extension.trim_start_matches('.')].concat(),
        (false, true) => [directory, extension].concat(),
        (false, false) if has_option('b') => directory.trim_end_matches('/').to_owned(),
        (false, false) => directory.to_owned(),
    }
}
