use proptest::{collection::vec, prelude::*, sample::select};

use super::*;

fn parse(script: &str) -> Result<Vec<Statement>, ScriptError> {
    let text = Text::new(script, None);
    let statements =
        text.outline().and_then(|it| it.statements.into_iter().map(Statement::parse).collect());
    statements.map_err(|mistake| text.blame(mistake))
}

fn mistake(script: &str) -> String {
    parse(script).err().unwrap().to_string()
}

#[test]
fn using_belongs_to_the_path_before_it_unless_it_is_a_joins() {
    let script = r#"FROM "a", "b" USING X JOIN 'c' AS "d" USING Y('p', q = 1) USING (k)"#;
    let [Statement::Rowset(None, Recipe::Query(sql))] = &parse(script).unwrap()[..] else {
        panic!("a query is expected")
    };
    let usings: Vec<_> =
        sql.usings.iter().map(|(at, using)| (at.column, using.name.text.as_str())).collect();
    assert_eq!(usings, [(11, "X"), (28, "Y")]);
}

#[test]
fn lua_is_cut_out_wherever_it_stands_and_its_marks_mean_nothing_in_quotes_or_comments() {
    let script =
        "SELECT '#LUA'; -- #LUA\n#lua\nx = 'it\\'s' -- ;\n#ENDLUA SELECT 2 #LUA y = 1 #ENDLUA";
    let Outline { lua, statements, .. } = Text::new(script, None).outline().unwrap();
    let blocks: Vec<_> = lua.iter().map(|it| (it.first_line, it.source.trim())).collect();
    assert_eq!(blocks, [(2, "x = 'it\\'s' -- ;"), (4, "y = 1")]);
    assert_eq!((statements.len(), statements[1][0].span.start), (2, Location::new(4, 9)));
}

#[test]
fn a_shell_waits_for_a_semicolon_outside_quotes_comments_and_lua() {
    for complete in ["", "SELECT 1;", "SELECT 1; -- done", "#LUA\nx = 1\n#ENDLUA\n"] {
        assert!(is_complete(complete), "{complete}");
    }
    for open in ["SELECT 1", "SELECT ';", "SELECT 1 -- ;", "#LUA\nx = 1;", "SELECT 1; /*"] {
        assert!(!is_complete(open), "{open}");
    }
}

#[test]
fn quotes_and_comments_end_where_the_tokenizer_ends_them() {
    for value in ["$$it's #LUA$$", "$a$ $$ #LUA $a$", r"E'\' '' #LUA'", "/* /* */ ' */ 1", "a$$b"] {
        let script = format!("SELECT {value}; #LUA x = 1 #ENDLUA");
        let Outline { lua, statements, .. } = Text::new(&script, None).outline().unwrap();
        assert_eq!((lua.len(), statements.len()), (1, 1), "{script}");
        assert!(is_complete(&script), "{script}");
    }
    assert!(is_complete("SELECT $1, $2;") && !is_complete("SELECT $$;"));
}

#[test]
fn a_copy_is_judged_by_the_word_after_its_source_however_long_that_is() {
    let role = |script: &str| Role::of(&Text::new(script, None).outline().unwrap().statements[0]);
    let copy = "COPY 'a.csv' USING CsvExtractor(header = true, to = 'x')";
    assert_eq!(role(&format!("{copy} INTO t")), Role::Definition);
    assert_eq!(role(&format!("{copy} TO 'b.csv'")), Role::Output);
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
        ("SELEC 1", "line 1, column 1: expected a statement, such as SELECT"),
        ("SELECT (1\n", "line 1, column 10: expected ), but the script ends"),
        ("SELECT 'é', 'oops", "line 1, column 13: Unterminated string"),
        ("CREATE TABLE a (x INT)", "line 1, column 23: expected AS and a query"),
        ("CREATE INDEX a ON b (x)", "line 1, column 1: only a dataset, a dataframe, a stream,"),
        ("SELECT 1; OUTPUT TO a", "line 1, column 21: expected a path in quotes"),
        ("GRANT ALL ON a TO b", "line 1, column 1: expected a statement"),
        (
            "EXTRACT a:strng FROM 'f'",
            "line 1, column 11: there is no type `strng`; did you mean `string`?",
        ),
        ("EXTRACT a:long, a:long FROM 'f'", "line 1, column 17: `a` is named twice"),
        ("REDUCE a USING f", "line 1, column 10: expected ON, found `USING`"),
        ("COMBINE a WITH b ON a.k = c.k USING f", "line 1, column 27: there is no side `c`"),
        ("COMBINE a WITH b ON k USING f;", "line 1, column 30: expected PRODUCE"),
        ("SELECT 1;\n #LUA x = 1", "line 2, column 2: this block has no #ENDLUA"),
    ] {
        assert!(mistake(script).starts_with(start), "{script:?} gave {}", mistake(script));
    }
    for deep in [
        format!("SELECT {}1{}", "(".repeat(500), ")".repeat(500)),
        format!("SELECT 1{}", "+1".repeat(100_000)),
        format!("SELECT 1, 2{}", " UNION SELECT 1, 2".repeat(10_000)),
        format!("EXTRACT a:{}", "{a:".repeat(10_000)),
    ] {
        assert!(mistake(&deep).contains("nested too deeply"), "{}", mistake(&deep));
    }
}

const WORDS: &str = "SELECT * FROM \"a.log\" USING LogExtractor ( ) = 'x' ; , . : { } [ ] OUTPUT TO \n a b 1 @v <@v ? $1 DECLARE EXTRACT \
    long decimal PROCESS REDUCE COMBINE WITH ON AS AND PRESORT DESC PRODUCE IMPORT PARAMS EXPORT CREATE VIEW FUNCTION RETURNS \
    PARTITION BY EXPLAIN DESCRIBE #LUA #ENDLUA -- /* */ é";
const WHOLE: [&str; 6] = [
    "a = EXTRACT a : long , b : { c : decimal ( 1 , 1 ) [ ] } FROM 'x' , 'y' USING E ( 'p' , q = 1 ) ;",
    "REDUCE a PRESORT b DESC , c ON d USING f PRODUCE a : long ;",
    "COMBINE a AS x WITH ( SELECT 1 ) AS b ON x . k = b . k AND j USING f PRODUCE a : long ;",
    "CREATE FUNCTION f ( a : long , string ) RETURNS long USING LUA ; #LUA x #ENDLUA",
    "DECLARE a long = 1 ; b = IMPORT 'x' PARAMS a = 1 , b = 2 ; EXPORT b ;",
    "SELECT a FROM 'x' y USING E WHERE b IN ( 1 , 2 ) ; OUTPUT TO 'y' USING O PARTITION BY ( a ) ;",
];

proptest! {
    #[test]
    fn any_text_parses_or_is_shown_with_a_caret(
        whole in select(&WHOLE[..]),
        edits in vec((0..40_usize, 0..3_usize, prop_oneof![
            9 => select(WORDS.split(' ').collect::<Vec<_>>()).prop_map(String::from),
            1 => any::<String>(),
        ]), 0..6),
    ) {
        let mut words: Vec<_> = whole.split(' ').collect();
        for (at, removed, word) in &edits {
            let at = at % words.len();
            words.splice(at..words.len().min(at + removed), [word.as_str()]);
        }
        let script = words.join(" ");
        is_complete(&script);
        if let Err(error) = parse(&script) {
            prop_assert!(!edits.is_empty() && error.to_string().ends_with('^'), "{error}");
        }
    }
}
