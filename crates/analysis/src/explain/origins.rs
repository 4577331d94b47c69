//! Determines whether the user, submit or a transform added each clause of a job's `Requirements`.

use kuntur_classad::{Ad, BinaryOp, Expr, Node};
use kuntur_config::Config;
use kuntur_model::attr;

use super::matching::{ClauseSource, get_requirements_clauses, split_clauses};

/// Every clause that submit adds contains one of these substrings.
const SUBMIT_CLAUSE_MARKERS: [&str; 6] = [
    "TARGET.Arch == \"",
    "TARGET.OpSys == \"",
    "TARGET.Has",
    "TARGET.FileSystemDomain == MY.",
    " >= Request",
    "MY.RequireGPUs",
];

pub struct ClauseOrigins {
    /// The clauses before any transform.
    submitted_clauses: Vec<Expr>,
    user_clauses: Vec<Expr>,
}

impl ClauseOrigins {
    /// Submit writes `(user expression) && (default) && (default)`. Without a user expression, the first operand is its
    /// `Arch` clause.
    pub fn new(untransformed_job: &Ad, config: &Config) -> ClauseOrigins {
        let default_arch_clause =
            format!("(TARGET.Arch == {})", Expr::from(config.get_text("ARCH").unwrap_or_default()));
        let is_added_by_submit = |index: usize, operand: &Expr| match (index, operand.to_string()) {
            (0, text) => text == default_arch_clause,
            (_, text) => {
                matches!(operand.node(), Some(Node::Parens(_)))
                    && SUBMIT_CLAUSE_MARKERS.iter().any(|marker| text.contains(marker))
            }
        };
        let indexed_operands = untransformed_job
            .get(&*attr::REQUIREMENTS)
            .map_or_default(|expr| expr.operands(BinaryOp::And))
            .into_iter()
            .enumerate();
        let user_clauses = indexed_operands
            .filter(|(index, operand)| !is_added_by_submit(*index, operand))
            .flat_map(|(_, operand)| split_clauses(operand, untransformed_job));
        ClauseOrigins {
            submitted_clauses: get_requirements_clauses(untransformed_job),
            user_clauses: user_clauses.collect(),
        }
    }

    pub fn get_source(&self, clause: &Expr) -> ClauseSource {
        match (self.user_clauses.contains(clause), self.submitted_clauses.contains(clause)) {
            (true, _) => ClauseSource::User,
            (false, true) => ClauseSource::Submit,
            (false, false) => ClauseSource::Transform,
        }
    }
}
