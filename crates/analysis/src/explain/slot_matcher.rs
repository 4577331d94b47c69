//! Matches jobs against the slots of a pool. Jobs that are equal in every attribute that the analysis reads share one
//! result.

use std::borrow::Cow;
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use kuntur_classad::{Ad, Expr, Name, Node, Side};
use kuntur_matchmaker::Row;
use kuntur_model::{attr, to_untransformed_ad};
use rustc_hash::FxHashMap;

use super::AnalysisInput;
use super::ad_table::{AdTable, ResultColumn};
use super::hints::HintGenerator;
use super::job::{is_available, to_empty_slot};
use super::matching::MatchAnalysis;
use super::orderings::to_rank;
use super::origins::ClauseOrigins;

/// Bounds the cache, because the size of each result is proportional to the slot count.
const MAX_CACHED_RESULTS: usize = 256;

pub struct SlotMatcher<'a> {
    input: &'a AnalysisInput,
    /// The static and partitionable slots as advertised.
    pub advertised_slots: AdTable<'a>,
    /// The same rows as they would be if empty.
    pub empty_slots: AdTable<'a>,
    cache: RefCell<FxHashMap<CacheKey, Option<Rc<SlotMatches<'a>>>>>,
}

#[derive(PartialEq, Eq, Hash)]
struct CacheKey {
    /// All names in the job's ad, since each can be a spelling suggestion.
    attribute_names: Vec<Name>,
    /// Each attribute that matching reads, with its expression after and before the transforms.
    expressions: Vec<(Name, Option<Expr>, Option<Expr>)>,
}

pub struct SlotMatches<'a> {
    pub analysis: Arc<MatchAnalysis>,
    /// The current ads of the matching slots that have capacity for the job.
    pub free_slots: AdTable<'a>,
    /// The number of matching slots that wide jobs have reserved.
    pub reserved_count: usize,
    /// The first matching slot with the greatest ranks.
    pub best_row: Option<Row>,
    machine_ranks: ResultColumn,
    job_ranks: ResultColumn,
}

impl SlotMatches<'_> {
    /// Returns the Machine Rank and the Job Rank on the slot in `row`.
    pub fn get_ranks(&self, row: Row) -> (f64, f64) {
        (to_rank(self.machine_ranks.get(row)), to_rank(self.job_ranks.get(row)))
    }
}

impl<'a> SlotMatcher<'a> {
    pub fn new(input: &'a AnalysisInput, now: i64) -> SlotMatcher<'a> {
        let slots: Vec<_> = input.slots.iter().filter(|slot| !slot.holds(&*attr::DYNAMIC_SLOT)).collect();
        SlotMatcher {
            input,
            advertised_slots: AdTable::new(slots.iter().map(|slot| Cow::Borrowed(*slot)), now),
            empty_slots: AdTable::new(slots.iter().map(|slot| to_empty_slot(slot)), now),
            cache: RefCell::default(),
        }
    }

    /// Returns `None` if the step budget is exceeded.
    pub fn match_job(&self, job: &Ad) -> Option<Rc<SlotMatches<'a>>> {
        let untransformed_job = to_untransformed_ad(job);
        let compute_matches = || self.compute_matches(job, &untransformed_job).map(Rc::new);
        let Some(key) = self.build_cache_key(job, &untransformed_job) else { return compute_matches() };
        let mut cache = self.cache.borrow_mut();
        if cache.len() > MAX_CACHED_RESULTS {
            cache.clear();
        }
        cache.entry(key).or_insert_with(compute_matches).clone()
    }

    /// Returns `None` if the attributes that matching reads cannot be determined statically.
    fn build_cache_key(&self, job: &Ad, untransformed_job: &Ad) -> Option<CacheKey> {
        let roots = [&*attr::REQUIREMENTS, &*attr::RANK].map(|name| Expr::new(Node::Attribute(name.clone())));
        let roots = Expr::new(Node::List(roots.into()));
        let mut expressions = Vec::new();
        for (slots, subject) in
            [(&self.empty_slots, job), (&self.empty_slots, untransformed_job), (&self.advertised_slots, job)]
        {
            for name in slots.find_referenced_attributes(subject, &roots)? {
                expressions.push((name.clone(), job.get(&name).cloned(), untransformed_job.get(&name).cloned()));
            }
        }
        Some(CacheKey { attribute_names: job.iter().map(|(name, _)| name.clone()).collect(), expressions })
    }

    fn compute_matches(&self, job: &Ad, untransformed_job: &Ad) -> Option<SlotMatches<'a>> {
        let slots = &self.empty_slots;
        let origins = ClauseOrigins::new(untransformed_job, &self.input.config);
        let mut analysis = MatchAnalysis::compute(job, slots, |clause| origins.get_source(clause))?;
        HintGenerator { job, untransformed_job, slots, samples: &self.input.samples }.add_hints(&mut analysis);
        let advertised = analysis.rows.ones().map(|row| self.advertised_slots.ads[row].clone());
        let available = AdTable::new(advertised.filter(|slot| is_available(slot)), slots.now);
        let free_slots =
            AdTable::new(available.find_mutual_matches(job).ones().map(|row| available.ads[row].clone()), slots.now);
        analysis.fitting_count = free_slots.ads.len();
        if slots.meter.is_spent() || available.meter.is_spent() {
            return None;
        }
        let mut matches = SlotMatches {
            reserved_count: analysis.rows.ones().filter(|row| slots.ads[*row].holds(&*attr::RESERVED)).count(),
            analysis: Arc::new(analysis),
            free_slots,
            best_row: None,
            machine_ranks: slots.evaluate_attribute(job, Side::Target, &attr::RANK),
            job_ranks: slots.evaluate_attribute(job, Side::My, &attr::RANK),
        };
        let select_better = |best, row| if matches.get_ranks(row) > matches.get_ranks(best) { row } else { best };
        matches.best_row = matches.analysis.rows.ones().reduce(select_better);
        Some(matches)
    }
}
