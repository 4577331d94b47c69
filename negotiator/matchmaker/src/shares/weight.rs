use std::iter::Sum;
use std::ops::{Add, AddAssign, Mul, Sub, SubAssign};

/// Slot weight, or units of a limit. Stored in millionths, so that sums do not depend on the order of addition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Weight(i128);

impl Weight {
    pub const ZERO: Weight = Weight(0);
    pub const ONE: Weight = Weight(1_000_000);

    pub fn from_f64(number: f64) -> Weight {
        // Avoids `round`, which calls into the C library.
        Weight(i128::from((number * 1e6 + 0.5f64.copysign(number)) as i64))
    }

    /// Returns the greatest power of two that is at most this weight, or zero if the weight is below 1.
    pub fn round_down_to_power_of_two(self) -> Weight {
        (self.0 / 1_000_000).checked_ilog2().map_or(Weight::ZERO, |power| Weight(1_000_000 << power))
    }

    pub fn to_f64(self) -> f64 {
        self.0.clamp(i64::MIN.into(), i64::MAX.into()) as i64 as f64 / 1e6
    }
}

impl Add for Weight {
    type Output = Weight;
    fn add(self, other: Weight) -> Weight {
        Weight(self.0 + other.0)
    }
}

impl Sub for Weight {
    type Output = Weight;
    fn sub(self, other: Weight) -> Weight {
        Weight(self.0 - other.0)
    }
}

impl Mul<i64> for Weight {
    type Output = Weight;
    fn mul(self, factor: i64) -> Weight {
        Weight(self.0 * i128::from(factor))
    }
}

impl AddAssign for Weight {
    fn add_assign(&mut self, other: Weight) {
        *self = *self + other;
    }
}

impl SubAssign for Weight {
    fn sub_assign(&mut self, other: Weight) {
        *self = *self - other;
    }
}

impl Sum for Weight {
    fn sum<I: Iterator<Item = Weight>>(weights: I) -> Weight {
        weights.fold(Weight::ZERO, Add::add)
    }
}
