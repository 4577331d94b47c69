//! Batch evaluation gives the scalar evaluator's values.

use std::collections::HashMap;

use fastrand::Rng;
use kuntur_classad::{Ad, AdTable, AttributeColumn, Context, Expr, Meter, Name, Side, Value};

use crate::{parse_ad, parse_expr};

const NOW: i64 = 1_800_000_000;
/// The number that stands for a non-numeric value. No generated expression has this value.
const NON_NUMERIC: f64 = -0.123_456_789;

const NAMES: [&str; 6] = ["A", "B", "C", "D", "E", "CurrentTime"];
const LITERALS_BY_TYPE: [&[&str]; 5] = [
    &["0", "1", "-1", "2", "7", "64", "9007199254740993", "9223372036854775807"],
    &["0.0", "-0.0", "0.5", "2.0", "-3.25", "1e308"],
    &["true", "false"],
    &[r#""a""#, r#""A""#, r#""a,b""#, r#""7""#, r#""""#, r#""nan""#],
    &["undefined", "error"],
];
const OPERATORS: &str = "|| && || && | ^ & == != =?= =!= < <= > >= << >> >>> + - * / % + - * / % ?:";
/// Each `_` is replaced by an expression.
const TEMPLATES: &str = "-_; !_; ~_; +_; _ ? _ : _; ifThenElse(_, _, _); isUndefined(_); int(_); real(_); bool(_); \
    floor(_); pow(_, _); size(strcat(_, _)); stringListMember(_, _); regexp(_, _); member(_, {1, \"a\"}); \
    quantize(_, {2, 8}); size(split(_)); time(); relTime(_); {1, 2}; max({_, _})";

struct Table(HashMap<Name, AttributeColumn>);

impl Table {
    fn new(ads: &[Ad]) -> Table {
        let build_column = |name| (Name::from(name), ads.iter().map(|ad| ad.get(name)).collect());
        Table(NAMES.map(build_column).into())
    }

    fn set_row(&mut self, row: usize, ad: &Ad) {
        for (name, column) in &mut self.0 {
            column.set_expr(row, ad.get(name));
        }
    }
}

impl AdTable for Table {
    fn get_column(&self, name: &Name) -> Option<&AttributeColumn> {
        self.0.get(name)
    }
}

fn choose_item<T: Copy>(rng: &mut Rng, items: &[T]) -> T {
    items[rng.usize(..items.len())]
}

fn generate_literal(rng: &mut Rng) -> String {
    let literals = choose_item(rng, &LITERALS_BY_TYPE);
    choose_item(rng, literals).into()
}

fn generate_expr(rng: &mut Rng, height: usize) -> String {
    let template = match rng.usize(..if height == 0 { 4 } else { 12 }) {
        0 => return generate_literal(rng),
        1..4 => return format!("{}{}", choose_item(rng, &["", "MY.", "TARGET."]), choose_item(rng, &NAMES)),
        4..7 => choose_item(rng, &Vec::from_iter(TEMPLATES.split("; "))).into(),
        _ => format!("_ {} _", choose_item(rng, &Vec::from_iter(OPERATORS.split(' ')))),
    };
    let mut text = String::new();
    for character in template.chars() {
        match character {
            '_' => text += &format!("({})", generate_expr(rng, height - 1)),
            _ => text.push(character),
        }
    }
    text
}

/// Generates ads in which some attributes have one type, and the others are missing, literals or shared expressions.
fn generate_ads(rng: &mut Rng, count: usize) -> Vec<Ad> {
    let mut ads = vec![Ad::new(); count];
    for name in NAMES {
        let texts: Vec<Option<String>> = match LITERALS_BY_TYPE.get(rng.usize(..7)) {
            Some(literals) => literals.iter().map(|text| Some(text.to_string())).collect(),
            None => vec![None, Some(generate_literal(rng)), Some(generate_expr(rng, 1)), Some(generate_expr(rng, 1))],
        };
        let exprs: Vec<_> = texts.iter().map(|text| text.as_deref().map(parse_expr)).collect();
        for ad in &mut ads {
            if let Some(expr) = &exprs[rng.usize(..exprs.len())] {
                ad.set(name, expr.clone());
            }
        }
    }
    ads
}

#[test]
fn batch_and_scalar_values_agree() {
    let mut supported_count = 0;
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let ad = generate_ads(rng, 1).remove(0);
        // Replacing every row several times also compacts the dictionaries.
        let mut ads = generate_ads(rng, 12);
        let mut table = Table::new(&ads);
        for _ in 0..seed % 8 {
            ads = generate_ads(rng, 12);
            for (row, row_ad) in ads.iter().enumerate() {
                table.set_row(row, row_ad);
            }
        }
        for _ in 0..10 {
            let text = generate_expr(rng, 3);
            let side = choose_item(rng, &[Side::My, Side::Target]);
            let rows: Vec<u32> = (0..rng.usize(1..20)).map(|_| rng.u32(..12)).collect();
            for function in ["", "isUndefined", "isError", "isInteger", "isBoolean"] {
                let expr = parse_expr(&format!("{function}({text})"));
                let context = Context::new(&ad).at(NOW);
                let Some(values) = context.evaluate_batch(&expr, side, &table, &rows, NON_NUMERIC) else { continue };
                supported_count += 1;
                assert_eq!(values.len(), rows.len());
                for (row, actual) in rows.iter().zip(values) {
                    let row_ad = &ads[*row as usize];
                    let (my, target) = if side == Side::My { (&ad, row_ad) } else { (row_ad, &ad) };
                    let expected = Context::new(my).target(target).at(NOW).evaluate(&expr).as_number();
                    let expected = Value::Real(expected.unwrap_or(NON_NUMERIC));
                    assert_eq!(Value::Real(actual), expected, "seed {seed}: {expr} in {my} with {target}");
                }
            }
        }
    }
    assert!(supported_count > 10_000, "only {supported_count} of 15,000 batches were supported");
}

/// Evaluates `expr` in `ad` against 1,000 ads, in which `A` is the row number.
fn evaluate_numbered_rows(ad: &Ad, expr: &Expr, meter: &Meter) -> Option<Vec<f64>> {
    let rows = Vec::from_iter(0..1000);
    let ads: Vec<_> = rows.iter().map(|row| Ad::new().with("A", *row)).collect();
    Context::new(ad).metered(meter).evaluate_batch(expr, Side::My, &Table::new(&ads), &rows, NON_NUMERIC)
}

#[test]
fn an_unsupported_or_circular_expression_has_no_batch_values() {
    let ad = parse_ad("[Loop = Loop + Loop]");
    for text in ["random(5)", r#"eval("A")"#, "[x = A].x", "{A}[0]", "TARGET", "noSuchFunction(A)", "isError(Loop)"] {
        assert_eq!(evaluate_numbered_rows(&ad, &parse_expr(text), &Meter::new(usize::MAX)), None, "{text}");
    }
}

#[test]
fn a_batch_is_metered() {
    let ad = Ad::new().with("Long", "x".repeat(32_000));
    let arithmetic = parse_expr("A * 7 % 11");
    let meter = Meter::new(usize::MAX);
    assert_eq!(evaluate_numbered_rows(&ad, &arithmetic, &meter).unwrap()[999], 8.0);
    assert!((100..1000).contains(&meter.used()), "{} steps", meter.used());

    // Each row is charged for the strings that it reads.
    for (expr, budget) in [(arithmetic, 100), (parse_expr("stringListMember(string(A), Long)"), 100_000)] {
        let meter = Meter::new(budget);
        assert_eq!(evaluate_numbered_rows(&ad, &expr, &meter), None);
        assert!(meter.is_spent());
    }
}
