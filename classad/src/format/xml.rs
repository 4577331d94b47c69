//! Writes one ad as a `<c>` element of HTCondor's XML form.

use std::io::{self, Write};

use crate::{Ad, Expr, Name, Node, Value};

pub(super) const HEADER: &str = "<?xml version=\"1.0\"?>\n<!DOCTYPE classads SYSTEM \"classads.dtd\">\n<classads>\n";
pub(super) const FOOTER: &str = "</classads>\n";

pub(super) fn write(out: &mut dyn Write, ad: &Ad) -> io::Result<()> {
    writeln!(out, "<c>")?;
    for (name, expr) in ad.iter() {
        write!(out, "    ")?;
        write_attribute(out, name, expr)?;
        writeln!(out)?;
    }
    writeln!(out, "</c>")
}

fn write_attribute(out: &mut dyn Write, name: &Name, expr: &Expr) -> io::Result<()> {
    write!(out, "<a n=\"{}\">", escape_text(name.as_str()).replace('"', "&quot;"))?;
    write_expr(out, expr)?;
    write!(out, "</a>")
}

fn write_expr(out: &mut dyn Write, expr: &Expr) -> io::Result<()> {
    // Any other string is written as an expression, whose escape sequences represent every byte.
    if let Some(text) = expr.as_literal().and_then(Value::as_str).filter(|text| text.chars().all(is_xml_character)) {
        return write!(out, "<s>{}</s>", escape_text(text));
    }
    match (expr.as_literal(), expr.node()) {
        (Some(Value::Undefined), _) => write!(out, "<un/>"),
        (Some(Value::Error), _) => write!(out, "<er/>"),
        (Some(Value::Bool(value)), _) => write!(out, "<b v=\"{}\"/>", if *value { 't' } else { 'f' }),
        (Some(Value::Int(value)), _) => write!(out, "<i>{value}</i>"),
        (Some(Value::Real(value)), _) if value.is_finite() => write!(out, "<r>{expr}</r>"),
        (_, Some(Node::List(members))) => {
            write!(out, "<l>")?;
            for member in members {
                write_expr(out, member)?;
            }
            write!(out, "</l>")
        }
        (_, Some(Node::Ad(ad))) => {
            write!(out, "<c>")?;
            for (name, expr) in ad.iter() {
                write_attribute(out, name, expr)?;
            }
            write!(out, "</c>")
        }
        _ => write!(out, "<e>{}</e>", escape_text(&expr.to_string())),
    }
}

/// Returns true if an XML 1.0 parser returns `character` unchanged.
fn is_xml_character(character: char) -> bool {
    matches!(character, '\t' | '\n' | ' '..='\u{fffd}' | '\u{10000}'..)
}

fn escape_text(text: &str) -> String {
    let text = text.replace(|character| !is_xml_character(character), "\u{fffd}");
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
