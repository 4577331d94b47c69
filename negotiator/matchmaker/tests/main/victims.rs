//! Preemption scenarios from Kubernetes, using priority classes.

use kuntur_config::Config;
use kuntur_fixtures::pool_builder::{PoolBuilder, pool};

const TEMPLATE: &str = "use POLICY : Priority_Classes";
const DISRUPTION_BUDGET: &str = r#"DisruptionBudget = "web"; DisruptionMinRunning = 2"#;

/// A slot name, cores, priority class value and extra attributes.
type RunningJob<'a> = (&'a str, u32, u32, &'a str);

/// Builds machines with no free cores and the `RANK` of the template.
fn build_full_pool(machines: &[(&str, &[RunningJob])]) -> PoolBuilder {
    let rank = format!("Rank = {}", Config::parse(TEMPLATE).unwrap().get_text("RANK").unwrap());
    machines.iter().fold(pool(TEMPLATE), |pool, (name, running)| pool.machine(name, 0, &rank, running))
}

fn describe_preemption(pool: PoolBuilder, value: u32, cores: u32) -> String {
    pool.jobs(1, "ana", &format!("PriorityClassValue = {value}; RequestCpus = {cores}")).describe_matches()
}

#[test]
fn victims_on_one_node_are_the_lowest_that_are_needed() {
    let node = build_full_pool(&[("n", &[("a", 1, 1, ""), ("b", 2, 2, ""), ("c", 1, 3, "")])]);
    for (value, cores, expected) in [
        (10, 1, "1.0 on n evicts a"),
        (10, 2, "1.0 on n evicts b"),
        (10, 4, "1.0 on n evicts a b c"),
        (10, 5, ""),
        (1, 2, ""),
        (1, 1, ""),
    ] {
        assert_eq!(describe_preemption(node.clone(), value, cores), expected, "value {value}, {cores} cores");
    }
}

/// Kubernetes selects the node whose victims have the lowest priority, which is `n2` if there is no budget.
#[test]
fn nodes_are_ordered_by_budget_violations_and_then_by_victim_count() {
    for (on_n1, on_n2, expected) in [
        ("", "", "1.0 on n1 evicts a"),
        ("", DISRUPTION_BUDGET, "1.0 on n1 evicts a"),
        (DISRUPTION_BUDGET, "", "1.0 on n2 evicts b c"),
    ] {
        let nodes = build_full_pool(&[("n1", &[("a", 2, 5, on_n1)]), ("n2", &[("b", 1, 3, on_n2), ("c", 1, 3, "")])]);
        assert_eq!(describe_preemption(nodes, 9, 2), expected);
    }
}

#[test]
fn preemption_violates_a_disruption_budget_only_as_a_last_resort() {
    let replicas = [
        ("n1", &[("a", 1, 0, DISRUPTION_BUDGET), ("b", 1, 0, DISRUPTION_BUDGET)][..]),
        ("n2", &[("c", 1, 0, DISRUPTION_BUDGET)]),
    ];
    assert_eq!(describe_preemption(build_full_pool(&replicas), 1, 2), "1.0 on n1 evicts a b");
    let others = ("n3", &[("d", 1, 0, ""), ("e", 1, 0, "")][..]);
    assert_eq!(describe_preemption(build_full_pool(&[replicas[0], replicas[1], others]), 1, 2), "1.0 on n3 evicts d e");
}

#[test]
fn a_ceiling_counts_each_machines_own_rounding() {
    for (quanta, expected) in [([1, 4], "1.0 on n1 evicts a"), ([4, 1], "1.0 on n2 evicts b")] {
        let mut nodes = pool("").user("ana", "Ceiling = 2");
        for ((machine, victim), quantum) in [("n1", "a"), ("n2", "b")].into_iter().zip(quanta) {
            // The machine that would exceed the ceiling has the higher rank.
            let attributes = format!("Rank = {quantum}; ResourceQuanta = {{ {quantum} }}");
            nodes = nodes.machine(machine, 0, &attributes, &[(victim, 4, 0, "")]);
        }
        assert_eq!(describe_preemption(nodes, 0, 1), expected);
    }
}
