//! A transform in the form of an ad, whose attributes are `Requirements` and rules such as `set_Name`.

use kuntur_classad::{Ad, Context, Expr, Name, Node, Side};

use super::draft::JobDraft;
use super::interpreter::{parse_attribute_name, parse_writable_name};
use crate::state::job::edits::strip_prefix_ignore_case;

pub(super) struct AdTransform {
    requirements: Option<Expr>,
    /// In the order in which they apply: by kind, and then by name.
    rules: Vec<(Name, Rule)>,
}

enum Rule {
    CopyTo(Name),
    Delete,
    Set(Expr),
    EvalSet(Expr),
}

impl Rule {
    fn get_order(&self) -> u8 {
        match self {
            Rule::CopyTo(_) => 0,
            Rule::Delete => 1,
            Rule::Set(_) => 2,
            Rule::EvalSet(_) => 3,
        }
    }
}

impl AdTransform {
    /// Parses `text`, whose macros are expanded.
    pub fn parse(text: &str) -> Result<AdTransform, String> {
        let expr = Expr::parse(text).map_err(|error| format!("not a valid ad: {error}"))?;
        let Some(Node::Ad(ad)) = expr.node() else { return Err("expected one ad, in [ and ]".into()) };
        let mut requirements = None;
        let mut rules = Vec::new();
        let mut variables = Ad::new();
        for (name, expr) in ad.own() {
            match parse_rule(name, expr, ad).map_err(|error| format!("in {name}: {error}"))? {
                Some(rule) => rules.push(rule),
                None if name == "Requirements" => requirements = Some(expr),
                None if name == "TargetUniverse" || name == "GridResource" => {
                    return Err(format!("{name} is not supported, because a transform cannot change the universe"));
                }
                None if name == "Name" => {}
                None => variables.set(name, expr.clone()),
            }
        }
        for (_, rule) in &mut rules {
            if let Rule::EvalSet(expr) = rule {
                *expr = bind_variables(expr, &variables)?;
            }
        }
        rules.sort_by_key(|(name, rule)| (rule.get_order(), name.as_str().to_ascii_lowercase()));
        Ok(AdTransform { requirements: requirements.map(|expr| bind_variables(expr, &variables)).transpose()?, rules })
    }

    pub fn apply(&self, draft: &mut JobDraft) -> Result<(), String> {
        if let Some(requirements) = &self.requirements
            && !draft.evaluate_with_job_as_target(requirements)?.holds()
        {
            return Ok(());
        }
        for (name, rule) in &self.rules {
            match rule {
                Rule::CopyTo(new_name) => {
                    if let Some(expr) = draft.get(name).cloned() {
                        draft.set_or_remove(new_name, Some(expr));
                    }
                }
                Rule::Delete => draft.set_or_remove(name, None),
                Rule::Set(expr) => draft.set_or_remove(name, Some(expr.clone())),
                Rule::EvalSet(expr) => draft.set_or_remove(name, Some(draft.evaluate_with_job_as_target(expr)?.into())),
            }
        }
        Ok(())
    }
}

/// Returns the job attribute and the rule that attribute `name` of `transform` defines, if it has a rule's prefix.
fn parse_rule(name: &Name, expr: &Expr, transform: &Ad) -> Result<Option<(Name, Rule)>, String> {
    let strip_prefix = |prefix| strip_prefix_ignore_case(name, prefix);
    Ok(Some(if let Some(subject) = strip_prefix("copy_") {
        let new_name = Context::new(transform).evaluate(expr);
        let new_name = new_name.as_str().ok_or("expected the new attribute's name, in quotes")?;
        (parse_attribute_name(subject)?, Rule::CopyTo(parse_writable_name(new_name)?))
    } else if let Some(subject) = strip_prefix("delete_") {
        (parse_writable_name(subject)?, Rule::Delete)
    } else if let Some(subject) = strip_prefix("set_") {
        (parse_writable_name(subject)?, Rule::Set(expr.clone()))
    } else if let Some(subject) = strip_prefix("eval_set_") {
        (parse_writable_name(subject)?, Rule::EvalSet(expr.clone()))
    } else {
        return Ok(None);
    }))
}

/// Returns `expr` in a nested ad that has `variables`, the transform's other attributes, so that they shadow the job's.
fn bind_variables(expr: &Expr, variables: &Ad) -> Result<Expr, String> {
    const RESULT: &str = "TransformResult";
    if !reads_any(expr, variables) {
        return Ok(expr.clone());
    }
    let scope = Expr::new(Node::Ad(variables.clone().with(RESULT, expr.clone())));
    super::layers::check_storable(&Expr::new(Node::Select(scope, RESULT.into())))
}

fn reads_any(expr: &Expr, variables: &Ad) -> bool {
    expr.node().is_some_and(|node| match node {
        Node::Attribute(name) | Node::Scoped(Side::My, name) => variables.contains(name),
        _ => node.children().any(|child| reads_any(child, variables)),
    })
}
