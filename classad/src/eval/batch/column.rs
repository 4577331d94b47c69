//! Dictionary-encoded storage of one attribute of many ads.

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

use crate::eval::Operand;
use crate::{Expr, Value};

/// A smaller code is a non-negative integer, and needs no dictionary entry. Most resource amounts are such integers.
const FIRST_DICTIONARY_CODE: u32 = 1 << 31;
/// The code of a row whose ad does not define the attribute.
const MISSING: u32 = u32::MAX;

/// One attribute's expression in each row. Rows with equal expressions have equal codes.
#[derive(Default)]
pub struct AttributeColumn {
    codes: Vec<u32>,
    dictionary: IndexSet<Expr, FxBuildHasher>,
}

impl AttributeColumn {
    /// Sets the expression of `row`, or `None` if its ad lacks the attribute. The codes of all rows may change.
    pub fn set_expr(&mut self, row: usize, expr: Option<&Expr>) {
        if row >= self.codes.len() {
            self.codes.resize(row + 1, MISSING);
        }
        self.codes[row] = self.encode(expr);
        if self.dictionary.len() > 2 * self.codes.len() {
            self.remove_unused_entries();
        }
    }

    fn remove_unused_entries(&mut self) {
        let mut compacted = Self::default();
        for code in std::mem::take(&mut self.codes) {
            let new_code = self.find_dictionary_entry(code).map_or(code, |expr| compacted.encode(Some(expr)));
            compacted.codes.push(new_code);
        }
        *self = compacted;
    }

    /// Returns the code of the expression in `row`.
    #[inline]
    pub fn get_code(&self, row: u32) -> u32 {
        self.codes.get(row as usize).copied().unwrap_or(MISSING)
    }

    /// Returns the value that `code` stands for, if that is a literal.
    #[inline]
    pub(super) fn decode_literal(&self, code: u32) -> Option<Operand<'_>> {
        if code < FIRST_DICTIONARY_CODE {
            return Some(Operand::Int(code.into()));
        }
        self.find_dictionary_entry(code)?.as_literal().map(Operand::from_scalar)
    }

    #[inline]
    pub(super) fn find_dictionary_entry(&self, code: u32) -> Option<&Expr> {
        self.dictionary.get_index(code.checked_sub(FIRST_DICTIONARY_CODE)? as usize)
    }

    #[inline]
    fn encode(&mut self, expr: Option<&Expr>) -> u32 {
        let Some(expr) = expr else { return MISSING };
        if let Expr::Literal(Value::Int(int)) = expr
            && (0..i64::from(FIRST_DICTIONARY_CODE)).contains(int)
        {
            return *int as u32;
        }
        let index = self.dictionary.get_index_of(expr).unwrap_or_else(|| self.dictionary.insert_full(expr.clone()).0);
        FIRST_DICTIONARY_CODE + index as u32
    }
}

impl<'a> FromIterator<Option<&'a Expr>> for AttributeColumn {
    fn from_iter<I: IntoIterator<Item = Option<&'a Expr>>>(exprs: I) -> Self {
        // Collecting first lets the processor overlap the cache misses of many ads.
        let exprs: Vec<_> = exprs.into_iter().collect();
        let mut column = Self { codes: Vec::with_capacity(exprs.len()), ..Self::default() };
        // The slots of one machine are adjacent, and have mostly equal attributes.
        for run in exprs.chunk_by(|previous, next| previous == next) {
            let code = column.encode(run[0]);
            column.codes.extend(std::iter::repeat_n(code, run.len()));
        }
        column
    }
}
