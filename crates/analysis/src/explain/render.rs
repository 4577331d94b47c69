//! Renders the text below an explanation's summary as paragraphs. The first has sentences, and the others are tables.

use kuntur_model::format::{format_count, format_number};

use super::{Finding, JobExplanation, MatchAnalysis, Ordering, SlotExplanation};

pub type Paragraph = Vec<String>;

/// The labels for the ads that the subject is matched against: slots or jobs.
struct Labels {
    plural: &'static str,
    /// One label per count, in the order of `render_counts`.
    counts: [&'static str; 5],
}

const SLOT_LABELS: Labels = Labels {
    plural: "slots",
    counts: [
        "slot(s) in total, each treated as empty",
        "meet the job's Requirements",
        "accept the job (START and resources)",
        "match both ways",
        "of those have capacity for it now",
    ],
};
const JOB_LABELS: Labels = Labels {
    plural: "jobs",
    counts: [
        "waiting job(s) in total",
        "are accepted by the slot, treated as empty",
        "accept the slot (their Requirements)",
        "match both ways",
        "of those fit in its free resources now",
    ],
};

pub fn render_job(job: &JobExplanation) -> Vec<Paragraph> {
    let mut paragraphs = vec![render_findings(&job.findings, &job.summary)];
    let is_held = job.status == "held";
    paragraphs.extend(is_held.then(|| {
        let name_flag = job.schedd.as_ref().map_or_default(|schedd| format!("-name {schedd} "));
        vec![format!("It stays held until it is released, for example with `kuntur release {name_flag}{}`.", job.job)]
    }));
    // Show a held job's counts only if it would match no slot after its release.
    let is_relevant = |analysis: &&MatchAnalysis| job.reason.is_some() || (is_held && analysis.mutual_count == 0);
    paragraphs.extend(
        job.match_analysis
            .as_deref()
            .into_iter()
            .filter(is_relevant)
            .flat_map(|analysis| render_match_analysis(analysis, &SLOT_LABELS)),
    );
    paragraphs.push(job.orderings.iter().map(render_ordering).collect());
    paragraphs.extend((job.similar_job_count > 0).then(|| vec![describe_similar_jobs(job)]));
    paragraphs
}

/// Describes the other jobs of the cluster that `job` represents.
fn describe_similar_jobs(job: &JobExplanation) -> String {
    let jobs = format_count(job.similar_job_count, "other job");
    let (has, is) = if job.similar_job_count == 1 { ("has", "is") } else { ("have", "are") };
    let similarity = match job.status.as_str() {
        "completed" => format!("{has} ended with the same exit status"),
        "removed" => format!("{has} been removed for the same reason"),
        "held" => format!("{is} held for the same reason"),
        "idle" => format!("{is} waiting for the same reason"),
        status => format!("{is} also {status}"),
    };
    format!("{jobs} in its cluster {similarity}.")
}

pub fn render_slot(slot: &SlotExplanation) -> Vec<Paragraph> {
    let analysis = slot.match_analysis.iter().flat_map(|analysis| render_match_analysis(analysis, &JOB_LABELS));
    [render_findings(&slot.findings, &slot.summary)].into_iter().chain(analysis).collect()
}

/// Omits the finding that `summary` already includes.
fn render_findings(findings: &[Finding], summary: &str) -> Paragraph {
    findings.iter().map(|finding| finding.text.clone()).filter(|text| !summary.ends_with(text)).collect()
}

fn render_match_analysis(analysis: &MatchAnalysis, labels: &Labels) -> [Paragraph; 3] {
    [render_counts(analysis, labels), render_clauses(analysis, labels), render_rejections(analysis, labels)]
}

fn render_counts(analysis: &MatchAnalysis, labels: &Labels) -> Paragraph {
    let MatchAnalysis { total_count, accepted_count, accepting_count, mutual_count, fitting_count, .. } = analysis;
    let counts = [total_count, accepted_count, accepting_count, mutual_count, fitting_count];
    counts.into_iter().zip(labels.counts).map(|(count, label)| format!("{count:>7} {label}")).collect()
}

fn render_clauses(analysis: &MatchAnalysis, Labels { plural, .. }: &Labels) -> Paragraph {
    let mut lines = vec![
        format!("The {plural} that meet each clause of its Requirements, alone and together with those above:"),
        "  #   ALONE TOGETHER FROM      CLAUSE".into(),
    ];
    for clause in &analysis.clauses {
        let number = clause.number;
        let match_count = clause.match_count;
        let cumulative_count = clause.cumulative_count;
        let source = clause.source.as_str();
        lines.push(format!("{number:>3} {match_count:>7} {cumulative_count:>8} {source:<9} {}", clause.expr));
        lines.extend(clause.hints.iter().map(|hint| format!("{:31}^ {}", "", hint.text)));
    }
    for conflict in &analysis.conflicts {
        let numbers: Vec<_> = conflict.iter().map(ToString::to_string).collect();
        lines.push(format!(
            "Clauses {} conflict: some {plural} meet each, but none meets them together.",
            numbers.join(" and ")
        ));
    }
    lines
}

fn render_rejections(analysis: &MatchAnalysis, Labels { plural, .. }: &Labels) -> Paragraph {
    let heading = format!("Of the {plural} that meet all clauses, these reject it because of a clause of their own:");
    let lines = analysis.rejections.iter().map(|rejection| {
        let expr_name = if rejection.in_start { "START" } else { "Requirements" };
        format!("{:>7} {expr_name}: {}", rejection.count, rejection.describe())
    });
    (!analysis.rejections.is_empty()).then_some(heading).into_iter().chain(lines).collect()
}

fn render_ordering(Ordering { name, value, better, description }: &Ordering) -> String {
    format!(
        "{name:<13} {:>10}  {:<16}  {description}",
        value.map_or("-".into(), format_number),
        format!("{better} is better")
    )
}
