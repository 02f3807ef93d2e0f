use proptest::{collection::vec, prelude::*, sample::select};

use super::*;

fn paths(script: &str) -> Vec<String> {
    parse(script).unwrap().inputs.iter().map(|input| input.path.to_string()).collect()
}

fn mistake(script: &str) -> String {
    parse(script).err().unwrap().to_string()
}

#[test]
fn quoted_names_after_from_and_join_are_paths_and_no_others_are() {
    assert_eq!(
        paths(r#"select * from "a" using logextractor x join 'b.log' y using (client)"#),
        ["/a", "/b.log"]
    );
    assert_eq!(
        paths(r#"SELECT * FROM "a" AS x USING LineExtractor(on_error = 'skip'), "/b.log""#),
        ["/a", "/b.log"]
    );
    assert_eq!(
        paths(r#"SELECT EXTRACT(year FROM "time"), 1 IS DISTINCT FROM "bytes" FROM "a.log""#),
        ["/a.log"]
    );
    assert_eq!(
        paths(r#"WITH "Hits" AS (SELECT * FROM "a.log"), b AS (FROM "Hits") SELECT * FROM B"#),
        ["/a.log"]
    );
}

#[test]
fn an_output_takes_the_query_before_it_and_its_format_from_its_extension() {
    let steps =
        parse("SELECT 1; SELECT 2;; OUTPUT TO \"a.result\"; -- both\noutput to 'b.JSON'").unwrap();
    let formats = |(_, step): &(_, Step)| match step {
        Step::Query(_, outputs) => outputs.iter().map(|output| output.1).collect(),
        _ => panic!("a query is expected"),
    };
    let formats: Vec<Vec<_>> = steps.steps.iter().map(formats).collect();
    assert_eq!(formats, [vec![], vec![Format::Csv, Format::Json]]);
}

#[test]
fn a_typo_is_shown_with_its_line_and_a_caret() {
    assert_eq!(
        mistake("SELECT query\r\n\tFROM \"a\" USING LogExtractor\r\n\tGROUP query;"),
        "line 3, column 2: expected `;`, found `GROUP`\n  3 | \tGROUP query;\n    | \t^"
    );
}

#[test]
fn each_mistake_names_its_cause_and_its_place() {
    for (script, start) in [
        (
            "SELEC 1",
            "line 1, column 1: expected SELECT, OUTPUT, CREATE VIEW or EXPLAIN, found `SELEC`",
        ),
        (
            "  ",
            "line 1, column 1: expected SELECT, OUTPUT, CREATE VIEW or EXPLAIN, but the script ends",
        ),
        ("SELECT (1\n", "line 1, column 10: expected ), but the script ends"),
        ("SELECT 'é', 'oops", "line 1, column 13: Unterminated string"),
        (
            "SELECT * FROM search.log",
            "line 1, column 15: there is no table `search.log`; a path goes in quotes",
        ),
        (
            "SELECT * FROM \"a\" USING LogExtracter",
            "line 1, column 25: there is no extractor `LogExtracter`",
        ),
        (
            "SELECT * FROM \"a\" USING LogExtractor(x = 'y')",
            "line 1, column 38: there is no option `x`",
        ),
        ("SELECT 1; FROM 'a' USING Nothing", "line 1, column 26: there is no extractor `Nothing`"),
        ("SELECT 1; FROM '/'; SELECT 2", "line 1, column 16: the path is empty"),
        ("CREATE TABLE a (x INT)", "line 1, column 1: only a view can be created"),
        (
            "CREATE VIEW a AS SELECT 1; DROP VIEW A; FROM a",
            "line 1, column 46: there is no table `a`",
        ),
        (
            "CREATE VIEW a AS SELECT 1; CREATE VIEW a AS SELECT 2",
            "line 1, column 28: there is a view `a`",
        ),
        ("OUTPUT TO \"a\"", "line 1, column 1: OUTPUT must follow a SELECT"),
        ("SELECT 1; OUTPUT TO a", "line 1, column 21: expected a path in quotes"),
        (
            "SELECT 1; OUTPUT TO 'a'; OUTPUT TO '/a'",
            "line 1, column 36: the script already writes /a",
        ),
        ("SELECT 1; OUTPUT TO '/.dunlin/x'", "line 1, column 21: paths under /.dunlin/"),
        ("COPY (SELECT 1) TO '/tmp/x'", "line 1, column 1: expected SELECT, OUTPUT"),
    ] {
        assert!(mistake(script).starts_with(start), "{script:?} gave {}", mistake(script));
    }
    assert!(
        mistake(&format!("SELECT {}1{}", "(".repeat(500), ")".repeat(500)))
            .contains("nested too deeply")
    );
}

proptest! {
    #[test]
    fn any_text_parses_or_is_shown_with_a_caret(
        words in vec(prop_oneof![
            9 => select(&["SELECT", "*", "FROM", "\"a.log\"", "USING", "LogExtractor", "(", ")", "=", "'x'", ";", ",", "OUTPUT", "TO", "\n"])
                .prop_map(String::from),
            1 => any::<String>(),
        ], 0..14),
    ) {
        if let Err(error) = parse(&words.join(" ")) {
            prop_assert!(error.to_string().ends_with('^'));
        }
    }
}
