use kuntur_classad::Ad;

use crate::Fixture;

#[test]
fn every_form_of_queue() {
    let cases = [
        ("n = 2\narguments = $(Process)$(Step)$(Row)\nQUEUE $(n) + 1", "000|110|220"),
        ("arguments = $(m)$(Step)$(Row)$(Process)\nqueue 2 m in s l", "s000|s101|l012|l113"),
        ("arguments = $(Item)$(ItemIndex)\nqueue in(red, green blue)", "red0|green1|blue2"),
        ("arguments = $(x)\nqueue x in (\n 1.5\n # 2\n\n 3 4\n)", "1.5|3|4"),
        (
            "arguments = $(a)/$(b)/$(c)\nqueue a, b c from items.txt",
            "liver/1/--fast|heart/2/--slow -x|lung//x,y|skin//",
        ),
        ("arguments = $(b)$(a)\r\nqueue a,b from dos.txt\r\n", "1a|2b"),
        ("arguments = $(b)$(a)\nqueue a,b from mac.txt", "1a|2b"),
        ("arguments = $(JobId)\nqueue 2", "7.0|7.1"),
        ("queue arguments from (\n -a (1)\n if b\n)", "-a (1)|if b"),
        ("arguments = $(n)\nqueue name, n from ./other.sh 2 |", "1|2"),
        ("arguments = $(Item)$(Row)\nqueue in [1:6:2] (a b c d e f g)", "b1|d3|f5"),
        ("queue arguments from [-1:] items.txt", "skin"),
        ("queue arguments matching files data/*.csv data/a*", "data/a.csv|data/b.csv"),
        ("queue arguments matching dirs data/*", "data/c.csv/|data/d/"),
        ("queue arguments matching [cd]o*", "common.inc|dos.sh|dos.txt"),
        ("arguments = a\nqueue\nqueue 0\narguments = b$(Process)\nqueue 2", "a|b1|b2"),
        ("x = own\narguments = $(x)\nqueue x in (a)\nqueue", "a|own"),
        ("step = 0.1\narguments = $(step)\nqueue 2", "0.1|0.1"),
        ("if false\nqueue x from (\nelse\n)\nendif\ninclude : common.inc\narguments = $(project)\nqueue", "tides"),
        ("n = $(Process) + 1\narguments = $INT(n,%02d)$CHOICE(Process, x, y)\nqueue 2", "01x|02y"),
    ];
    Fixture::assert_cases(&cases.map(|(lines, expected)| (lines, "Args", expected)));
}

#[test]
fn a_new_executable_starts_a_new_cluster() {
    let cases = [
        ("queue 2\nexecutable = other.sh\nqueue\nexecutable = run.sh\nqueue", "7.0|7.1|8.0|9.0"),
        ("queue\nexecutable = run.sh\nqueue", "7.0|7.1"),
        ("queue executable in (run.sh other.sh)", "7.0|7.1"),
        ("queue 0\nexecutable = other.sh\nqueue\nexecutable = run.sh\nqueue 0", "7.0"),
    ];
    for (lines, ids) in cases {
        let lines = format!("arguments = $(Cluster).$(Process)\n{lines}");
        Fixture::assert_cases(&[(&lines, "Args", ids), (&lines, "strcat(ClusterId, \".\", ProcId)", ids)]);
    }
}

#[test]
fn a_job_ad_has_only_attributes_that_differ_from_the_cluster_ad() {
    let submission =
        Fixture::new().submit("output = $(Process).out\nrequest_memory = $(m)\nqueue m in (1 1 2)").unwrap();
    let list_names = |ad: &Ad| ad.iter().map(|(name, _)| name.to_string()).collect::<Vec<_>>().join(" ");
    assert_eq!(
        submission.clusters[0].jobs.iter().map(list_names).collect::<Vec<_>>(),
        ["", "Out", "Out RequestMemory"]
    );
}

#[test]
fn each_job_draws_its_own_random_numbers() {
    let submission = Fixture::new().submit("arguments = $RANDOM_INTEGER(0, 999999999999999)\nqueue 3").unwrap();
    assert_eq!(submission.clusters[0].jobs.iter().map(Ad::len).collect::<Vec<_>>(), [0, 1, 1]);
}

/// Caching must not change results: each job equals the one built from a file that has only its values.
#[test]
fn jobs_in_a_cluster_equal_jobs_submitted_separately() {
    let choices: [(&str, [&str; 3]); _] = [
        ("executable", ["run.sh", "other.sh", "/bin/sh"]),
        ("initialdir", ["", "data", "data/d"]),
        ("log", ["", "a.log", "/tmp/b.log"]),
        ("request_cpus", ["", "1", "4"]),
        ("request_widgets", ["", "0", "2"]),
        ("requirements", ["", "Cpus > 2", "Arch == \"ARM\""]),
        ("hold", ["", "true", "false"]),
        ("nice_user", ["", "true", "false"]),
        ("transfer_input_files", ["", "/bin/sh", "http://h/a"]),
        ("docker_image", ["", "a", "b"]),
        ("max_retries", ["", "0", "3"]),
        ("+Tag", ["", "1", "Other + 1"]),
    ];
    let fixture = Fixture::new();
    let mut rng = fastrand::Rng::with_seed(1);
    let normalize = |ad: &Ad| -> Ad {
        let is_significant = |(name, value): &(&kuntur_classad::Name, &_)| {
            *name != "ProcId" && *name != "ClusterId" && format!("{value:?}") != "undefined"
        };
        ad.iter().filter(is_significant).map(|(name, value)| (name, value.clone())).collect()
    };
    for _ in 0..50 {
        let mut combined_file = String::new();
        let mut expected = Vec::new();
        for _ in 0..rng.usize(1..4) {
            let mut jobs = [String::new(), String::new(), String::new()];
            for (command, values) in choices {
                let varies = rng.bool();
                let first = values[rng.usize(..3)];
                let picks = [first, if varies { values[rng.usize(..3)] } else { first }, first];
                let text = if varies { format!("$CHOICE(Step, {})", picks.join(", ")) } else { first.to_owned() };
                combined_file += &format!("{command} = {text}\n");
                for (job, value) in jobs.iter_mut().zip(picks) {
                    *job += &format!("{command} = {value}\n");
                }
            }
            combined_file += "queue 3\n";
            expected.extend(jobs.iter().map(|job| normalize(&fixture.build_ads(&Fixture::create_file(job))[0])));
        }
        assert_eq!(
            fixture.build_ads(&Fixture::create_file(&combined_file)).iter().map(normalize).collect::<Vec<_>>(),
            expected,
            "{combined_file}"
        );
    }
}

#[test]
fn jobs_share_the_inherited_environment() {
    let fixture = Fixture::new();
    let lines = "getenv = true\nqueue\nenvironment = LAB_A=job;M=$(Process)\nqueue 2";
    let inherited = "LAB_KEY=it''''s";
    assert_eq!(
        fixture.evaluate_jobs(&Fixture::create_file(lines), "Environment"),
        ["LAB_A=1 {}", "LAB_A=job {} M=1", "LAB_A=job {} M=2"]
            .map(|pattern| pattern.replace("{}", inherited) + " OTHER=a' 'b")
            .join("|")
    );
    for job_layer in &fixture.submit(lines).unwrap().clusters[0].jobs {
        assert!(!job_layer.to_string().contains("LAB_KEY"), "{job_layer}");
    }
}
