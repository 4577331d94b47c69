//! Lists, whose members are evaluated lazily.

use super::{EvalResult, Evaluator, FrameId, Operand};
use crate::Expr;

#[derive(Clone, Copy)]
pub(crate) enum List<'a> {
    Literal(&'a [Expr], FrameId),
    Computed(usize),
}

impl<'a> Evaluator<'a> {
    pub(crate) fn get_list_length(&self, list: List<'a>) -> usize {
        match list {
            List::Literal(members, _) => members.len(),
            List::Computed(list_index) => self.lists[list_index].len(),
        }
    }

    /// Evaluates the member at `index`, which must be less than the length of `list`.
    pub(crate) fn get_member(&mut self, list: List<'a>, index: usize) -> Operand<'a> {
        match list {
            List::Literal(members, frame_id) => self.evaluate(&members[index], frame_id),
            List::Computed(list_index) => self.lists[list_index][index],
        }
    }

    /// Charges one step per member of `list` and returns its index range.
    pub(crate) fn charge_list_scan(&mut self, list: List<'a>) -> EvalResult<'a, std::ops::Range<usize>> {
        let length = self.get_list_length(list);
        self.spend(length).map(|()| 0..length)
    }

    pub(crate) fn evaluate_members(&mut self, list: List<'a>) -> EvalResult<'a, Vec<Operand<'a>>> {
        let mut members = Vec::new();
        for index in self.charge_list_scan(list)? {
            members.push(self.get_member(list, index));
        }
        Ok(members)
    }

    /// Returns a new list with `transform` applied to each member of `list`.
    pub(crate) fn map_list(
        &mut self,
        list: List<'a>,
        transform: impl Fn(&mut Self, Operand<'a>) -> Operand<'a>,
    ) -> EvalResult<'a> {
        let mut members = self.evaluate_members(list)?;
        for member in &mut members {
            *member = transform(self, *member);
        }
        Ok(self.list(members))
    }

    pub(crate) fn list(&mut self, members: Vec<Operand<'a>>) -> Operand<'a> {
        self.lists.push(members);
        Operand::ComputedList(self.lists.len() - 1)
    }
}
