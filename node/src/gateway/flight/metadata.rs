//! What drivers ask before they query. Files are named by their paths, so there are no tables to
//! list, and no keys.

use arrow::{
    array::RecordBatch,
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
use futures::{StreamExt, TryStreamExt, stream};
use tonic::{Response, Status};

use super::{Data, Reply, statement};

const CATALOG: &str = "dunlin";
const SCHEMA: &str = "public";

pub trait Question: ProstMessageExt + Clone {
    fn answer(self) -> Result<RecordBatch>;
}

pub fn info(question: impl Question, descriptor: FlightDescriptor) -> Reply<FlightInfo> {
    statement::info(question.clone().answer()?.schema_ref(), question, descriptor)
}

pub fn data(question: impl Question) -> Reply<Data> {
    let batch = question.answer()?;
    let encoder = FlightDataEncoderBuilder::new().with_schema(batch.schema());
    Ok(Response::new(encoder.build(stream::iter([Ok(batch)])).map_err(Status::from).boxed()))
}

impl Question for CommandGetSqlInfo {
    fn answer(self) -> Result<RecordBatch> {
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
        facts.append(SqlInfo::SqlDdlTable, false);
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
    fn answer(self) -> Result<RecordBatch> {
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
    fn answer(self) -> Result<RecordBatch> {
        let mut catalogs = self.into_builder();
        catalogs.append(CATALOG);
        catalogs.build()
    }
}

impl Question for CommandGetDbSchemas {
    fn answer(self) -> Result<RecordBatch> {
        let mut schemas = self.into_builder();
        schemas.append(CATALOG, SCHEMA);
        schemas.build()
    }
}

impl Question for CommandGetTables {
    fn answer(self) -> Result<RecordBatch> {
        self.into_builder().build()
    }
}

impl Question for CommandGetTableTypes {
    fn answer(self) -> Result<RecordBatch> {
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
    fn answer(self) -> Result<RecordBatch> {
        no_rows("catalog_name? db_schema_name? table_name column_name key_name? key_sequence")
    }
}

impl Question for CommandGetExportedKeys {
    fn answer(self) -> Result<RecordBatch> {
        no_rows(FOREIGN_KEYS)
    }
}

impl Question for CommandGetImportedKeys {
    fn answer(self) -> Result<RecordBatch> {
        no_rows(FOREIGN_KEYS)
    }
}

impl Question for CommandGetCrossReference {
    fn answer(self) -> Result<RecordBatch> {
        no_rows(FOREIGN_KEYS)
    }
}
