//! Formats the ad files of consecutive jobs, whose ads usually differ only in their top layers.

use std::sync::Arc;

use kuntur_classad::{Ad, Format};

#[derive(Default)]
pub struct AdPrinter {
    /// An ad with the base and the top layer's names that `inherited_text` is for.
    sample: Ad,
    inherited_text: String,
}

impl AdPrinter {
    /// Returns `ad` in the long form, with the attributes of its top layer last.
    pub fn format_ad(&mut self, ad: &Ad) -> String {
        let Some(base) = ad.base() else { return Format::Long.text(ad) };
        let top_layer = ad.own_ad();
        if !(self.sample.base().is_some_and(|other| Arc::ptr_eq(base, other)) && self.sample.has_same_names(ad)) {
            let inherited = base.iter().filter(|(name, _)| !top_layer.contains(*name));
            self.inherited_text = Format::Long.text(&inherited.map(|(name, expr)| (name, expr.clone())).collect());
            self.sample = ad.clone();
        }
        [&*self.inherited_text, &Format::Long.text(&top_layer)].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_attribute_is_printed_once_with_its_current_value() {
        let first_base = Arc::new(Ad::new().with("A", 1).with("B", 2));
        let second_base = Arc::new(Ad::new().with("A", 7).with("B", 8));
        let cases = [
            (Ad::over(first_base.clone()).with("A", 3), "B = 2\nA = 3\n"),
            (Ad::over(first_base.clone()).with("A", 4), "B = 2\nA = 4\n"),
            (Ad::over(first_base).with("B", 5), "A = 1\nB = 5\n"),
            (Ad::over(second_base).with("B", 5), "A = 7\nB = 5\n"),
            (Ad::new().with("B", 6), "B = 6\n"),
        ];
        let mut printer = AdPrinter::default();
        for (ad, expected) in cases {
            assert_eq!(printer.format_ad(&ad), expected);
        }
    }
}
