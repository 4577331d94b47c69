//! Name resolution: finds the ad that defines an attribute.

use super::{EvalResult, Evaluator, Operand};
use crate::{Ad, Expr, Name, Node, Scope, Side};

/// Identifies an ad in which expressions are evaluated: MY, TARGET, or a nested ad that this evaluation has entered.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct FrameId(u32);

impl FrameId {
    pub(super) const MY: Self = Self(0);
    const TARGET: Self = Self(1);
    const FIRST_NESTED: u32 = 2;
}

#[derive(Clone, Copy)]
pub(super) struct Frame<'a> {
    ad: &'a Ad,
    parent: Option<FrameId>,
    /// Whether the outermost enclosing ad is MY or TARGET.
    side: Side,
    /// If true, an unscoped name that is not found in this frame is looked up on the other side.
    falls_through: bool,
}

pub(crate) type Lookup<'a> = Option<(&'a Expr, FrameId)>;

impl<'a> Evaluator<'a> {
    #[inline]
    fn get_frame(&self, frame_id: FrameId) -> Frame<'a> {
        let outermost = |ad, side| Frame { ad, parent: None, side, falls_through: true };
        match (frame_id, self.context.target) {
            (FrameId::MY, _) => outermost(self.context.my, Side::My),
            (FrameId::TARGET, Some(target)) => outermost(target, Side::Target),
            _ => self.nested_frames[(frame_id.0 - FrameId::FIRST_NESTED) as usize],
        }
    }

    pub(crate) fn get_ad(&self, frame_id: FrameId) -> &'a Ad {
        self.get_frame(frame_id).ad
    }

    fn push_frame(&mut self, frame: Frame<'a>) -> FrameId {
        self.nested_frames.push(frame);
        FrameId(self.nested_frames.len() as u32 - 1 + FrameId::FIRST_NESTED)
    }

    #[inline(never)]
    pub(crate) fn push_nested_frame(&mut self, ad: &'a Ad, parent: FrameId) -> FrameId {
        self.push_frame(Frame { ad, parent: Some(parent), side: self.get_frame(parent).side, falls_through: false })
    }

    /// Pushes a frame for `ad`, which a function created and which has no enclosing ad.
    pub(crate) fn push_detached_ad(&mut self, ad: Ad) -> Operand<'a> {
        let Some(Node::Ad(ad)) = self.store_in_arena(ad.into()).node() else { return Operand::Error };
        Operand::Ad(self.push_frame(Frame { ad, parent: None, side: Side::My, falls_through: false }))
    }

    /// Pushes a copy of the frame `frame_id` in which unscoped names fall through to the other side.
    pub(crate) fn push_fall_through_frame(&mut self, frame_id: FrameId) -> FrameId {
        self.push_frame(Frame { falls_through: true, ..self.get_frame(frame_id) })
    }

    #[inline]
    fn get_other_side(&mut self, frame_id: FrameId) -> Option<FrameId> {
        self.check_external_access().ok().and(self.context.target)?;
        Some(if self.get_frame(frame_id).side == Side::My { FrameId::TARGET } else { FrameId::MY })
    }

    /// Looks up `name` in the ad of `frame_id`, then in its enclosing ads.
    #[inline]
    pub(crate) fn find_in_enclosing_ads(&self, name: &Name, mut frame_id: FrameId) -> Lookup<'a> {
        loop {
            let frame = self.get_frame(frame_id);
            if let Some(expr) = frame.ad.get(name) {
                return Some((expr, frame_id));
            }
            frame_id = frame.parent?;
        }
    }

    #[inline]
    pub(crate) fn find_unscoped(&mut self, name: &Name, frame_id: FrameId) -> Lookup<'a> {
        self.find_in_enclosing_ads(name, frame_id).or_else(|| {
            self.get_frame(frame_id).falls_through.then(|| self.find_scoped(Side::Target, name, frame_id))?
        })
    }

    #[inline]
    pub(crate) fn find_scoped(&mut self, side: Side, name: &Name, frame_id: FrameId) -> Lookup<'a> {
        let start = if side == Side::My { frame_id } else { self.get_other_side(frame_id)? };
        self.find_in_enclosing_ads(name, start)
    }

    #[inline]
    pub(super) fn evaluate_attribute(&mut self, name: &Name, frame_id: FrameId) -> Operand<'a> {
        match self.find_unscoped(name, frame_id) {
            Some((expr, frame_id)) => self.evaluate(expr, frame_id),
            None => self.evaluate_missing_attribute(name),
        }
    }

    /// Returns the value of the unscoped `name`, which no ad defines.
    pub(super) fn evaluate_missing_attribute(&mut self, name: &Name) -> Operand<'a> {
        if name == "CurrentTime" { self.now().map(Operand::Int).into() } else { Operand::Undefined }
    }

    #[inline]
    pub(super) fn evaluate_scoped(&mut self, side: Side, name: &Name, frame_id: FrameId) -> Operand<'a> {
        match self.find_scoped(side, name, frame_id) {
            Some((expr, frame_id)) => self.evaluate(expr, frame_id),
            None => Operand::Undefined,
        }
    }

    #[inline(never)]
    pub(super) fn evaluate_scope(&mut self, scope: Scope, frame_id: FrameId) -> Operand<'a> {
        let found = match scope {
            Scope::My => Some(frame_id),
            Scope::Target => self.get_other_side(frame_id),
            Scope::Parent => self.get_frame(frame_id).parent,
            Scope::Root => (!self.is_isolated && self.context.target.is_none()).then_some(FrameId::MY),
        };
        found.map_or(Operand::Undefined, Operand::Ad)
    }

    #[inline(never)]
    pub(super) fn select(&mut self, from: Operand<'a>, name: &Name) -> Operand<'a> {
        self.run_nested(1, |evaluator| match from {
            Operand::Undefined => from,
            Operand::Ad(frame_id) => match evaluator.find_in_enclosing_ads(name, frame_id) {
                Some((expr, frame_id)) => evaluator.evaluate(expr, frame_id),
                None => {
                    Scope::named(name).map_or(Operand::Undefined, |scope| evaluator.evaluate_scope(scope, frame_id))
                }
            },
            _ => evaluator.select_in_each(from, name).into(),
        })
    }

    fn select_in_each(&mut self, list: Operand<'a>, name: &Name) -> EvalResult<'a> {
        let list = list.list()?;
        Ok(self.run_nested(2, |evaluator| {
            evaluator.map_list(list, |evaluator, member| evaluator.select(member, name)).into()
        }))
    }
}
