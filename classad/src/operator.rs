//! The operators, their symbols and their precedence.

use std::fmt;

/// A prefix operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum UnaryOp {
    /// `+`
    Plus,
    /// `-`
    Minus,
    /// `!`
    Not,
    /// `~`
    BitNot,
}

impl UnaryOp {
    /// Returns the operator's symbol.
    pub fn symbol(self) -> &'static str {
        match self {
            Self::Plus => "+",
            Self::Minus => "-",
            Self::Not => "!",
            Self::BitNot => "~",
        }
    }

    pub(crate) fn from_symbol(symbol: &str) -> Option<Self> {
        [Self::Plus, Self::Minus, Self::Not, Self::BitNot].into_iter().find(|op| op.symbol() == symbol)
    }
}

macro_rules! binary_operators {
    ($($precedence:literal: $($variant:ident $symbol:literal),+;)+) => {
        /// An infix operator.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum BinaryOp {
            $($(#[doc = concat!("`", $symbol, "`")] $variant,)+)+
        }

        impl BinaryOp {
            /// Returns the operator's symbol.
            pub fn symbol(self) -> &'static str {
                match self { $($(Self::$variant => $symbol,)+)+ }
            }

            /// Returns the precedence; higher binds tighter. The conditional operator has 0.
            pub(crate) fn precedence(self) -> u8 {
                match self { $($(Self::$variant)|+ => $precedence,)+ }
            }

            pub(crate) fn from_symbol(symbol: &str) -> Option<Self> {
                match symbol {
                    $($($symbol => Some(Self::$variant),)+)+
                    _ if symbol.eq_ignore_ascii_case("is") => Some(Self::Is),
                    _ if symbol.eq_ignore_ascii_case("isnt") => Some(Self::Isnt),
                    _ => None,
                }
            }
        }
    };
}

binary_operators! {
    1: Or "||";
    2: And "&&";
    3: BitOr "|";
    4: BitXor "^";
    5: BitAnd "&";
    6: Equal "==", NotEqual "!=", Is "=?=", Isnt "=!=";
    7: Less "<", LessOrEqual "<=", Greater ">", GreaterOrEqual ">=";
    8: ShiftLeft "<<", ShiftRight ">>", ShiftRightUnsigned ">>>";
    9: Add "+", Subtract "-";
    10: Multiply "*", Divide "/", Remainder "%";
}

impl BinaryOp {
    /// Returns true for `&&` and `||`, which are associative.
    pub fn is_logical(self) -> bool {
        matches!(self, Self::And | Self::Or)
    }

    /// Returns true for the equality, identity and ordering operators.
    pub fn is_comparison(self) -> bool {
        (Self::Equal.precedence()..=Self::Less.precedence()).contains(&self.precedence())
    }
}

impl fmt::Display for UnaryOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.symbol())
    }
}

impl fmt::Display for BinaryOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.symbol())
    }
}
