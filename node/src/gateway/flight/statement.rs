//! Scripts and their parameters, from Flight SQL's messages to rows.

use std::sync::Arc;

use arrow::{
    array::{RecordBatch, RecordBatchOptions},
    compute::{cast, concat_batches},
    datatypes::{DataType, Field, FieldRef, Schema, SchemaRef},
    error::ArrowError,
    ipc::{
        reader::StreamReader,
        writer::{IpcWriteOptions, StreamWriter},
    },
};
use arrow_flight::{
    FlightDescriptor, FlightEndpoint, FlightInfo, IpcMessage, SchemaAsIpc, Ticket,
    decode::FlightRecordBatchStream,
    encode::FlightDataEncoderBuilder,
    error::FlightError,
    sql::{
        ActionCreatePreparedStatementResult, ProstMessageExt, TicketStatementQuery,
        server::PeekableFlightDataStream,
    },
};
use bytes::Bytes;
use dunlin_gossip::codec;
use futures::{StreamExt, TryStreamExt};
use prost::Message;
use serde::{Deserialize, Serialize};
use tonic::{Response, Status};

use super::{Calls, Data, Reply, internal, status};
use crate::{Answer, Script, error::Doing, gateway::room::Place};

/// They travel in the handle.
const MAX_PARAMETER_BYTES: usize = 1 << 20;
const MAX_PARAMETER_ROWS: usize = 1000;
/// How Flight SQL says that it does not know how many rows were changed.
const UNKNOWN_COUNT: i64 = -1;

#[derive(Serialize, Deserialize)]
pub struct Statement {
    text: String,
    /// An Arrow stream of one batch.
    parameters: Option<Bytes>,
}

fn invalid(error: impl std::fmt::Display) -> Status {
    Status::invalid_argument(error.to_string())
}

/// Java's Arrow has no views, and a plan may learn more of nulls than was known when it was described.
fn portable(field: &FieldRef) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::Utf8View => DataType::Utf8,
        DataType::BinaryView => DataType::Binary,
        DataType::Dictionary(_, values) => {
            return portable(&Field::new(field.name(), (**values).clone(), true).into());
        }
        DataType::List(item) => DataType::List(portable(item)),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(portable).collect()),
        other => other.clone(),
    };
    Field::new(field.name(), data_type, true).into()
}

fn portable_schema(schema: &Schema) -> SchemaRef {
    Schema::new(schema.fields().iter().map(portable).collect::<Vec<_>>()).into()
}

fn converted(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch, ArrowError> {
    let columns = batch
        .columns()
        .iter()
        .zip(schema.fields())
        .map(|(column, field)| cast(column, field.data_type()));
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    RecordBatch::try_new_with_options(schema.clone(), columns.collect::<Result<_, _>>()?, &options)
}

fn encoded(schema: &Schema) -> Result<Bytes, Status> {
    IpcMessage::try_from(SchemaAsIpc::new(schema, &IpcWriteOptions::default()))
        .map(|it| it.0)
        .map_err(internal)
}

/// One endpoint, on whichever connection the client has.
pub fn info(
    schema: &Schema,
    ticket: impl ProstMessageExt,
    descriptor: FlightDescriptor,
) -> Reply<FlightInfo> {
    let endpoint = FlightEndpoint::new().with_ticket(Ticket::new(ticket.as_any().encode_to_vec()));
    let info = FlightInfo::new().try_with_schema(schema).map_err(internal)?;
    Ok(Response::new(info.with_endpoint(endpoint).with_descriptor(descriptor).with_ordered(true)))
}

impl Statement {
    pub fn new(text: String) -> Self {
        Self { text, parameters: None }
    }

    pub fn of_handle(handle: &[u8]) -> Result<Self, Status> {
        codec::decode(handle)
            .map_err(|error| invalid(format!("that is no statement's handle: {error}")))
    }

    pub fn handle(&self) -> Bytes {
        codec::encode(self)
    }

    pub async fn bind(self, data: PeekableFlightDataStream) -> Result<Self, Status> {
        // The message that names the statement may have nothing else.
        let data = data
            .try_filter(|it| std::future::ready(!it.data_header.is_empty()))
            .map_err(FlightError::from);
        let (mut stream, mut batches, mut bytes, mut rows) =
            (FlightRecordBatchStream::new_from_flight_data(data), Vec::new(), 0, 0);
        while let Some(batch) = stream.try_next().await.map_err(invalid)? {
            let sizes = batch
                .columns()
                .iter()
                .map(|it| it.to_data().get_slice_memory_size().unwrap_or(MAX_PARAMETER_BYTES));
            (bytes, rows) = (bytes + sizes.sum::<usize>(), rows + batch.num_rows());
            if bytes > MAX_PARAMETER_BYTES || rows > MAX_PARAMETER_ROWS {
                return Err(invalid(format!(
                    "parameters are at most {MAX_PARAMETER_ROWS} rows and 1 MiB"
                )));
            }
            batches.extend((batch.num_rows() > 0 && batch.num_columns() > 0).then_some(batch));
        }
        let encode = |schema: SchemaRef| {
            let mut writer = StreamWriter::try_new(Vec::new(), &schema)?;
            writer.write(&concat_batches(&schema, &batches)?)?;
            writer.into_inner().map(Bytes::from)
        };
        Ok(Self {
            parameters: batches
                .first()
                .map(|first| encode(first.schema()))
                .transpose()
                .map_err(invalid)?,
            ..self
        })
    }

    /// One for each row of parameters. They go by position if the script has `?` or `$1`, and else
    /// by the names of their columns.
    fn scripts(&self) -> Result<Vec<Script>, Status> {
        let bare = Script::new(&self.text);
        let Some(parameters) = &self.parameters else { return Ok(vec![bare]) };
        let batch = StreamReader::try_new(&parameters[..], None)
            .and_then(|mut it| it.next().transpose())
            .map_err(invalid)?;
        let batch = batch
            .filter(|it| it.num_rows() <= MAX_PARAMETER_ROWS)
            .ok_or_else(|| invalid("the handle's parameters are garbled"))?;
        let by_position = dunlin_query::has_placeholders(&self.text);
        let script = |row| {
            (1..).zip(batch.schema_ref().fields()).zip(batch.columns()).fold(
                bare.clone(),
                |script, ((position, field), column)| {
                    script.value(
                        if by_position {
                            usize::to_string(&position)
                        } else {
                            field.name().clone()
                        },
                        column.slice(row, 1),
                    )
                },
            )
        };
        Ok((0..batch.num_rows()).map(script).collect())
    }

    fn only_script(&self) -> Result<Script, Status> {
        let [only] = self
            .scripts()?
            .try_into()
            .map_err(|_| invalid("a query takes one row of parameters"))?;
        Ok(only)
    }
}

impl Calls {
    async fn turn(&self) -> Result<Place, Status> {
        self.shared.room.for_script().await.doing("run the script").map_err(status)
    }

    async fn describe(&self, statement: &Statement) -> Result<dunlin_query::Prepared, Status> {
        let _place = self.turn().await?;
        self.peer.prepare(statement.only_script()?).await.map_err(status)
    }

    async fn run(&self, script: Script) -> Result<Answer, Status> {
        async { self.peer.run(script).await?.wait().await }.await.map_err(status)
    }

    pub(super) async fn prepare(
        &self,
        statement: Statement,
    ) -> Result<ActionCreatePreparedStatementResult, Status> {
        let prepared = self.describe(&statement).await?;
        let parameter =
            |(number, data_type)| Arc::new(Field::new(format!("${}", number + 1), data_type, true));
        let parameters = Schema::new(
            prepared.parameters.into_iter().enumerate().map(parameter).collect::<Vec<_>>(),
        );
        Ok(ActionCreatePreparedStatementResult {
            prepared_statement_handle: statement.handle(),
            dataset_schema: encoded(&portable_schema(&prepared.schema))?,
            parameter_schema: encoded(&portable_schema(&parameters))?,
            ..Default::default()
        })
    }

    /// The script runs when its ticket is redeemed.
    pub(super) async fn info(
        &self,
        statement: Statement,
        descriptor: FlightDescriptor,
    ) -> Reply<FlightInfo> {
        let schema = portable_schema(&self.describe(&statement).await?.schema);
        info(&schema, TicketStatementQuery { statement_handle: statement.handle() }, descriptor)
    }

    /// Warnings are the `app_metadata` of the first message, a line each.
    pub(super) async fn rows(&self, statement: Statement) -> Reply<Data> {
        let (place, answer) = (self.turn().await?, self.run(statement.only_script()?).await?);
        let encoder =
            FlightDataEncoderBuilder::new().with_metadata(answer.warnings().join("\n").into());
        let (schema, batches) = self.shared.rows(answer, place);
        let (encoder, schema) =
            (encoder.with_schema(portable_schema(&schema)), portable_schema(&schema));
        let batches = batches.map(move |batch| Ok(converted(&batch.map_err(status)?, &schema)?));
        Ok(Response::new(encoder.build(batches).map_err(Status::from).boxed()))
    }

    pub(super) async fn update(&self, statement: Statement) -> Result<i64, Status> {
        let _place = self.turn().await?;
        for script in statement.scripts()? {
            self.run(script).await?;
        }
        Ok(UNKNOWN_COUNT)
    }
}
