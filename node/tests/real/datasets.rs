//! Datasets through the command: in the swarm, in a second S3 server, and on a node's disk.

use std::fs;

use crate::harness::{Swarm, run};

#[test]
fn one_query_reads_a_dataset_that_lies_half_in_another_s3_server() {
    let (swarm, old) = (Swarm::up(3, &["extent_size=4KiB"]), Swarm::up(1, &[]));
    let orders = |first: usize| {
        (first..first + 1000)
            .fold("id,note\n".to_owned(), |text, id| format!("{text}{id},\"a\nb\"\n"))
    };
    swarm.put("/orders/2026-01-31/a.csv", orders(0));
    old.put("/old/orders/2026-01-30/a b.csv", orders(1000));
    let (key, endpoint) =
        (old.run(&["keys", "create", "reader", "--json"]).json(), old.text(0, "s3"));
    let [access, secret] = ["access_key", "secret_key"].map(|it| key[it].as_str().unwrap());
    let create = |name: &str| {
        format!(
            r#"CREATE DATASET {name} FROM "/orders/{{day}}/*", "s3://old/orders/{{day}}/*" PARTITION BY (day)"#
        )
    };
    let with = |secret| {
        format!("WITH (secret_key = '{secret}', access_key = '{access}', endpoint = '{endpoint}')")
    };

    swarm
        .sql(&format!("{} {}", create("Orders"), with("wrong")))
        .fails(1, "it answers SignatureDoesNotMatch");
    assert_eq!(swarm.rows("SHOW DATASETS"), "");
    let (by_day, both) = (
        "SELECT day, count(*), sum(id) FROM orders GROUP BY day ORDER BY day",
        "2026-01-30,1000,1499500;2026-01-31,1000,499500",
    );
    let short = format!("CREATE DATASET o FROM 's3://old/*' {}; SELECT 1", with(secret));
    assert_eq!(
        swarm.rows(&format!("{short}; {} {}; {by_day}", create("Orders"), with(secret))),
        both
    );
    let mut from_the_environment = swarm.command(&["sql", &create("Again")]);
    from_the_environment.envs([
        ("AWS_ACCESS_KEY_ID", access),
        ("AWS_SECRET_ACCESS_KEY", secret),
        ("AWS_ENDPOINT_URL_S3", &endpoint),
    ]);
    run(from_the_environment, b"").ok();
    assert_eq!(swarm.rows("COPY again INTO here; SELECT count(*) FROM here"), "2000");

    let shown = [
        "SHOW TRIPLES",
        "DESCRIBE orders",
        "EXPLAIN SELECT * FROM orders",
        "FROM information_schema.tables",
    ];
    let shown = String::from_iter(shown.map(|script| swarm.rows(script)))
        + &swarm.run(&["jobs", "ls", "--json"]).ok();
    assert!(
        shown.contains("s3://old/orders/{day}/*")
            && !shown.contains(&secret[..8])
            && !shown.contains(access),
        "{shown}"
    );

    swarm.put("/old/orders/2026-01-30/a b.csv", orders(0));
    let own_key = swarm.run(&["keys", "create", "reader", "--json"]).json();
    let mut namesake = swarm.command(&["sql", "CREATE DATASET twin FROM 's3://old/orders/*/*'; SELECT sum(id) FROM (SELECT id FROM twin UNION ALL SELECT id FROM o); DROP DATASET twin"]);
    let variables = [("AWS_ACCESS_KEY_ID", "access_key"), ("AWS_SECRET_ACCESS_KEY", "secret_key")];
    namesake.envs(variables.map(|(name, field)| (name, own_key[field].as_str().unwrap())));
    namesake.env("AWS_ENDPOINT_URL_S3", swarm.text(0, "s3"));
    assert!(run(namesake, b"").ok().contains("1999000"));

    old.kill([0]);
    swarm.sql(by_day).fails(1, "cannot list s3://old/orders/{day}/*");
    swarm
        .sql(&format!("{} {}", create("Late"), with(secret)))
        .fails(1, &format!("the S3 store at {endpoint}"));
    assert_eq!(swarm.rows(&by_day.replace("orders", "here")), both);
    assert_eq!(
        swarm.rows("SELECT table_name FROM information_schema.tables"),
        "Again;here;o;Orders"
    );
    swarm.sql("FROM 's3://old/orders/*'").fails(1, "through a dataset");
}

#[test]
fn a_folder_is_read_only_where_a_node_allows_it() {
    let folder = tempfile::tempdir().unwrap();
    let [allowed, private] =
        ["allowed", "private"].map(|it| folder.path().join(it).display().to_string());
    for folder in [&allowed, &private] {
        fs::create_dir(folder).unwrap();
        fs::write(
            format!("{folder}/a.csv"),
            (0..3000).fold("n\n".to_owned(), |text, n| format!("{text}{n}\n")),
        )
        .unwrap();
    }
    let swarm = Swarm::up(3, &["extent_size=4KiB", &format!("allow_folders={allowed}")]);
    swarm.put("/in/b.csv", "n\n1\n");
    let sum = "SELECT sum(n) FROM d";
    assert_eq!(
        swarm.rows(&format!("CREATE DATASET d FROM 'file://{allowed}/*.csv', '/in'; {sum}")),
        "4498501"
    );
    for path in
        [format!("{private}/*"), format!("{allowed}/../private/a.csv"), format!("{allowed}*/a.csv")]
    {
        swarm.sql(&format!("CREATE DATASET e FROM 'file://{path}'")).fails(1, "allow_folders");
    }
    swarm.kill([0]);
    assert_eq!(swarm.rows(sum), "4498501");
    std::os::unix::fs::symlink(format!("{private}/a.csv"), format!("{allowed}/link.csv")).unwrap();
    swarm.sql(sum).fails(1, "allow_folders");
}

#[test]
fn a_dataset_keeps_its_extractor_and_reads_the_files_of_the_day() {
    let swarm = Swarm::up(1, &[]);
    let lua = "#LUA\nfunction pairs_of(line, emit) local k, v = line:match('(%w+):(%d+)') emit({k = k, v = tonumber(v)}) end\n#ENDLUA\n";
    let ran =
        swarm.sql(&format!("{lua}CREATE DATASET p (k string, v long) FROM '/p/*' USING pairs_of"));
    assert!(ran.stderr.contains("no file matches /p/*"), "{}", ran.stderr);
    assert_eq!(swarm.rows("SELECT count(*) FROM p"), "0");
    swarm.put("/p/1", "a:1\nb:2\n");
    assert_eq!(swarm.rows("SELECT k, v FROM P ORDER BY v"), "a,1;b,2");
    swarm.put("/c/1.csv", "a|b;c\n1|2;3\n");
    assert_eq!(
        swarm.rows(
            "CREATE DATASET c FROM '/c' USING CsvExtractor(delimiter = '|'); SHOW COLUMNS FROM c"
        ),
        "a,long;b;c,string"
    );
    for (script, cause) in [
        ("CREATE DATASET x FROM '/none/*'", "must name its columns"),
        ("CREATE DATASET c FROM '/p'", "there is a table `c` already"),
        ("CREATE DATASET x FROM '/c/*' PARTITION BY (day)", "do not give `day`"),
        ("CREATE DATASET x FROM 'ftp://a/b'", "a location is"),
        (
            "CREATE DATASET x FROM '/c' USING CsvExtractor(delimter = '|')",
            "did you mean `delimiter`?",
        ),
        ("DELETE FROM c", "is a dataset"),
    ] {
        swarm.sql(script).fails(1, cause);
    }
    assert_eq!(
        swarm.rows("DROP DATASET c; DROP DATASET IF EXISTS c; SELECT count(*) FROM '/c/1.csv'"),
        "1"
    );
}

#[test]
fn a_script_that_has_changed_something_never_says_that_it_has_not() {
    let swarm = Swarm::up(3, &[]);
    swarm.feed(&["put", "-", "/lone.csv", "--copies", "1"], "n\n1\n").ok();
    let holder =
        swarm.run(&["stat", "/lone.csv", "--json"]).json()["extents"][0]["nodes"][0].clone();
    swarm.kill((0..3).filter(|node| swarm.field(*node, "id") == holder));
    let run = |script| swarm.run(&["sql", "--timeout", "2s", script]);
    run("FROM '/lone.csv'").fails(4, "nothing was changed");
    run("CREATE TABLE t (n INT PRIMARY KEY); FROM '/lone.csv'").fails(1, "have taken effect");
}
