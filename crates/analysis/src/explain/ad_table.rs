//! A table of ads to match against one subject ad. An expression is evaluated once per equivalence class of ads that
//! are equal on the attributes that it references.

use std::borrow::Cow;
use std::cell::RefCell;
use std::hash::Hash;
use std::rc::Rc;

use indexmap::IndexSet;
use kuntur_classad::{Ad, Context, Expr, Mentions, Meter, Name, Node, Reads, Side, Value};
use kuntur_matchmaker::{Row, RowSet};
use kuntur_model::attr;
use rustc_hash::{FxBuildHasher, FxHashMap};

/// The budget for one explanation, about two seconds of CPU time.
const STEP_BUDGET: usize = 200_000_000;

pub struct AdTable<'a> {
    pub ads: Vec<Cow<'a, Ad>>,
    pub now: i64,
    /// Once its budget is exceeded, all results are invalid.
    pub meter: Meter,
    columns: RefCell<FxHashMap<Name, Rc<Column>>>,
}

/// One attribute of all ads, dictionary-encoded.
struct Column {
    /// One code per row. Rows with equal expressions have equal codes.
    codes: Vec<u32>,
    varies: bool,
    is_in_any_ad: bool,
    /// The attributes that the column's expressions reference.
    mentions: Mentions,
}

/// The value of one expression for each row.
pub struct ResultColumn {
    classes: Vec<u32>,
    values: Vec<Value>,
}

/// The rows that are equal on all attributes that an expression references.
pub struct EquivalenceClass<'a> {
    pub first_row: Row,
    pub row_count: usize,
    pub value: &'a Value,
}

impl<'a> AdTable<'a> {
    pub fn new(ads: impl IntoIterator<Item = Cow<'a, Ad>>, now: i64) -> AdTable<'a> {
        AdTable { ads: ads.into_iter().collect(), now, meter: Meter::new(STEP_BUDGET), columns: RefCell::default() }
    }

    pub fn all_rows(&self) -> RowSet {
        let mut rows = RowSet::with_capacity(self.ads.len());
        rows.insert_range(..);
        rows
    }

    pub fn has_attribute(&self, name: &Name) -> bool {
        self.get_column(name).is_in_any_ad
    }

    /// Builds the context for a match between `subject` and `row`. MY is `subject` if `side` is `My`, and `row`
    /// otherwise.
    pub fn build_context<'b>(&'b self, subject: &'b Ad, row: Row, side: Side) -> Context<'b> {
        let (my, target) = if side == Side::My { (subject, &*self.ads[row]) } else { (&*self.ads[row], subject) };
        Context::new(my).target(target).at(self.now).seeded(row as u64).metered(&self.meter)
    }

    pub fn evaluate(&self, subject: &Ad, side: Side, expr: &Expr) -> ResultColumn {
        let classes = self.compute_classes(subject, expr);
        let mut values = Vec::new();
        for (row, class) in classes.iter().enumerate() {
            if *class as usize == values.len() {
                values.push(self.build_context(subject, row, side).evaluate(expr));
            }
        }
        ResultColumn { classes, values }
    }

    pub fn evaluate_attribute(&self, subject: &Ad, side: Side, name: &Name) -> ResultColumn {
        self.evaluate(subject, side, &Expr::new(Node::Scoped(Side::My, name.clone())))
    }

    /// Returns the rows that match `subject` in both directions.
    pub fn find_mutual_matches(&self, subject: &Ad) -> RowSet {
        let get_accepting_rows = |side| self.evaluate_attribute(subject, side, &attr::REQUIREMENTS).get_true_rows();
        &get_accepting_rows(Side::My) & &get_accepting_rows(Side::Target)
    }

    /// Returns each row's equivalence class for `expr`. Classes are numbered in order of first appearance.
    fn compute_classes(&self, subject: &Ad, expr: &Expr) -> Vec<u32> {
        let Some(names) = self.find_referenced_attributes(subject, expr) else {
            return (0..self.ads.len() as u32).collect();
        };
        let mut varying = names.iter().map(|name| self.get_column(name)).filter(|column| column.varies);
        let first = varying.next().map_or_else(|| vec![0; self.ads.len()], |column| column.codes.clone());
        varying
            .fold(first, |classes, column| dictionary_encode(classes.into_iter().zip(column.codes.iter().copied())).0)
    }

    /// Returns the attributes that `expr` references transitively on either side, or `None` if they cannot be
    /// determined statically.
    pub fn find_referenced_attributes(&self, subject: &Ad, expr: &Expr) -> Option<Vec<Name>> {
        let mut reads = Reads::default();
        let mut visited_count = 0;
        reads.add(&Mentions::of(expr));
        loop {
            reads = reads.through(subject);
            let names = Option::<Vec<Name>>::from(reads.clone())?;
            if visited_count == names.len() {
                return Some(names);
            }
            for name in names[visited_count..].iter() {
                reads.add(&self.get_column(name).mentions);
            }
            visited_count = names.len();
        }
    }

    fn get_column(&self, name: &Name) -> Rc<Column> {
        let build_column = || {
            let (codes, distinct) = dictionary_encode(self.ads.iter().map(|ad| ad.get(name)));
            let mut mentions = Mentions::default();
            for expr in distinct.iter().flatten() {
                mentions.add(expr);
            }
            let is_in_any_ad = distinct.iter().any(Option::is_some);
            Rc::new(Column { codes, varies: distinct.len() > 1, is_in_any_ad, mentions })
        };
        self.columns.borrow_mut().entry(name.clone()).or_insert_with(build_column).clone()
    }
}

/// Returns each key's index among the distinct keys, and the distinct keys.
fn dictionary_encode<K: Hash + Eq>(keys: impl Iterator<Item = K>) -> (Vec<u32>, IndexSet<K, FxBuildHasher>) {
    let mut distinct = IndexSet::default();
    (keys.map(|key| distinct.insert_full(key).0 as u32).collect(), distinct)
}

impl ResultColumn {
    pub fn get(&self, row: Row) -> &Value {
        &self.values[self.classes[row] as usize]
    }

    pub fn get_true_rows(&self) -> RowSet {
        let mut rows = RowSet::with_capacity(self.classes.len());
        rows.extend((0..self.classes.len()).filter(|row| self.get(*row).holds()));
        rows
    }

    pub fn group_by_class(&self, rows: &RowSet) -> impl Iterator<Item = EquivalenceClass<'_>> {
        let mut classes: Vec<_> =
            self.values.iter().map(|value| EquivalenceClass { first_row: Row::MAX, row_count: 0, value }).collect();
        for row in rows.ones() {
            let class = &mut classes[self.classes[row] as usize];
            class.first_row = class.first_row.min(row);
            class.row_count += 1;
        }
        classes.into_iter().filter(|class| class.row_count > 0)
    }
}
