//! The built-in functions. `table` lists them, and the other modules implement them.

mod compile;
mod convert;
mod jobs;
mod lists;
mod numbers;
mod patterns;
mod pcre;
mod reflection;
mod string_lists;
mod strings;
mod table;
mod times;
mod user_map;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::RangeInclusive;

pub use self::user_map::UserMaps;
use crate::eval::{EvalResult, Evaluator, FrameId, Operand};
use crate::{Expr, Name};

/// What a call's result depends on in addition to the values of its arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Nature {
    /// Nothing, or only the time zone.
    Pure,
    /// The current time.
    Clock,
    /// Random numbers.
    Random,
    /// The host, which it reads or writes to: `userHome`, `userMap` and `debug`.
    Host,
    /// The source text of its arguments, or attributes that they do not name: `eval`, `unparse`, `unresolved`,
    /// `evalInEachContext` and `countMatches`.
    Reflective,
}

/// The function that a call names. Calling one that does not exist gives `error`.
///
/// ```
/// # use kuntur_classad::{Function, Nature};
/// assert_eq!(Function::from("formatTime").nature(0), Nature::Clock);
/// assert_eq!(Function::from("formatTime").nature(1), Nature::Pure);
/// ```
#[derive(Clone)]
pub struct Function {
    name: Name,
    builtin: Option<&'static Builtin>,
}

struct Builtin {
    name: &'static str,
    arity: RangeInclusive<usize>,
    nature: Nature,
    body: Body,
}

type EagerFunction = for<'a> fn(&mut Evaluator<'a>, &[Operand<'a>]) -> EvalResult<'a>;

pub(crate) enum Body {
    /// Receives its arguments unevaluated.
    Lazy(for<'a> fn(&mut Evaluator<'a>, &'a [Expr], FrameId) -> EvalResult<'a>),
    /// Receives evaluated arguments, including `error` and `undefined`.
    Eager(EagerFunction),
    /// Receives evaluated arguments. If one is `error` or `undefined`, that is the result and the body is not called.
    Strict(EagerFunction),
    /// Like `Strict`, but `undefined` takes precedence over `error`.
    UndefinedFirst(EagerFunction),
}

impl Function {
    /// Returns the name with its original letter case.
    pub fn name(&self) -> &str {
        self.name.as_str()
    }

    /// Returns true if a built-in function has this name.
    pub fn exists(&self) -> bool {
        self.builtin.is_some()
    }

    /// Returns what a call with `argument_count` arguments depends on.
    pub fn nature(&self, argument_count: usize) -> Nature {
        match self.find_builtin(argument_count).map_or(Nature::Pure, |builtin| builtin.nature) {
            // An explicit argument replaces the current time.
            Nature::Clock if argument_count > 0 => Nature::Pure,
            nature => nature,
        }
    }

    fn find_builtin(&self, argument_count: usize) -> Option<&'static Builtin> {
        self.builtin.filter(|builtin| builtin.arity.contains(&argument_count))
    }

    /// Returns the body of a call with `argument_count` arguments, if it reads only their values and the clock.
    pub(crate) fn find_value_body(&self, argument_count: usize) -> Option<&'static Body> {
        let builtin = self.find_builtin(argument_count)?;
        let reads_only_values = matches!(builtin.nature, Nature::Pure | Nature::Clock);
        (reads_only_values && !matches!(builtin.body, Body::Lazy(_))).then_some(&builtin.body)
    }

    #[inline(never)]
    pub(crate) fn call<'a>(
        &self,
        evaluator: &mut Evaluator<'a>,
        arguments: &'a [Expr],
        frame_id: FrameId,
    ) -> Operand<'a> {
        let Some(builtin) = self.find_builtin(arguments.len()) else { return Operand::Error };
        evaluator.run_nested(3, |evaluator| builtin.body.run(evaluator, arguments, frame_id).into())
    }
}

impl Body {
    fn run<'a>(&self, evaluator: &mut Evaluator<'a>, arguments: &'a [Expr], frame_id: FrameId) -> EvalResult<'a> {
        if let Self::Lazy(body) = self {
            return body(evaluator, arguments, frame_id);
        }
        evaluator.spend(arguments.len())?;
        let mut inline_values = [Operand::Undefined; 4];
        let mut heap_values = Vec::new();
        let values = inline_values.get_mut(..arguments.len()).unwrap_or_else(|| {
            heap_values.resize(arguments.len(), Operand::Undefined);
            &mut heap_values
        });
        for (value, argument) in values.iter_mut().zip(arguments) {
            *value = evaluator.evaluate(argument, frame_id);
        }
        self.apply(evaluator, values)
    }

    /// Applies the function to the `values` of its arguments. A lazy function returns `error`.
    #[inline]
    pub(crate) fn apply<'a>(&self, evaluator: &mut Evaluator<'a>, values: &[Operand<'a>]) -> EvalResult<'a> {
        match self {
            Self::Eager(body) => body(evaluator, values),
            Self::UndefinedFirst(_) if values.iter().any(|value| value.is_undefined()) => Err(Operand::Undefined),
            Self::Strict(body) | Self::UndefinedFirst(body) => {
                Operand::check_strict(values).and_then(|()| body(evaluator, values))
            }
            Self::Lazy(_) => Err(Operand::Error),
        }
    }
}

impl From<&str> for Function {
    fn from(name: &str) -> Self {
        Self {
            name: name.into(),
            builtin: table::BUILTINS.iter().find(|builtin| builtin.name.eq_ignore_ascii_case(name)),
        }
    }
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Function {}

impl Hash for Function {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Returns the string argument at `index`, or `default` if the call has fewer arguments.
fn get_text_argument<'a>(arguments: &[Operand<'a>], index: usize, default: &'a [u8]) -> EvalResult<'a, &'a [u8]> {
    arguments.get(index).map_or(Ok(default), |argument| argument.text())
}
