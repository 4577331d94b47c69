use std::fmt::Write;

use kuntur_dagman::Dag;

use crate::fixture::parse_dag;

/// Returns each node with its parents, as in `A B<A`.
fn format_graph(dag: &Dag) -> String {
    let format_node = |node| {
        let parents: Vec<_> = dag.iter_parents(node).map(|parent| dag.get_name(parent)).collect();
        format!("{}<{}", dag.get_name(node), parents.join(",")).trim_end_matches('<').to_owned()
    };
    dag.iter_nodes().map(format_node).collect::<Vec<_>>().join(" ")
}

#[test]
fn files_give_the_expected_graph() {
    let cases = [
        ("", ""),
        ("\u{feff}# JOB X x\r\nparent A child a\r\nJob A \\\r\n  \"a b.sub\"\r\n\tJOB a x DIR d noop", "A a<A"),
        ("JOB A x | JOB B x | PARENT A A CHILD B | PARENT A CHILD B", "A B<A"),
        ("JOB layer:0 x | JOB a.b x | PARENT layer:0 CHILD a.b", "layer:0 a.b<layer:0"),
        ("JOB A { | JOB X x | } | SUBMIT-DESCRIPTION d @=end | } | @end | JOB B d", "A B"),
        ("INCLUDE i | JOB A x | == i | JOB B x | PARENT B CHILD A", "B A<B"),
        (
            "JOB A x | SPLICE S s | JOB Z x | PARENT A CHILD S | PARENT S CHILD Z | == s | JOB B x | JOB C x | JOB D x \
             | PARENT B CHILD C",
            "A S+B<A S+C<S+B S+D<A Z<S+C,S+D",
        ),
        (
            "SPLICE S s DIR d | SPLICE T s DIR d | PARENT S CHILD T | == d/s | SPLICE U u DIR e | == d/e/u | JOB A x",
            "S+U+A T+U+A<S+U+A",
        ),
        ("JOB A x | SPLICE S s | JOB Z x | PARENT A CHILD S | PARENT S CHILD Z | == s | # Empty.", "A Z<A"),
    ];
    for (text, expected) in cases {
        assert_eq!(format_graph(&parse_dag(text).unwrap()), expected, "{text}");
    }
}

#[test]
fn errors_name_the_file_the_line_and_the_cause() {
    let cases = [
        ("JOB A x | PRAENT A CHILD A", "w.dag:2: PRAENT is not a DAG command; did you mean PARENT?"),
        ("JOB first x | RETRY frist 1", "w.dag:2: RETRY: there is no node frist; did you mean first?"),
        ("JOB A x | JOB A y", "w.dag:2: JOB: there is already a node A"),
        ("JOB A", "w.dag:1: JOB: expected a submit file or a DAG file at the end of the line"),
        ("JOB A x # Why.", "w.dag:1: JOB: a comment must be on a line of its own"),
        ("JOB A \"x", "w.dag:1: JOB: a submit file or a DAG file has no closing double quote"),
        ("JOB a+b x", "w.dag:1: JOB: the name \"a+b\" must not contain `+`"),
        ("JOB child x", "w.dag:1: JOB: child is a keyword"),
        ("JOB A { | executable = x", "w.dag:1: JOB: no line `}` ends this submit description"),
        ("# A\rJOB A x", "w.dag:1: expected UTF-8 text with lines that end in LF or CRLF"),
        ("SUBDAG A x", "w.dag:1: SUBDAG: expected EXTERNAL"),
        ("JOB A x | PARENT A", "w.dag:2: PARENT: expected CHILD"),
        ("JOB A x | PARENT CHILD A", "w.dag:2: PARENT: expected at least one node on each side"),
        ("JOB A x | FINAL F x | PARENT A CHILD F", "w.dag:3: PARENT: F is a FINAL or SERVICE node"),
        ("FINAL F x | FINAL G x", "w.dag:2: FINAL: a workflow may have one FINAL node"),
        ("FINAL F x | RETRY F 1", "w.dag:2: RETRY: this command does not apply to the FINAL node"),
        ("JOB A x | RETRY A -1", "w.dag:2: RETRY: expected a retry count, not `-1`"),
        ("JOB A x | VARS A k=v", "w.dag:2: VARS: the value of k must be in double quotes"),
        (r#"JOB A x | VARS A k="\n""#, "w.dag:2: VARS: the value of k has an unknown escape sequence"),
        (r#"JOB A x | VARS A Queue_x="1""#, "w.dag:2: VARS: the macro name Queue_x must not start with `queue`"),
        ("JOB A x | SCRIPT PRE A p $RETURN", "w.dag:2: SCRIPT: $RETURN is defined only for a POST script"),
        ("JOB A x | SCRIPT POST A p $RETRUN", "w.dag:2: SCRIPT: $RETRUN is not a script macro; did you mean RETURN?"),
        ("JOB A x | TOLERANCE A 101%", "w.dag:2: TOLERANCE: expected a job count, or a percentage up to 100%"),
        ("SPLICE S s | RETRY S 1 | == s | JOB A x", "w.dag:2: RETRY: S is a splice"),
        ("SPLICE S s | RETRY S+A 1 | == s | JOB A x", "w.dag:2: RETRY: there is no node S+A"),
        ("SPLICE S s | == s | # A comment. | REJECT", "s:2: REJECT: this file is marked as invalid"),
        ("INCLUDE missing", "w.dag:1: cannot read missing"),
        ("SPLICE S w.dag", "w.dag:1: splices and includes nest more than 50 deep"),
        ("CONFIG a | CONFIG b", "w.dag:2: CONFIG: the workflow already has the configuration file a"),
        ("PROVISIONER P x", "w.dag:1: PROVISIONER: this command is not supported"),
        ("JOB A x | PARENT A CHILD A", "w.dag:2: this edge completes a cycle: A -> A"),
        (
            "JOB Z x | JOB A x | JOB B x | JOB C x | PARENT A CHILD B | PARENT C CHILD A | PARENT B CHILD C \
             | PARENT A CHILD Z",
            "w.dag:7: this edge completes a cycle: A -> B -> C -> A",
        ),
        (
            "JOB A x | SPLICE S s | PARENT A CHILD S | PARENT S CHILD A | == s | JOB B x",
            "w.dag:4: this edge completes a cycle: A -> S+B -> A",
        ),
    ];
    for (text, expected) in cases {
        let error = parse_dag(text).unwrap_err().to_string();
        assert!(error.starts_with(expected), "{text}: {error}");
    }
}

#[test]
fn a_parent_line_takes_as_many_edges_as_it_has_names() {
    let mut text = String::new();
    let mut sides = [String::new(), String::new()];
    for index in 0..20_000 {
        writeln!(text, "JOB n{index} x").unwrap();
        write!(sides[index % 2], " n{index}").unwrap();
    }
    let dag = parse_dag(&format!("{text}PARENT{} CHILD{}", sides[0], sides[1])).unwrap();
    assert_eq!(dag.edge_count(), 20_000);
    assert_eq!(dag.iter_parents(dag.find_node("n1").unwrap()).count(), 10_000);
}
