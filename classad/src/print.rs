//! Formats values, expressions and ads as text.

use std::fmt::{self, Display, Write};

use crate::parse::is_plain_name;
use crate::time::{MAX_REL_TIME, format_rel_time};
use crate::{Ad, BinaryOp, Expr, Name, Node, Scope, Side, UnaryOp, Value, printf};

const CONDITIONAL: u8 = 0;
const UNARY: u8 = 11;
const ELVIS: u8 = 12;
const POSTFIX: u8 = 13;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Style {
    /// The new form, which is lossless.
    New,
    /// Like `New`, with the long form's string escapes.
    Long,
    /// The output of `string()` and `unparse()`: reals with 16 digits, `is` for `=?=`, and sorted attributes.
    Builtin,
}

pub(crate) struct Printer<W> {
    pub(crate) out: W,
    pub(crate) style: Style,
}

impl<W: Write> Printer<W> {
    /// Writes `name = expr`, which must be the last text on its line.
    pub(crate) fn write_line(&mut self, name: &Name, expr: &Expr) -> fmt::Result {
        self.name(name)?;
        self.out.write_str(" = ")?;
        match expr {
            Expr::Literal(Value::String(text)) => self.string(text.as_bytes(), true),
            _ => self.expr(expr),
        }
    }

    pub(crate) fn expr(&mut self, expr: &Expr) -> fmt::Result {
        match expr {
            Expr::Literal(value) => self.value(value),
            Expr::Tree(tree) => self.node(&tree.node),
        }
    }

    pub(crate) fn node(&mut self, node: &Node) -> fmt::Result {
        match node {
            Node::Attribute(name) => self.name(name),
            Node::Scoped(Side::My, name) => self.text("MY.")?.name(name),
            Node::Scoped(Side::Target, name) => self.text("TARGET.")?.name(name),
            Node::Scope(scope) => self.scope(*scope),
            Node::Unary(op, operand) => self.unary(*op, operand),
            Node::Binary(op, left, right) => self.binary(*op, left, right),
            Node::Conditional(condition, if_true, if_false) => self.conditional(condition, if_true, if_false),
            Node::Elvis(value, fallback) => {
                self.operand(value, ELVIS)?.text(" ?: ")?.operand(fallback, ELVIS).map(drop)
            }
            Node::Call(function, arguments) => self.text(function.name())?.members("(", arguments, ")"),
            Node::List(members) => self.members("{ ", members, " }"),
            Node::Ad(ad) => self.ad(ad),
            Node::Select(ad, name) => self.operand(ad, POSTFIX)?.text(".")?.name(name),
            Node::Index(list, index) => self.operand(list, POSTFIX)?.members("[", [index], "]"),
            Node::Parens(inner) => self.members("(", [inner], ")"),
        }
    }

    fn text(&mut self, text: &str) -> Result<&mut Self, fmt::Error> {
        self.out.write_str(text).map(|()| self)
    }

    fn scope(&mut self, scope: Scope) -> fmt::Result {
        Scope::KEYWORDS
            .iter()
            .find(|(_, keyword_scope)| *keyword_scope == scope)
            .map_or(Ok(()), |(word, _)| self.out.write_str(word))
    }

    fn unary(&mut self, op: UnaryOp, operand: &Expr) -> fmt::Result {
        self.text(op.symbol())?.operand(operand, UNARY).map(drop)
    }

    fn binary(&mut self, op: BinaryOp, left: &Expr, right: &Expr) -> fmt::Result {
        let symbol = match (op, self.style) {
            (BinaryOp::Is, Style::Builtin) => "is",
            (BinaryOp::Isnt, Style::Builtin) => "isnt",
            _ => op.symbol(),
        };
        self.operand(left, op.precedence())?.text(" ")?.text(symbol)?.text(" ")?;
        self.operand(right, op.precedence() + u8::from(!op.is_logical())).map(drop)
    }

    fn conditional(&mut self, condition: &Expr, if_true: &Expr, if_false: &Expr) -> fmt::Result {
        self.operand(condition, CONDITIONAL + 1)?.text(" ? ")?.expr(if_true)?;
        self.text(" : ")?.expr(if_false)
    }

    /// Writes `expr`, in parentheses if its precedence is below `min_precedence`.
    fn operand(&mut self, expr: &Expr, min_precedence: u8) -> Result<&mut Self, fmt::Error> {
        if get_precedence(expr) < min_precedence { self.members("(", [expr], ")") } else { self.expr(expr) }
            .map(|()| self)
    }

    fn members<'e>(&mut self, open: &str, members: impl IntoIterator<Item = &'e Expr>, close: &str) -> fmt::Result {
        self.text(open)?;
        for (index, member) in members.into_iter().enumerate() {
            self.text(if index > 0 { "," } else { "" })?.expr(member)?;
        }
        self.out.write_str(close)
    }

    pub(crate) fn ad(&mut self, ad: &Ad) -> fmt::Result {
        let mut attributes: Vec<_> = ad.iter().collect();
        if self.style == Style::Builtin {
            attributes.sort_by_key(|&(name, _)| name);
        }
        self.text("[ ")?;
        for (index, (name, expr)) in attributes.into_iter().enumerate() {
            self.text(if index > 0 { "; " } else { "" })?.name(name)?;
            self.text(" = ")?.expr(expr)?;
        }
        self.out.write_str(" ]")
    }

    fn name(&mut self, name: &Name) -> fmt::Result {
        let name = name.as_str();
        if is_plain_name(name) { self.out.write_str(name) } else { write_quoted(&mut self.out, name.as_bytes(), '\'') }
    }

    pub(crate) fn value(&mut self, value: &Value) -> fmt::Result {
        match value {
            Value::Undefined => self.out.write_str("undefined"),
            Value::Error => self.out.write_str("error"),
            Value::Bool(truth) => write!(self.out, "{truth}"),
            Value::Int(int) => write!(self.out, "{int}"),
            Value::Real(real) => self.real(*real),
            Value::String(text) => self.string(text.as_bytes(), false),
            Value::AbsTime(time) => write!(self.out, "absTime(\"{time}\")"),
            Value::RelTime(time) if time.abs() < MAX_REL_TIME => {
                write!(self.out, "relTime(\"{}\")", format_rel_time(*time))
            }
            Value::RelTime(_) => self.value(&Value::Error),
            Value::List(_) | Value::Ad(_) => self.expr(&value.clone().into()),
        }
    }

    fn real(&mut self, real: f64) -> fmt::Result {
        match real {
            f64::INFINITY => self.out.write_str("real(\"INF\")"),
            f64::NEG_INFINITY => self.out.write_str("real(\"-INF\")"),
            _ if real.is_nan() => self.out.write_str("real(\"NaN\")"),
            _ if self.style == Style::Builtin && real != 0.0 => {
                self.out.write_str(&printf::format_scientific(real, 15).to_uppercase())
            }
            _ => write!(self.out, "{real:?}"),
        }
    }

    /// The long form cannot represent a line break, or a backslash before a closing quote in the middle of a line. Such
    /// a string is written as `eval` of its new form, which has the same value here and in HTCondor.
    fn string(&mut self, bytes: &[u8], ends_line: bool) -> fmt::Result {
        if self.style != Style::Long {
            return write_quoted(&mut self.out, bytes, '"');
        }
        let fits = |text: &&str| !text.contains(needs_escape) && (ends_line || !text.ends_with('\\'));
        if let Some(text) = str::from_utf8(bytes).ok().filter(fits) {
            return write!(self.out, "\"{}\"", text.replace('"', "\\\""));
        }
        let mut escaped = String::new();
        write_quoted(&mut escaped, bytes, '"')?;
        write!(self.out, "eval(\"{}\")", escaped.replace('"', "\\\""))
    }
}

fn get_precedence(expr: &Expr) -> u8 {
    match (expr, expr.node()) {
        (_, Some(Node::Conditional(..))) => CONDITIONAL,
        (_, Some(Node::Binary(op, ..))) => op.precedence(),
        (_, Some(Node::Unary(..))) => UNARY,
        // A dot after a number would be parsed as its decimal point.
        (_, Some(Node::Elvis(..))) | (Expr::Literal(Value::Int(_) | Value::Real(_)), _) => ELVIS,
        _ => POSTFIX,
    }
}

/// Returns true for characters that could break a line or control a terminal. NUL is excluded because it has no escape
/// sequence.
fn needs_escape(c: char) -> bool {
    (c.is_control() && !matches!(c, '\0' | '\t')) || matches!(c, '\u{2028}' | '\u{2029}')
}

fn write_quoted(out: &mut impl Write, bytes: &[u8], quote_character: char) -> fmt::Result {
    fn write_octal(out: &mut impl Write, bytes: &[u8]) -> fmt::Result {
        bytes.iter().try_for_each(|byte| write!(out, "\\{byte:03o}"))
    }
    out.write_char(quote_character)?;
    for chunk in bytes.utf8_chunks() {
        let mut rest = chunk.valid();
        let is_special = |&(_, c): &(usize, char)| c == quote_character || matches!(c, '\\' | '\t') || needs_escape(c);
        while let Some((index, c)) = rest.char_indices().find(is_special) {
            out.write_str(&rest[..index])?;
            match c {
                '\n' => out.write_str("\\n"),
                '\r' => out.write_str("\\r"),
                '\t' => out.write_str("\\t"),
                '\\' | '"' | '\'' => write!(out, "\\{c}"),
                _ => write_octal(out, c.encode_utf8(&mut [0; 4]).as_bytes()),
            }?;
            rest = &rest[index + c.len_utf8()..];
        }
        out.write_str(rest)?;
        write_octal(out, chunk.invalid())?;
    }
    out.write_char(quote_character)
}

/// Supports a width, as in `{:>8}`, which requires formatting into a buffer first.
fn display(f: &mut fmt::Formatter<'_>, print: impl Fn(&mut Printer<&mut dyn Write>) -> fmt::Result) -> fmt::Result {
    if f.width().is_none() {
        return print(&mut Printer { out: f, style: Style::New });
    }
    let mut text = String::new();
    print(&mut Printer { out: &mut text, style: Style::New })?;
    f.pad(&text)
}

impl Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        display(f, |printer| printer.value(self))
    }
}

/// Formats the expression on one line in the new form, with the parentheses that precedence requires.
impl Display for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        display(f, |printer| printer.expr(self))
    }
}

impl Expr {
    /// Formats the expression in the syntax that [`parse_long`](Self::parse_long) reads.
    pub fn to_long(&self) -> String {
        let mut out = String::new();
        _ = Printer { out: &mut out, style: Style::Long }.expr(self);
        out
    }
}

/// Formats the ad on one line in the new form. [`Format`](crate::Format) writes the other formats.
impl Display for Ad {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        display(f, |printer| printer.ad(self))
    }
}
