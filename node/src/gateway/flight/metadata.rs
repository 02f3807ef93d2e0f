//! What drivers ask before they query. Files are named by their paths, so only the catalog's tables
//! are listed.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, Int32Array, RecordBatch, StringArray},
    datatypes::{DataType, Field, Schema},
};
use arrow_flight::{
    FlightDescriptor, FlightInfo,
    encode::FlightDataEncoderBuilder,
    error::Result,
    sql::{
        metadata::{SqlInfoDataBuilder, XdbcTypeInfo, XdbcTypeInfoDataBuilder},
        *,
    },
};
use dunlin_query::{CATALOG, SCHEMA, Table};
use futures::{StreamExt, TryStreamExt, stream};
use tonic::{Response, Status};

use super::{Data, Reply, portable::portable_schema, statement, status};
use crate::{Peer, error::Doing};

/// A command whose answer is one batch.
pub trait Question: ProstMessageExt + Clone {
    const IS_ABOUT_TABLES: bool = false;

    fn answer(self, tables: &[Arc<Table>]) -> Result<RecordBatch>;
}

pub fn info(question: impl Question, descriptor: FlightDescriptor) -> Reply<FlightInfo> {
    statement::info(question.clone().answer(&[])?.schema_ref(), question, descriptor)
}

pub async fn data<Q: Question>(question: Q, peer: &Peer) -> Reply<Data> {
    let tables = if Q::IS_ABOUT_TABLES {
        peer.tables.catalog.list(&peer.grant).await
    } else {
        Ok(Vec::new())
    };
    let batch = question.answer(&tables.doing("list the tables").map_err(status)?)?;
    let encoder = FlightDataEncoderBuilder::new().with_schema(batch.schema());
    Ok(Response::new(encoder.build(stream::iter([Ok(batch)])).map_err(Status::from).boxed()))
}

impl Question for CommandGetSqlInfo {
    fn answer(self, _: &[Arc<Table>]) -> Result<RecordBatch> {
        let mut facts = SqlInfoDataBuilder::new();
        facts.append(SqlInfo::FlightSqlServerName, "Dunlin");
        facts.append(SqlInfo::FlightSqlServerVersion, env!("CARGO_PKG_VERSION"));
        facts.append(SqlInfo::FlightSqlServerArrowVersion, arrow::ARROW_VERSION);
        facts.append(SqlInfo::FlightSqlServerReadOnly, false);
        facts.append(SqlInfo::FlightSqlServerSql, true);
        facts.append(SqlInfo::FlightSqlServerSubstrait, false);
        facts.append(SqlInfo::FlightSqlServerTransaction, SqlSupportedTransaction::None as i32);
        facts.append(SqlInfo::FlightSqlServerCancel, false);
        facts.append(SqlInfo::SqlDdlCatalog, false);
        facts.append(SqlInfo::SqlDdlSchema, false);
        facts.append(SqlInfo::SqlDdlTable, true);
        facts.append(SqlInfo::SqlIdentifierQuoteChar, "\"");
        facts.append(
            SqlInfo::SqlIdentifierCase,
            SqlSupportedCaseSensitivity::SqlCaseSensitivityCaseInsensitive as i32,
        );
        facts.append(SqlInfo::SqlSearchStringEscape, "\\");
        facts.append(SqlInfo::SqlSupportsColumnAliasing, true);
        facts.append(SqlInfo::SqlTransactionsSupported, false);
        self.into_builder(&facts.build()?).build()
    }
}

impl Question for CommandGetXdbcTypeInfo {
    fn answer(self, _: &[Arc<Table>]) -> Result<RecordBatch> {
        use XdbcDataType::*;
        let mut types = XdbcTypeInfoDataBuilder::new();
        for (name, data_type, prefix) in [
            ("BOOLEAN", XdbcBit, None),
            ("TINYINT", XdbcTinyint, None),
            ("SMALLINT", XdbcSmallint, None),
            ("INTEGER", XdbcInteger, None),
            ("BIGINT", XdbcBigint, None),
            ("REAL", XdbcReal, None),
            ("DOUBLE", XdbcDouble, None),
            ("DECIMAL", XdbcDecimal, None),
            ("VARCHAR", XdbcVarchar, Some("'")),
            ("BYTEA", XdbcVarbinary, Some("X'")),
            ("DATE", XdbcDate, Some("DATE '")),
            ("TIME", XdbcTime, Some("TIME '")),
            ("TIMESTAMP", XdbcTimestamp, Some("TIMESTAMP '")),
        ] {
            types.append(XdbcTypeInfo {
                type_name: name.into(),
                data_type,
                sql_data_type: data_type,
                literal_prefix: prefix.map(String::from),
                literal_suffix: prefix.map(|_| "'".into()),
                nullable: Nullable::NullabilityNullable,
                case_sensitive: data_type == XdbcVarchar,
                searchable: Searchable::Full,
                ..Default::default()
            });
        }
        self.into_builder(&types.build()?).build()
    }
}

impl Question for CommandGetCatalogs {
    fn answer(self, _: &[Arc<Table>]) -> Result<RecordBatch> {
        let mut catalogs = self.into_builder();
        catalogs.append(CATALOG);
        catalogs.build()
    }
}

impl Question for CommandGetDbSchemas {
    fn answer(self, _: &[Arc<Table>]) -> Result<RecordBatch> {
        let mut schemas = self.into_builder();
        schemas.append(CATALOG, SCHEMA);
        schemas.build()
    }
}

impl Question for CommandGetTables {
    const IS_ABOUT_TABLES: bool = true;

    fn answer(self, tables: &[Arc<Table>]) -> Result<RecordBatch> {
        let mut listed = self.into_builder();
        for table in tables {
            listed.append(
                CATALOG,
                SCHEMA,
                &table.name,
                "TABLE",
                &portable_schema(&table.schema),
            )?;
        }
        listed.build()
    }
}

impl Question for CommandGetTableTypes {
    fn answer(self, _: &[Arc<Table>]) -> Result<RecordBatch> {
        let mut types = self.into_builder();
        types.append("TABLE");
        types.build()
    }
}

/// With the columns that `FlightSql.proto` gives. Those with a `?` may be null.
fn no_rows(columns: &str) -> Result<RecordBatch> {
    let field = |column: &str| {
        let name = column.trim_end_matches('?');
        let data_type = match name {
            "key_sequence" => DataType::Int32,
            "update_rule" | "delete_rule" => DataType::UInt8,
            _ => DataType::Utf8,
        };
        Field::new(name, data_type, name != column)
    };
    Ok(RecordBatch::new_empty(
        Schema::new(columns.split(' ').map(field).collect::<Vec<_>>()).into(),
    ))
}

const FOREIGN_KEYS: &str = "pk_catalog_name? pk_db_schema_name? pk_table_name pk_column_name \
    fk_catalog_name? fk_db_schema_name? fk_table_name fk_column_name key_sequence fk_key_name? \
    pk_key_name? update_rule delete_rule";

impl Question for CommandGetPrimaryKeys {
    const IS_ABOUT_TABLES: bool = true;

    fn answer(self, tables: &[Arc<Table>]) -> Result<RecordBatch> {
        let schema =
            no_rows("catalog_name? db_schema_name? table_name column_name key_name? key_sequence")?
                .schema();
        let is_here = self.catalog.is_none_or(|it| it == CATALOG)
            && self.db_schema.is_none_or(|it| it == SCHEMA);
        let table =
            tables.iter().find(|it| is_here && it.name.to_lowercase() == self.table.to_lowercase());
        let (name, key) = table.map(|it| (it.name.as_str(), it.primary_key())).unwrap_or_default();
        let repeated = |text| Arc::new(StringArray::from(vec![text; key.len()])) as ArrayRef;
        let columns = vec![
            repeated(Some(CATALOG)),
            repeated(Some(SCHEMA)),
            repeated(Some(name)),
            Arc::new(StringArray::from_iter_values(&key)),
            repeated(None),
            Arc::new(Int32Array::from_iter_values(1..=key.len() as i32)),
        ];
        Ok(RecordBatch::try_new(schema, columns)?)
    }
}

impl Question for CommandGetExportedKeys {
    fn answer(self, _: &[Arc<Table>]) -> Result<RecordBatch> {
        no_rows(FOREIGN_KEYS)
    }
}

impl Question for CommandGetImportedKeys {
    fn answer(self, _: &[Arc<Table>]) -> Result<RecordBatch> {
        no_rows(FOREIGN_KEYS)
    }
}

impl Question for CommandGetCrossReference {
    fn answer(self, _: &[Arc<Table>]) -> Result<RecordBatch> {
        no_rows(FOREIGN_KEYS)
    }
}
