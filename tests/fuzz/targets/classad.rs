//! Parses the input as ads in any format and as one expression, and then prints, reparses and evaluates them.

#![no_main]

use kuntur_classad::{Ad, Context, Expr, Mentions, read_ads};
use kuntur_fuzz::{check_format_round_trips, enter_chroot};

libfuzzer_sys::fuzz_target!(init: enter_chroot(), |input: &[u8]| {
    let text = String::from_utf8_lossy(input);
    let expressions = [Expr::parse(&text), Expr::parse_long(&text)].into_iter().flatten();
    let expression_ads = expressions.map(|expr| Ad::new().with("A", expr));
    for ad in read_ads(input).flatten().take(4).chain(expression_ads) {
        check_ad(&ad);
    }
});

fn check_ad(ad: &Ad) {
    check_format_round_trips(ad);
    let target = Ad::new().with("Memory", 4096).with("Name", "slot1@node7");
    let context = Context::new(ad).target(&target).at(1_790_000_000).seeded(1);
    for (_, expr) in ad.iter().take(8) {
        let value = context.evaluate(expr);
        // Functions such as `unparse` expose an expression's text, to which printing may add parentheses.
        if let Ok(reparsed) = Expr::parse(&expr.to_string())
            && value.as_str().is_none()
            && !Mentions::of(expr).crosses_scopes
        {
            assert_eq!(context.evaluate(&reparsed), value, "{expr}");
        }
        if value.is_scalar() {
            assert_eq!(context.evaluate(&Expr::parse(&value.to_string()).unwrap()), value, "{expr}");
        }
    }
}
