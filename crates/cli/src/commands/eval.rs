//! `eval`.

use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use clap::Args;
use kuntur_classad::{Ad, Context, Expr};

use crate::output::buffered_stdout;
use crate::selection::parse_expression;

#[derive(Args)]
pub struct Eval {
    /// With none, each line of stdin is an expression, and a line that does not parse prints `syntax error`
    #[arg(value_name = "EXPR")]
    expressions: Vec<String>,
    /// The ad to evaluate in, in long, new or JSON form
    #[arg(long, value_name = "FILE")]
    my: Option<PathBuf>,
    /// The other ad of a match
    #[arg(long, value_name = "FILE")]
    target: Option<PathBuf>,
}

impl Eval {
    pub fn run(self) -> Result<()> {
        let my = self.my.as_deref().map(read_ad).transpose()?.unwrap_or_default();
        let target = self.target.as_deref().map(read_ad).transpose()?;
        let context = target.iter().fold(Context::new(&my), Context::target);
        if self.expressions.is_empty() {
            return evaluate_lines(context);
        }
        for text in &self.expressions {
            writeln!(io::stdout(), "{}", context.evaluate(&parse_expression(text)?))?;
        }
        Ok(())
    }
}

fn read_ad(path: &Path) -> Result<Ad> {
    let read = || anyhow::Ok(fs::read_to_string(path)?.parse()?);
    read().with_context(|| format!("cannot read the ad in {}", path.display()))
}

fn evaluate_lines(context: Context) -> Result<()> {
    let mut input = BufReader::new(io::stdin());
    let mut out = buffered_stdout();
    let mut line = Vec::new();
    while input.read_until(b'\n', &mut line)? > 0 {
        match Expr::parse(&escape_invalid_utf8(&line)) {
            Ok(expr) => writeln!(out, "{}", context.evaluate(&expr))?,
            Err(_) => writeln!(out, "syntax error")?,
        }
        line.clear();
        // Flush when no more input is buffered, so that interactive use shows each result.
        if input.buffer().is_empty() {
            out.flush()?;
        }
    }
    Ok(out.flush()?)
}

/// Replaces bytes that are not UTF-8 with octal escapes, because ClassAd strings are byte strings.
fn escape_invalid_utf8(line: &[u8]) -> String {
    let mut text = String::new();
    for chunk in line.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().map(|byte| format!("\\{byte:03o}")));
    }
    text.trim_start_matches('\u{feff}').trim_ascii_end().to_owned()
}
