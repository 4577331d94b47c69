//! Batch evaluation: evaluates one expression between one ad and many, an operator at a time.
//!
//! Operators and functions have the scalar evaluator's definitions. A batch takes at least as many steps as the scalar
//! evaluation of any of its rows, so a batch that finishes has no row that exceeds a limit.

mod column;
mod vector;

pub use self::column::AttributeColumn;
use self::vector::Vector;
use super::{Arena, Context, EvalResult, Evaluator, FrameId, Operand, operators};
use crate::limits::BYTES_PER_STEP;
use crate::{Ad, BinaryOp, Expr, Function, Name, Node, Side};

/// The nesting of operators and references above which a batch is unsupported.
const MAX_BATCH_DEPTH: usize = 100;
const STEPS_PER_NODE: usize = 2;
/// The number of rows that a typed loop processes in the time of one step.
const ROWS_PER_STEP: usize = 8;

/// Ads that are stored by attribute.
pub trait AdTable {
    /// Returns the column of the attribute `name`. It may return `None` if no ad defines `name`.
    fn get_column(&self, name: &Name) -> Option<&AttributeColumn>;
}

impl Context<'_> {
    /// Evaluates `expr`, as an attribute of the ad on `side`, with each of the `rows` of `table` as TARGET. Returns each
    /// value [as a number](crate::Value::as_number), or `default` if it is none.
    ///
    /// Returns `None` if the caller must evaluate each row separately: if the evaluation reaches a nested ad, a list of
    /// non-literals, a subscript, or a function that is random, reflective or reads the host, or if it exceeds a limit.
    pub fn evaluate_batch(
        self,
        expr: &Expr,
        side: Side,
        table: &dyn AdTable,
        rows: &[u32],
        default: f64,
    ) -> Option<Vec<f64>> {
        let arena = Arena::default();
        let mut batch = BatchEvaluator { scalar: Evaluator::new(&self, false, &arena), ad: self.my, table, depth: 0 };
        let values = batch.evaluate(expr, side, rows);
        let is_within_limits = batch.scalar.charge_meter();
        let values = values.filter(|_| is_within_limits)?;
        Some(match values.to_reals(rows.len()) {
            Some(reals) => reals.into_owned(),
            None => (0..rows.len()).map(|position| values.get(position).number().unwrap_or(default)).collect(),
        })
    }
}

/// Its methods return `None` if the batch is unsupported or exceeds a limit.
struct BatchEvaluator<'a> {
    /// Counts the steps and runs the functions.
    scalar: Evaluator<'a>,
    ad: &'a Ad,
    table: &'a dyn AdTable,
    depth: usize,
}

impl<'a> BatchEvaluator<'a> {
    #[inline]
    fn evaluate(&mut self, expr: &'a Expr, side: Side, rows: &[u32]) -> Option<Vector<'a>> {
        match expr.node() {
            Some(node) => self.evaluate_tree(node, side, rows),
            None => Some(Vector::Constant(self.scalar.evaluate(expr, FrameId::MY))),
        }
    }

    fn evaluate_tree(&mut self, node: &'a Node, side: Side, rows: &[u32]) -> Option<Vector<'a>> {
        if self.depth == MAX_BATCH_DEPTH {
            return None;
        }
        self.scalar.spend(STEPS_PER_NODE).ok()?;
        self.depth += 1;
        let values = self.evaluate_node(node, side, rows);
        self.depth -= 1;
        values
    }

    fn evaluate_node(&mut self, node: &'a Node, side: Side, rows: &[u32]) -> Option<Vector<'a>> {
        match node {
            Node::Attribute(name) => self.evaluate_reference(name, &[side, side.other()], false, rows),
            Node::Scoped(Side::My, name) => self.evaluate_reference(name, &[side], true, rows),
            Node::Scoped(Side::Target, name) => self.evaluate_reference(name, &[side.other()], true, rows),
            Node::Parens(inner) => self.evaluate(inner, side, rows),
            Node::Unary(op, operand) => {
                let operands = [self.evaluate(operand, side, rows)?];
                self.apply_by_row(&operands, rows.len(), |_, values| operators::apply_unary(*op, values[0]))
            }
            Node::Binary(op, left, right) if op.is_logical() => {
                let is_or = *op == BinaryOp::Or;
                let select = |left| operators::short_circuit(is_or, left).map(|()| 0);
                let combine = |left, right| operators::apply_logical(is_or, left, right);
                self.evaluate_lazily(left, &[right], select, combine, side, rows)
            }
            Node::Binary(op, left, right) => {
                let operands = [self.evaluate(left, side, rows)?, self.evaluate(right, side, rows)?];
                self.apply_binary(*op, &operands, rows.len())
            }
            Node::Conditional(condition, if_true, if_false) => {
                self.evaluate_conditional([condition, if_true, if_false], side, rows)
            }
            Node::Elvis(value, fallback) => {
                let select = |value: Operand<'a>| if value.is_undefined() { Ok(0) } else { Err(value) };
                self.evaluate_lazily(value, &[fallback], select, |_, fallback| fallback, side, rows)
            }
            Node::Call(function, arguments) => self.evaluate_call(function, arguments, side, rows),
            Node::List(members) => {
                self.scalar.spend(members.len()).ok()?;
                let has_only_literals = members.iter().all(|member| member.node().is_none());
                has_only_literals.then_some(Vector::Constant(Operand::ListLiteral(node, FrameId::MY)))
            }
            Node::Scope(_) | Node::Ad(_) | Node::Select(..) | Node::Index(..) => None,
        }
    }

    /// Evaluates the attribute `name` on the first of `sides` that defines it.
    fn evaluate_reference(&mut self, name: &Name, sides: &[Side], is_scoped: bool, rows: &[u32]) -> Option<Vector<'a>> {
        let Some((&side, later_sides)) = sides.split_first() else {
            let value = if is_scoped { Operand::Undefined } else { self.scalar.evaluate_missing_attribute(name) };
            return Some(Vector::Constant(value));
        };
        let evaluate_definition = |batch: &mut Self, expr: Option<&'a Expr>, rows: &[u32]| match expr {
            Some(expr) => batch.evaluate(expr, side, rows),
            None => batch.evaluate_reference(name, later_sides, is_scoped, rows),
        };
        if side == Side::My {
            return evaluate_definition(self, self.ad.get(name), rows);
        }
        match self.table.get_column(name) {
            Some(column) => self.evaluate_column(column, rows, evaluate_definition),
            None => evaluate_definition(self, None, rows),
        }
    }

    /// Reads the literals in `column`, and calls `evaluate_definition` once for each other entry, with its rows.
    fn evaluate_column(
        &mut self,
        column: &'a AttributeColumn,
        rows: &[u32],
        evaluate_definition: impl Fn(&mut Self, Option<&'a Expr>, &[u32]) -> Option<Vector<'a>>,
    ) -> Option<Vector<'a>> {
        self.scalar.spend(rows.len() / ROWS_PER_STEP).ok()?;
        let first_code = column.get_code(*rows.first()?);
        if rows.iter().all(|row| column.get_code(*row) == first_code) {
            return match column.decode_literal(first_code) {
                Some(integer @ Operand::Int(_)) => Some(Vector::Constant(integer)),
                _ => evaluate_definition(self, column.find_dictionary_entry(first_code), rows),
            };
        }
        let get_literal = |row: &u32| column.decode_literal(column.get_code(*row));
        let literals = rows.iter().map(|row| get_literal(row).unwrap_or(Operand::Undefined));
        let mut values = match Vector::from_operands(literals) {
            Vector::Mixed(values) => values,
            typed => return Some(typed),
        };
        self.scalar.spend(count_scan_steps(&values)).ok()?;
        let mut pending = Vec::new();
        for (row, position) in rows.iter().zip(0u32..) {
            if get_literal(row).is_none() {
                pending.push((column.get_code(*row), position));
            }
        }
        pending.sort_unstable();
        let mut group_rows = Vec::new();
        for group in pending.chunk_by(|left, right| left.0 == right.0) {
            group_rows.clear();
            group_rows.extend(group.iter().map(|(_, position)| rows[*position as usize]));
            let group_values = evaluate_definition(self, column.find_dictionary_entry(group[0].0), &group_rows)?;
            for (group_position, (_, position)) in group.iter().enumerate() {
                values[*position as usize] = group_values.get(group_position);
            }
        }
        Some(Vector::from_vec(values))
    }

    fn evaluate_conditional(&mut self, operands: [&'a Expr; 3], side: Side, rows: &[u32]) -> Option<Vector<'a>> {
        let [condition, if_true, if_false] = operands;
        let select = |condition: Operand<'a>| condition.truth().map(usize::from);
        self.evaluate_lazily(condition, &[if_false, if_true], select, |_, branch| branch, side, rows)
    }

    /// Evaluates `first`, from whose value `select` returns a row's result or the index of one of `branches`. Each branch
    /// is evaluated only on the rows that select it, whose result is `combine` of both values.
    fn evaluate_lazily(
        &mut self,
        first: &'a Expr,
        branches: &[&'a Expr],
        select: impl Fn(Operand<'a>) -> EvalResult<'a, usize>,
        combine: impl Fn(Operand<'a>, Operand<'a>) -> Operand<'a>,
        side: Side,
        rows: &[u32],
    ) -> Option<Vector<'a>> {
        let first_values = self.evaluate(first, side, rows)?;
        if let Vector::Constant(first_value) = first_values {
            return match select(first_value) {
                Ok(branch) => match self.evaluate(branches[branch], side, rows)? {
                    Vector::Constant(value) => Some(Vector::Constant(combine(first_value, value))),
                    values => self.apply_by_row(&[values], rows.len(), |_, values| combine(first_value, values[0])),
                },
                Err(result) => Some(Vector::Constant(result)),
            };
        }
        self.scalar.spend(rows.len()).ok()?;
        let mut results = vec![Operand::Undefined; rows.len()];
        let mut positions_by_branch = [Vec::new(), Vec::new()];
        for (position, result) in results.iter_mut().enumerate() {
            match select(first_values.get(position)) {
                Ok(branch) => positions_by_branch[branch].push(position),
                Err(value) => *result = value,
            }
        }
        for (branch, positions) in branches.iter().zip(positions_by_branch) {
            if positions.is_empty() {
                continue;
            }
            let branch_rows: Vec<_> = positions.iter().map(|position| rows[*position]).collect();
            let values = self.evaluate(branch, side, &branch_rows)?;
            for (branch_position, position) in positions.into_iter().enumerate() {
                results[position] = combine(first_values.get(position), values.get(branch_position));
            }
        }
        Some(Vector::from_vec(results))
    }

    fn evaluate_call(
        &mut self,
        function: &Function,
        arguments: &'a [Expr],
        side: Side,
        rows: &[u32],
    ) -> Option<Vector<'a>> {
        if let [condition, if_true, if_false] = arguments
            && function.name().eq_ignore_ascii_case("ifThenElse")
        {
            return self.evaluate_conditional([condition, if_true, if_false], side, rows);
        }
        let body = function.find_value_body(arguments.len())?;
        let operands: Vec<_> =
            arguments.iter().map(|argument| self.evaluate(argument, side, rows)).collect::<Option<_>>()?;
        self.apply_by_row(&operands, rows.len(), |scalar, values| body.apply(scalar, values).into())
    }

    fn apply_binary(&mut self, op: BinaryOp, operands: &[Vector<'a>; 2], row_count: usize) -> Option<Vector<'a>> {
        if let [Vector::Constant(left), Vector::Constant(right)] = operands {
            return Some(Vector::Constant(operators::apply_binary(op, *left, *right)));
        }
        self.scalar.spend(row_count / ROWS_PER_STEP).ok()?;
        Vector::apply_numeric(op, &operands[0], &operands[1], row_count).or_else(|| {
            self.apply_by_row(operands, row_count, |_, values| operators::apply_binary(op, values[0], values[1]))
        })
    }

    /// Calls `apply` with each row's values of `operands`, or only once if they are constant.
    fn apply_by_row(
        &mut self,
        operands: &[Vector<'a>],
        row_count: usize,
        apply: impl Fn(&mut Evaluator<'a>, &[Operand<'a>]) -> Operand<'a>,
    ) -> Option<Vector<'a>> {
        let mut values = vec![Operand::Undefined; operands.len()];
        let mut apply_at = |position| {
            for (value, operand) in values.iter_mut().zip(operands) {
                *value = operand.get(position);
            }
            self.scalar.spend(count_scan_steps(&values)).ok()?;
            Some(apply(&mut self.scalar, &values))
        };
        if operands.iter().all(|operand| matches!(operand, Vector::Constant(_))) {
            return apply_at(0).map(Vector::Constant);
        }
        let mut results = Vec::with_capacity(row_count);
        for position in 0..row_count {
            results.push(apply_at(position)?);
        }
        Some(Vector::from_vec(results))
    }
}

/// Returns the steps for reading each of `values` once.
fn count_scan_steps(values: &[Operand]) -> usize {
    values.iter().map(|value| 1 + value.text().map_or(0, <[u8]>::len) / BYTES_PER_STEP).sum()
}
