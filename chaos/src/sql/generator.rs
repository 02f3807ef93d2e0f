//! Made-up queries, each of which has one right answer.
//!
//! Every relation has the columns `a`, `b` and `s`, so any can stand inside any other. Whatever
//! depends on an order is given a total one.

use std::sync::Arc;

use anyhow::Result;
use datafusion::arrow::array::{
    ArrayRef, Int64Array, RecordBatch, RecordBatchIterator, StringArray,
};

use super::Tables;
use crate::dice::Dice;

/// Each with its rows, the rows of its row groups, and how many of its keys in ten are NULL.
const TABLES: [(&str, usize, usize, usize); 6] = [
    ("none", 0, 1, 0),
    ("one", 1, 1, 0),
    ("few", 9, 2, 2),
    ("whole", 300, 40, 0),
    ("sparse", 400, 50, 8),
    ("many", 1500, 30, 1),
];
const KEYS: usize = 60;
/// A relation that may have more rows is cut short before it is joined.
const MAX_JOINED_ROWS: usize = 1500;
const MAX_CROSSED_ROWS: usize = 120;

pub fn tables() -> Result<Tables> {
    let (dice, mut tables) = (Dice::new(0), Tables::new()?);
    for (name, rows, group_rows, nulls) in TABLES {
        let unless_null = |value| Some(value).filter(|_| dice.within(0..10) >= nulls);
        let a = Int64Array::from_iter((0..rows).map(|_| unless_null(dice.within(0..KEYS) as i64)));
        // It rises through the file, so that statistics prune row groups.
        let b = Int64Array::from_iter(
            (0..rows).map(|row| unless_null((row * KEYS / rows + dice.within(0..3)) as i64)),
        );
        let word = |key: i64| {
            format!("{}{key}", if key % 3 == 0 { "longer than a view holds " } else { "w" })
        };
        let s = StringArray::from_iter(
            (0..rows).map(|_| unless_null(dice.within(0..25) as i64).map(word)),
        );
        let columns: [(_, ArrayRef, _); 3] =
            [("a", Arc::new(a), true), ("b", Arc::new(b), true), ("s", Arc::new(s), true)];
        let batch = RecordBatch::try_from_iter_with_nullable(columns)?;
        tables.add(
            name,
            group_rows,
            RecordBatchIterator::new([Ok(batch.clone())], batch.schema()),
        )?;
    }
    Ok(tables)
}

/// The seed's query, and whether the order of its rows is fixed.
pub fn query(seed: u64) -> (String, bool) {
    let generator = Generator(Dice::new(seed));
    let Relation { sql, .. } = generator.relation(1 + generator.0.within(0..3));
    match generator.0.within(0..3) {
        0 => (format!("SELECT * FROM {sql} t ORDER BY {}", generator.total_order()), true),
        _ => (format!("SELECT * FROM {sql} t"), false),
    }
}

struct Relation {
    /// A name, or a query in parentheses.
    sql: String,
    /// Roughly how many rows it may have.
    rows: usize,
}

struct Generator(Dice);

impl Generator {
    fn pick(&self, choices: &[&'static str]) -> &'static str {
        self.0.pick(choices)
    }

    fn key(&self) -> usize {
        self.0.within(0..KEYS)
    }

    fn total_order(&self) -> String {
        let columns = self.0.pick(&[["a", "b", "s"], ["s", "a", "b"], ["b", "s", "a"]]);
        let direction = || self.pick(&["", " DESC", " NULLS FIRST", " DESC NULLS LAST"]);
        columns.map(|column| format!("{column}{}", direction())).join(", ")
    }

    fn predicate(&self) -> String {
        let (column, key) = (self.pick(&["a", "b"]), self.key());
        match self.0.within(0..9) {
            0 => format!("{column} = {key}"),
            1 => format!("{column} {} {key}", self.pick(&["<", ">=", "<>"])),
            2 => format!(
                "{} IS {}NULL",
                self.pick(&["a", "b", "s"]),
                self.pick(&["", "NOT ", "NOT "])
            ),
            3 => format!("{column} BETWEEN {key} AND {}", key + 15),
            4 => format!("a {} b", self.pick(&["<", "=", ">", "IS DISTINCT FROM"])),
            5 => format!("s {}LIKE 'w%'", self.pick(&["", "NOT "])),
            6 => format!("{column} % 3 = 1"),
            7 => format!("{column} IN ({key}, {}, {}, NULL)", self.key(), self.key()),
            _ => format!(
                "({} {} {})",
                self.predicate(),
                self.pick(&["AND", "OR", "OR"]),
                self.predicate()
            ),
        }
    }

    fn at_most(&self, rows: usize, depth: usize) -> Relation {
        match self.relation(depth) {
            small if small.rows <= rows => small,
            Relation { sql, .. } => Relation {
                sql: format!(
                    "(SELECT * FROM {sql} t ORDER BY {} LIMIT {rows})",
                    self.total_order()
                ),
                rows,
            },
        }
    }

    fn relation(&self, depth: usize) -> Relation {
        let Some(below) = depth.checked_sub(1).filter(|below| *below > 1 || self.0.chance(0.92))
        else {
            let (name, rows, ..) = TABLES[self.0.pick(&[0, 1, 2, 2, 3, 3, 3, 4, 4, 5, 5, 5])];
            return Relation { sql: name.into(), rows };
        };
        let (sql, rows) = match self.0.within(0..20) {
            0..5 => self.join(below),
            5 => self.chain_of_joins(below),
            6..9 => self.subquery(below),
            9..11 => self.set_operation(below),
            11 => self.common_table(below),
            kind => {
                let Relation { sql, rows } = self.relation(below);
                let sql = match kind {
                    12..14 => format!("SELECT * FROM {sql} t WHERE {}", self.predicate()),
                    14..17 => self.aggregate(&sql),
                    17..19 => self.window(&sql),
                    _ => {
                        let (limit, offset) =
                            (self.0.pick(&[0, 1, 7, 200]), self.0.pick(&[0, 0, 5]));
                        format!(
                            "SELECT * FROM {sql} t ORDER BY {} LIMIT {limit} OFFSET {offset}",
                            self.total_order()
                        )
                    }
                };
                (sql, rows)
            }
        };
        Relation { sql: format!("({sql})"), rows }
    }

    fn join(&self, depth: usize) -> (String, usize) {
        let (has_key, column) = (self.0.chance(0.8), || self.pick(&["a", "b"]));
        let [left, right] = [(); 2].map(|()| {
            self.at_most(if has_key { MAX_JOINED_ROWS } else { MAX_CROSSED_ROWS }, depth)
        });
        let key = match self.0.within(0..6) {
            _ if !has_key => {
                format!("l.{} {} r.{}", column(), self.pick(&["<", ">=", "<>"]), column())
            }
            0 => "l.a IS NOT DISTINCT FROM r.a AND l.b = r.b".into(),
            1 => "l.s = r.s AND l.a = r.a".into(),
            2 => "l.a + 1 = r.b".into(),
            _ => format!("l.{} = r.{}", column(), column()),
        };
        let rest =
            self.pick(&["", "", "", " AND l.b < r.b", " AND r.s LIKE 'w%'", " AND l.a > 20"]);
        let kind = self.pick(&[
            "INNER",
            "INNER",
            "LEFT",
            "LEFT",
            "RIGHT",
            "FULL",
            "LEFT SEMI",
            "LEFT ANTI",
            "RIGHT SEMI",
            "RIGHT ANTI",
        ]);
        let columns = match kind {
            "LEFT SEMI" | "LEFT ANTI" => "l.*",
            "RIGHT SEMI" | "RIGHT ANTI" => "r.*",
            _ => self.pick(&[
                "l.a, r.b, l.s",
                "r.a, l.b, r.s",
                "coalesce(l.a, r.a) AS a, l.b + r.b AS b, r.s",
            ]),
        };
        let rows = left.rows * right.rows / if has_key { KEYS } else { 1 } + left.rows + right.rows;
        (
            format!(
                "SELECT {columns} FROM {} l {kind} JOIN {} r ON {key}{rest}",
                left.sql, right.sql
            ),
            rows,
        )
    }

    fn chain_of_joins(&self, depth: usize) -> (String, usize) {
        let [x, y, z] = [depth, 0, 0].map(|depth| self.at_most(400, depth));
        let rest = self.pick(&[
            "",
            " AND x.b <> z.a",
            " AND z.a < 9",
            " AND x.s = z.s",
            " AND (x.b < 9 OR z.a > 40)",
        ]);
        let from =
            format!("{} x, {} y, {} z WHERE x.a = y.a AND y.b = z.b{rest}", x.sql, y.sql, z.sql);
        (format!("SELECT z.a, x.b, y.s FROM {from}"), x.rows * y.rows * z.rows / (KEYS * KEYS) + 1)
    }

    fn subquery(&self, depth: usize) -> (String, usize) {
        let [outer, inner] = [(); 2].map(|()| self.at_most(MAX_JOINED_ROWS, depth));
        let (not, function) = (self.pick(&["", "NOT "]), self.pick(&["min", "max", "count"]));
        let (inner, filter) = (inner.sql, self.predicate());
        let scalar = match self.0.chance(0.5) {
            true => format!("(SELECT {function}(b) FROM {inner} i WHERE {filter})"),
            false => format!("(SELECT {function}(i.b) FROM {inner} i WHERE i.a = o.a)"),
        };
        let test = match self.0.within(0..8) {
            0..2 => format!("a {not}IN (SELECT b FROM {inner} i WHERE {filter})"),
            2 => format!("a {not}IN (SELECT a FROM {inner} i WHERE a > {})", self.key()),
            3 => format!(
                "{not}EXISTS (SELECT 1 FROM {inner} i WHERE i.a = o.b{})",
                self.pick(&["", " AND i.s <> o.s"])
            ),
            4 => format!("b < 9 OR {not}EXISTS (SELECT 1 FROM {inner} i WHERE i.a = o.b)"),
            5 => format!("b {} {scalar}", self.pick(&["<", "=", ">="])),
            6 => return (format!("SELECT a, {scalar} AS b, s FROM {} o", outer.sql), outer.rows),
            _ => format!(
                "b > {} (SELECT a FROM {inner} i WHERE {filter})",
                self.pick(&["ALL", "ANY"])
            ),
        };
        (format!("SELECT * FROM {} o WHERE {test}", outer.sql), outer.rows)
    }

    fn set_operation(&self, depth: usize) -> (String, usize) {
        let [left, right] = [(); 2].map(|()| self.relation(depth));
        let columns = self.pick(&["a, b, s", "a, a AS b, 'w' AS s", "b AS a, a % 4 AS b, s"]);
        let operation = self.pick(&[
            "UNION ALL",
            "UNION ALL",
            "UNION",
            "INTERSECT",
            "EXCEPT",
            "INTERSECT ALL",
            "EXCEPT ALL",
        ]);
        let sql = format!(
            "SELECT {columns} FROM {} l {operation} SELECT {columns} FROM {} r",
            left.sql, right.sql
        );
        (sql, left.rows + right.rows)
    }

    fn common_table(&self, depth: usize) -> (String, usize) {
        let Relation { sql, rows } = self.at_most(MAX_CROSSED_ROWS, depth);
        let (name, first) =
            (format!("c{}", self.0.within(0..1_000_000)), format!("SELECT * FROM {sql} t"));
        let sql = match self.0.within(0..3) {
            0 => format!(
                "WITH RECURSIVE {name} AS ({first} UNION SELECT p.a + 25, q.b, p.s FROM {name} p JOIN few q ON p.b = q.a WHERE p.a < 70) SELECT * FROM {name}"
            ),
            1 => format!(
                "WITH {name} AS MATERIALIZED ({first}) SELECT * FROM {name} UNION ALL SELECT * FROM {name} WHERE a > 9"
            ),
            _ => format!(
                "WITH {name} AS {}({first}) SELECT p.a, q.b, q.s FROM {name} p JOIN {name} q ON p.a = q.a",
                self.pick(&["", "MATERIALIZED "])
            ),
        };
        (sql, 4 * rows)
    }

    fn aggregate(&self, from: &str) -> String {
        let number = self.pick(&[
            "count(*)",
            "sum(b)",
            "max(b)",
            "count(DISTINCT b)",
            "count(s) FILTER (WHERE b > 9)",
            "CAST(avg(b) AS BIGINT)",
            "CAST(median(b) AS BIGINT)",
            "first_value(b ORDER BY s, b)",
        ]);
        let text = self.pick(&["min(s)", "max(s)", "string_agg(DISTINCT s, '' ORDER BY s)"]);
        match self.0.within(0..7) {
            0 => format!("SELECT count(a) AS a, {number} AS b, {text} AS s FROM {from} t"),
            1 => format!("SELECT DISTINCT a, b % 5 AS b, s FROM {from} t"),
            2 => format!(
                "SELECT a, {number} AS b, s FROM {from} t GROUP BY {}(a, s)",
                self.pick(&["ROLLUP", "CUBE"])
            ),
            3 => format!(
                "SELECT min(a) AS a, {number} AS b, s FROM {from} t GROUP BY s HAVING count(*) > 1"
            ),
            4 => format!("SELECT DISTINCT ON (a) a, b, s FROM {from} t ORDER BY a, b DESC, s"),
            _ => format!("SELECT a, {number} AS b, {text} AS s FROM {from} t GROUP BY a"),
        }
    }

    fn window(&self, from: &str) -> String {
        let (partition, order) = (
            self.pick(&["", "PARTITION BY a", "PARTITION BY a", "PARTITION BY s, a"]),
            self.total_order(),
        );
        let window = match self.0.within(0..6) {
            0 => format!("row_number() OVER ({partition} ORDER BY {order})"),
            1 => format!("{}() OVER ({partition} ORDER BY b)", self.pick(&["rank", "dense_rank"])),
            2 => format!(
                "{}(b) OVER ({partition} ORDER BY {order})",
                self.pick(&["lag", "lead", "first_value"])
            ),
            3 => format!(
                "sum(b) OVER ({partition} ORDER BY {order} ROWS BETWEEN 2 PRECEDING AND 1 FOLLOWING)"
            ),
            4 => format!(
                "count(*) OVER ({partition} ORDER BY b RANGE BETWEEN 3 PRECEDING AND CURRENT ROW)"
            ),
            _ => format!("max(b) OVER ({partition}) + count(*) OVER (PARTITION BY s)"),
        };
        format!("SELECT a, CAST({window} AS BIGINT) AS b, s FROM {from} t")
    }
}
