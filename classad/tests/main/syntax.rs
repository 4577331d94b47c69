//! Syntax error messages, and printing that preserves values.

use fastrand::Rng;
use kuntur_classad::{Ad, BinaryOp, Context, Expr, Node, UnaryOp, Value};

use crate::{parse_ad, parse_expr};

#[test]
fn errors_report_the_cause_and_location() {
    let cases = [
        ("", 1, 1, "expected a value"),
        ("1 +\n  * 2", 2, 3, "expected a value"),
        ("\"ñ\" x", 1, 5, "expected an operator or the end"),
        ("Cpus = 1", 1, 6, "expected an operator; `==` compares"),
        ("f(1 2)", 1, 5, "expected an operator, a separator or the closing bracket"),
        ("(1 + 2", 1, 7, "a bracket is not closed"),
        ("a == \"open", 1, 6, "this string is not closed"),
        ("Memory > 4K", 1, 10, "not a number: write decimal digits, without a unit"),
        ("1 + 017", 1, 5, "an integer cannot start with 0"),
        ("9223372036854775808", 1, 1, "this integer does not fit in 64 bits"),
        ("a ? b", 1, 3, "this `?` has no `:`"),
        ("a : b", 1, 3, "this `:` has no `?`"),
        ("[a 1]", 1, 4, "expected `=` after the name"),
        ("MY.", 1, 4, "expected an attribute name"),
    ];
    for (text, line, column, message) in cases {
        let error = Expr::parse(text).unwrap_err();
        assert_eq!((error.line(), error.column(), error.message()), (line, column, message), "{text}");
    }
}

#[test]
fn expressions_print_in_canonical_form() {
    let cases = [
        ("self.a+other.B", "MY.a + TARGET.B"),
        ("x is UNDEFINED", "x =?= undefined"),
        ("IfThenElse( a, {1, 2}, (3e0) )", "IfThenElse(a,{ 1,2 },(3.0))"),
        ("a + b ? : c", "(a + b) ?: c"),
        (".'odd name'", "root.'odd name'"),
    ];
    for (text, printed) in cases {
        assert_eq!(parse_expr(text).to_string(), printed);
    }
}

fn generate_tree(rng: &mut Rng, height: u8) -> Expr {
    use BinaryOp::*;
    if height == 0 {
        let leaves = ["0", "1", "-2", "2.5", "true", "undefined", "error", "\"s\"", "a", "MY.b", "MY", "{1, 2}"];
        return parse_expr(rng.choice(leaves).unwrap());
    }
    let [a, b, c] = [(); 3].map(|()| rng.u8(..height)).map(|height| generate_tree(rng, height));
    let binary = [Or, And, BitOr, BitXor, BitAnd, Equal, Is, Less, ShiftLeft, Add, Subtract, Multiply, Divide];
    Expr::new(match rng.u8(..10) {
        0 => Node::Unary(rng.choice([UnaryOp::Minus, UnaryOp::Plus, UnaryOp::Not, UnaryOp::BitNot]).unwrap(), a),
        1 => Node::Conditional(a, b, c),
        2 => Node::Elvis(a, b),
        3 => Node::Select(a, "a".into()),
        4 => Node::Index(a, b),
        _ => Node::Binary(rng.choice(binary).unwrap(), a, b),
    })
}

#[test]
fn printing_adds_the_parentheses_that_preserve_the_value() {
    let mut rng = Rng::with_seed(2);
    let my = parse_ad("a = 3");
    for _ in 0..5000 {
        let built = generate_tree(&mut rng, 4);
        assert_eq!(
            Context::new(&my).evaluate(&parse_expr(&built.to_string())),
            Context::new(&my).evaluate(&built),
            "{built}"
        );
    }
}

#[test]
fn regrouping_a_logical_chain_keeps_its_value() {
    let mut rng = Rng::with_seed(3);
    let empty = Ad::new();
    for (op, neutral) in [(BinaryOp::And, true), (BinaryOp::Or, false)].repeat(500) {
        let rare = [Value::Undefined, Value::Error, Value::Bool(!neutral), 5.into(), "s".into()];
        let operands: Vec<Expr> =
            (0..30).map(|_| rare.get(rng.usize(..80)).cloned().unwrap_or(neutral.into()).into()).collect();
        let left_associated = operands.iter().cloned().reduce(|a, b| Expr::new(Node::Binary(op, a, b))).unwrap();
        let regrouped = Expr::chain(op, operands).unwrap();
        assert_eq!(Context::new(&empty).evaluate(&regrouped), Context::new(&empty).evaluate(&left_associated));
    }
}

#[test]
fn any_text_is_rejected_or_round_trips() {
    let tokens = [
        "a", "MY", "1", "0", ".", "-", "?", ":", "?:", "(", ")", "[", "]", "{", "}", "\"", "'", "\\", "=", ";", ",",
        " ", "\n", "/", "*", "ñ", "!", "is", "e", "&&", "true",
    ];
    let mut rng = Rng::with_seed(4);
    for _ in 0..10_000 {
        let text: String = (0..rng.u8(1..8)).map(|_| rng.choice(tokens).unwrap()).collect();
        for parsed in [Expr::parse(&text), Expr::parse_long(&text)].into_iter().flatten() {
            assert_eq!(parse_expr(&parsed.to_string()).to_string(), parsed.to_string(), "{text}");
        }
        if let Ok(read) = text.parse::<Ad>() {
            assert_eq!(parse_ad(&read.to_string()), read, "{text}");
        }
    }
}
