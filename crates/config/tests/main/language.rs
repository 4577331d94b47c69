use kuntur_config::Config;

use crate::assert_rejected;

#[test]
fn macros_expand() {
    let cases = [
        ("names ignore case and the last wins", "x = 1\nX = 2", "2"),
        ("expansion is late", "X = $(A) + 1\nA = 2", "2 + 1"),
        ("undefined is empty", "X = a$(B)c", "ac"),
        ("a default fills in", "E =\nX = $(A:1)$(E:2)$(B:$(C:3))", "123"),
        ("a default does not override", "A = 5\nX = $(A:1)", "5"),
        ("a self reference is immediate", "X = a\nX = $(X) b\nX = $(x) c", "a b c"),
        ("a self reference may have a default", "X = $(X:a) b", "a b"),
        ("a self reference keeps the rest late", "X = $(A)\nX = $(X)$(X)\nA = z", "zz"),
        ("a self reference sees the knob's default", "START = $(START) && A\nX = $(START)", "true && A"),
        ("names may be computed", "N = 2\nA_2 = two\nX = $(A_$(N))", "two"),
        (
            "other dollars are text",
            "X = $HOME $(date +%s) $$(A) $(DOLLAR)(A) $UP(A) $",
            "$HOME $(date +%s) $$(A) $(A) $UP(A) $",
        ),
        ("a later hash is text", " # X = no\nX = a # b", "a # b"),
        ("lines continue past comments", "X = a \\\n# no \\\n   b", "a b"),
        ("a blank line ends a continuation", "X = a \\\n\nY = b", "a"),
        ("CRLF and a byte-order mark", "\u{feff}X = a \\\r\n b\r\n", "a b"),
        ("a tagged value has lines", "X @=end\n a\n if b\n@end", "a\nif b"),
        ("keywords may be names", "error = 1\nif = 2\nX = $(error)$(if)", "12"),
        ("$INT", "N = 3 * 4\nX = $INT(N) $INT(N,%04d) $INT(7 / 2.0) $INT({1, 2}[1])", "12 0012 3 2"),
        ("$REAL", "N = 1 / 4.0\nX = $REAL(N) $REAL(N,%.1e) $REAL(2)", "0.25 2.5e-01 2"),
        ("$STRING", "S = true ? \"a1\" : 0\nX = $STRING(S) $STRING(S,%3s)", "a1  a1"),
        ("$EVAL", "X = $EVAL(1 < 2) $EVAL(\"A,B\")", "true A,B"),
        (
            "$SUBSTR",
            "S = añbcd\nX = $SUBSTR(S,2) $SUBSTR(S,-2) $SUBSTR(S,1,2) $SUBSTR(S,1,-1)$SUBSTR(S,9)",
            "bcd cd ñb ñbc",
        ),
        ("$CHOICE", "L = a, b c\nI = 1\nX = $CHOICE(I, L)-$CHOICE(0, p, q)-$CHOICE(0, $(L))", "b c-p-a"),
        ("$ENV", "X = $ENV(CARGO_PKG_NAME) $ENV(NOT_SET:none) $ENV(NOT_SET)", "kuntur-config none UNDEFINED"),
        (
            "$F",
            "P = \"/a/b/c.tar.gz\"\nX = $Fp(P) $Fdb(P) $Fdd(P) $Fn(P) $Fxb(P) $Fqanx(P)",
            "/a/b/ b a/b/ c.tar gz 'c.tar.gz'",
        ),
        (
            "the first true branch counts",
            "if false\nX = a\nelif 2 > 1\nX = b\nelif true\nX = c\nelse\nX = d\nendif",
            "b",
        ),
        ("defined", "A = 1\nE =\nif defined A\nif ! defined E\nX = y\nendif\nendif", "y"),
        ("an empty test is false", "if $(A)\nX = a\nelse\nX = b\nendif", "b"),
        ("a sign binds to its operand", "if !true || true\nX = y\nendif", "y"),
        ("version", "if version >= 8.2\nif !version == 9\nX = y\nendif\nendif", "y"),
        ("skipped lines do nothing", "X = y\nif no\nerror : no\nif nonsense here\nelse\nX = n\nendif\nendif", "y"),
        (
            "template arguments",
            "use feature : staticslots(2, 4, cpus=1, mem=5%)\nX = $(NUM_SLOTS_TYPE_2) $(SLOT_TYPE_2)",
            "4 cpus=1,mem=5%",
        ),
        (
            "template defaults",
            "NUM_CPUS = 3\nuse FEATURE : StaticSlots, PartitionableSlot(2)\nX = $(NUM_SLOTS_TYPE_1) $(SLOT_TYPE_2)",
            "3 100%",
        ),
    ];
    for (description, text, expected) in cases {
        let config = Config::parse(text).unwrap_or_else(|error| panic!("{description}: {error}"));
        assert_eq!(config.get_text("X").as_deref(), Some(expected), "{description}");
    }
}

#[test]
fn errors_name_their_line() {
    let cases = [
        ("A = 1\nNUM_CPUS 4", "configuration:2: expected = after num_cpus"),
        ("= 4", ":1: expected NAME = value"),
        ("# note\rB = 2\r", ":1: expected UTF-8 text with lines that end in LF or CRLF"),
        ("A = 1\rB = 2\r", ":1: expected UTF-8 text with lines that end in LF or CRLF"),
        ("A = $(B)\nB = $(A)", ":1: $(B) is defined in terms of itself"),
        ("\nA = $(B", ":2: $( has no closing parenthesis"),
        ("A = $INT(x y)", ":1: $INT(x y): expected a number"),
        ("A = $CHOICE(2, a, b)", "the index 2 is not between 0 and 1"),
        ("A = $RANDOM_INTEGER(2, 1)", "expected min, max and step"),
        ("A @=end\nb", ":1: no line @end"),
        ("\nif true\nA = 1", ":2: this if has no endif"),
        ("else", ":1: else has no if before it"),
        ("if true\nelse\nelif true\nendif", ":3: elif comes after the else"),
        ("if true\nelse if false\nendif", ":2: else takes no condition"),
        ("if maybe\nendif", ":1: expected true or false"),
        ("A = no\nerror : $(A) way", ":2: no way"),
        ("use POLICY : Nonesuch", ":1: there is no template POLICY:Nonesuch"),
        ("include : /nonexistent/file", ":1: cannot read /nonexistent/file"),
        ("include command : false", ":1: the command `false` failed"),
        ("queue 2", ":1: queue belongs in a submit file"),
    ];
    for (text, expected) in cases {
        assert_rejected(text, expected);
    }
}

#[test]
fn expansion_is_bounded() {
    let chain = |count, link: &str| {
        (0..count).map(|n| format!("A{} = {}\n", n + 1, link.replace('N', &n.to_string()))).collect::<String>()
    };
    assert_rejected(&chain(100, "$(AN)"), "macros nest more than 64 deep");
    assert_rejected(&chain(40, "$(AN)$(AN)"), "uses macros more than 100000 times");
    assert_rejected(&format!("A0 = {}\n{}", "x".repeat(9999), chain(9, "$(AN)$(AN)")), "more than 1 MiB");
    assert_rejected(&format!("A = x\n{}", "A = $(A)$(A)\n".repeat(40)), "more than 1 MiB");
    assert_rejected(&format!("A = {}1{}", "$INT(".repeat(5000), ")".repeat(5000)), "macros nest more than 64 deep");
}

#[test]
fn a_whole_file_is_bounded_though_each_line_is_within_the_limits() {
    let large = format!("L = {}\n", "x".repeat(1_000_000));
    let doubling: String = (0..17).map(|n| format!("a{n} = a{0} + a{0}; ", n + 1)).collect();
    let cases = [
        format!("{large}{}", "L = $(L)\n".repeat(1000)),
        format!("{large}A = {}", "$SUBSTR(L, 0, 0)".repeat(1000)),
        format!("E = [{doubling} a17 = 1].a0\nA = {}", "$INT(E)".repeat(1000)),
    ];
    for text in cases {
        assert!(Config::parse(&text).unwrap_err().message.contains("exceeds the macro expansion budget"));
    }
    assert_rejected(&(0..20_001).map(|n| format!("A{n} = 1\n")).collect::<String>(), "more than 20000 macros");
    assert_rejected(&format!("{} = 1", "A".repeat(1001)), "exceeds the limit of 1000 bytes");
}

#[test]
fn a_random_value_is_in_range_and_survives_a_reload() {
    let config =
        Config::parse(&(0..50).map(|n| format!("R{n} = $RANDOM_INTEGER(10, 20, 5)\n")).collect::<String>()).unwrap();
    let values = |config: &Config| (0..50).map(|n| config.get_text(&format!("R{n}")).unwrap()).collect::<Vec<_>>();
    let mut drawn = values(&config);
    assert_eq!(drawn, values(&config.reload().unwrap()));
    drawn.sort();
    drawn.dedup();
    assert_eq!(drawn, ["10", "15", "20"]);
}

#[test]
fn whatever_loads_can_be_read_and_nothing_panics() {
    let tokens = [
        "A",
        "B",
        "STARTD.A",
        "START",
        " = ",
        "A = ",
        "B = ",
        "\n",
        "\n",
        "$(",
        "$(A)",
        "$(B:",
        "$$",
        ")",
        "(",
        ",",
        ":",
        "é",
        "\\",
        "\"",
        "-1",
        "9223372036854775807",
        "$INT(",
        "$SUBSTR(A,",
        "$Fpdb(",
        "$CHOICE(",
        "$RANDOM_INTEGER(",
        "%d",
        "if ",
        "else",
        "endif",
        "@=",
        "@",
        "use FEATURE : StaticSlots",
        " ",
    ];
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..5000 {
        let text: String =
            ["A = "].into_iter().chain((0..rng.usize(..10)).map(|_| tokens[rng.usize(..tokens.len())])).collect();
        if let Ok(config) = Config::parse(&text) {
            assert!(config.for_daemon("STARTD").get::<String>("A").is_ok(), "{text:?}");
        }
    }
}
