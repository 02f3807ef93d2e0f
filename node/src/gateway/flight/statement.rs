//! Scripts and their parameters, from Flight SQL's messages to rows.

use std::sync::Arc;

use arrow::{
    array::RecordBatch,
    datatypes::{Field, Schema},
    ipc::writer::IpcWriteOptions,
};
use arrow_flight::{
    FlightDescriptor, FlightEndpoint, FlightInfo, IpcMessage, SchemaAsIpc, Ticket,
    encode::FlightDataEncoderBuilder,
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

use super::{
    Calls, Data, Reply, internal, invalid,
    parameters::Parameters,
    portable::{converted, portable_schema},
    status,
};
use crate::{Answer, Script, error::Doing, gateway::room::Place};

/// How Flight SQL says that it does not know how many rows were changed.
const UNKNOWN_COUNT: i64 = -1;

#[derive(Serialize, Deserialize)]
pub struct Statement {
    text: String,
    parameters: Parameters,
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
        Self { text, parameters: Parameters::default() }
    }

    pub fn of_handle(handle: &[u8]) -> Result<Self, Status> {
        codec::decode(handle)
            .map_err(|error| invalid(format!("that is no statement's handle: {error}")))
    }

    pub fn handle(&self) -> Bytes {
        codec::encode(self)
    }

    pub async fn bind(self, messages: PeekableFlightDataStream) -> Result<Self, Status> {
        Ok(Self { parameters: Parameters::receive(messages).await?, ..self })
    }

    /// One for each row of parameters. They go by position if the script has `?` or `$1`, and else
    /// by the names of their columns.
    async fn scripts(&self) -> Result<impl Iterator<Item = Script>, Status> {
        let (rows, by_position) =
            (self.parameters.rows().await?, dunlin_query::has_placeholders(&self.text));
        let bare = rows.is_empty().then(|| Script::new(&self.text));
        let script = move |row: RecordBatch| {
            let columns = (1_usize..).zip(row.schema_ref().fields()).zip(row.columns());
            columns.fold(Script::new(&self.text), |script, ((position, field), value)| {
                script.value(
                    if by_position { position.to_string() } else { field.name().clone() },
                    value.clone(),
                )
            })
        };
        Ok(rows.into_iter().map(script).chain(bare))
    }

    async fn only_script(&self) -> Result<Script, Status> {
        let mut scripts = self.scripts().await?;
        let only = scripts.next().filter(|_| scripts.next().is_none());
        only.ok_or_else(|| invalid("a query takes one row of parameters"))
    }
}

impl Calls {
    async fn turn(&self) -> Result<Place, Status> {
        self.shared.room.for_script().await.doing("run the script").map_err(status)
    }

    async fn describe(&self, statement: &Statement) -> Result<dunlin_query::Prepared, Status> {
        let _place = self.turn().await?;
        self.peer.prepare(statement.only_script().await?).await.map_err(status)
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
        })
    }

    /// The script runs when its ticket is redeemed.
    pub(super) async fn info(
        &self,
        statement: Statement,
        descriptor: FlightDescriptor,
    ) -> Reply<FlightInfo> {
        let prepared = self.describe(&statement).await?;
        let ticket = TicketStatementQuery { statement_handle: statement.handle() };
        let mut info = info(&portable_schema(&prepared.schema), ticket, descriptor)?;
        // Given a schema, ADBC returns before the script has run, and cancels it with its cursor.
        if prepared.has_effects {
            info.get_mut().schema.clear();
        }
        Ok(info)
    }

    /// Warnings are the `app_metadata` of the first message, a line each.
    pub(super) async fn rows(&self, statement: Statement) -> Reply<Data> {
        let (place, answer) = (self.turn().await?, self.run(statement.only_script().await?).await?);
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
        let mut count = None;
        for (done, script) in statement.scripts().await?.enumerate() {
            // Not "unavailable", which would invite a retry of them all.
            let partly = |error: Status| match done {
                0 => error,
                _ => Status::unknown(format!(
                    "{}\n  the first {done} rows of parameters have taken effect",
                    error.message()
                )),
            };
            if let Some(changed) = self.run(script).await.map_err(partly)?.changed_rows() {
                *count.get_or_insert(0) += changed as i64;
            }
        }
        Ok(count.unwrap_or(UNKNOWN_COUNT))
    }
}
